"""Fitting the measured shifts (8) by least squares, from inner products alone. They need one fixed schedule."""

from collections.abc import Sequence

import numpy as np

from dbcache.config.findings import TERMS
from dbcache.forecast.path import Array

Mixes = tuple[tuple[float, ...], ...]
Plan = tuple[int, ...]  # the computed steps


class ShiftFit:
    """What the trials of one speedup have shown. Each request improves the mixes that the next one runs with."""

    def __init__(self) -> None:
        self._trials: dict[Plan, dict[str, tuple[Array, Array]]] = {}  # each request's latest Gram matrices and mixes

    def add(self, request: str, plan: Plan, gram: Array, mixes: Mixes) -> None:
        trials = self._trials.setdefault(plan, {})
        if gram.size and (mixes or request not in trials):
            applied = np.array(mixes) if mixes else np.zeros((len(plan), TERMS))
            trials[request] = gram, np.broadcast_to(applied, (len(gram), *applied.shape))

    def mixes(self, plan: Plan) -> Mixes:
        """Empty while there is nothing to fit them on."""
        trials = list(self._trials.get(plan, {}).values())
        if sum(len(gram) for gram, _ in trials) < 2:
            return ()
        grams, applied = zip(*trials, strict=True)
        mixes = fit_mixes(np.concatenate(grams), np.concatenate(applied))
        return mixes if np.any(mixes) else ()


def gram_of(terms: Sequence[Array], misses: Sequence[Array], samples: int) -> Array:
    """Each sample's inner products of: each computed step's terms, and then the miss of x at the next computed step."""
    if not misses:
        return np.zeros((samples, 0, 0))
    vectors = np.concatenate(
        [part for each, miss in zip(terms, misses, strict=True) for part in (each, miss[:, None])], 1
    )
    vectors = np.nan_to_num(vectors.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(vectors @ vectors.transpose(0, 2, 1))


def fit_mixes(gram: Array, applied: Array) -> Mixes:
    """The mixes that would have landed each gap on the uncached run. `applied` are those that each sample ran with.

    A change to an earlier shift is taken to reach later steps as it is. The model reacts to it, so this is repeated.
    """
    samples, steps, _ = applied.shape
    change = np.zeros((samples, steps, TERMS + 1))
    mixes = []
    for step in range(steps):
        # The miss that is left, as a mix of the Gram's vectors: with the earlier steps' new shifts, and none here.
        change[:, step, :TERMS] = applied[:, step]
        left = change.reshape(samples, -1).copy()
        own = slice(step * (TERMS + 1), step * (TERMS + 1) + TERMS)
        left[:, own.stop] = 1
        products = np.einsum("nij,nj->ni", gram, left)
        mixes.append(_regress(gram[:, own, own], products[:, own], (products * left).sum(1).clip(min=0)))
        change[:, step, :TERMS] -= mixes[-1]
    return tuple(tuple(float(f"{weight:.5g}") for weight in mix) for mix in mixes)


def _regress(terms: Array, targets: Array, misses: Array) -> Array:
    """Shrunk towards no shift, by as much as serves best when each sample is predicted from the others."""
    weight = 1 / (misses + misses.mean() + 1e-30)  # one stray sample must not rule the fit
    terms = terms * weight[:, None, None]
    targets = targets * weight[:, None]
    total = terms.sum(0) + np.diag(1e-6 * terms.sum(0).diagonal() + 1e-12)
    others = np.linalg.solve(total - terms, (targets.sum(0) - targets)[..., None])[..., 0]
    share = (others * targets).sum() / (np.einsum("ni,nij,nj->", others, terms, others) + 1e-30)
    return np.asarray(np.clip(share, 0, 1) * np.linalg.solve(total, targets.sum(0)))
