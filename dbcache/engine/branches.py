"""Which guidance branch a model call belongs to, and whether it has changed. A call is known by its inputs."""

import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.distributed import local
from dbcache.adapters.tensors import latent_name, latent_of, leaves_of, version_of
from dbcache.engine.abandoned import KnownLatent

_LONGEST_CYCLE = 4  # of prompts that take turns
_NEW_AT_EACH_STEP = re.compile(r"(^|_)(t|time|timestep|sigma)s?(_|$)|^(audio_)?hidden_states$")


class Fingerprint:
    """Knows a tensor again without keeping it alive: by identity, or else by its rows' and columns' sums."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._version = version_of(tensor)
        values = local(tensor).detach()
        values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values)[None, None]
        self.sums = torch.cat([values.sum(axis, dtype=torch.float32).flatten() for axis in (-1, -2)])

    def is_of(self, tensor: Tensor, *, surely: bool) -> bool:
        """Under `inference_mode`, only the values tell `surely` whether a tensor was overwritten."""
        is_same = self._tensor() is tensor and self._version == version_of(tensor)
        return is_same and not (surely and self._version is None)


Inputs = dict[str, Fingerprint | float]


@dataclass
class Branch:
    name: str
    signature: object
    inputs: Inputs  # its conditioning, by where that lies in the arguments
    latent: KnownLatent | None
    earlier: list[Inputs] = field(default_factory=list)  # the inputs of the calls before
    differed: set[str] | None = None  # from the call before, if there was one
    varying: set[str] = field(default_factory=set)  # those that keep differing, as a ControlNet's signal does
    was_edited: bool = False  # so that its call computed


class Difference(NamedTuple):
    paths: set[str]  # of the inputs that differ
    toggles_zero: bool  # whether one of them went to or from all zeros


class Match(NamedTuple):
    branch: Branch
    difference: Difference
    is_tied: bool  # whether another branch had conditioning that was as near


class Branches:
    """A request's branches. `changed` says whether the step's calls so far differ from those of the step before."""

    def __init__(self, watches: bool) -> None:
        """Unless it `watches` for changes, values are compared only to tell one branch from another."""
        self._watches = watches
        self._known: dict[tuple[str, str | None], dict[str, Branch]] = {}  # by expert and the pipeline's label
        self._before: set[tuple[str, str]] = set()  # the last step's branches, by expert and name
        self._now: set[tuple[str, str]] = set()
        self._edited = False
        self._had_changed = False
        self._first: tuple[str | None, Branch] | None = None  # the step's first call: its label, and its branch

    @property
    def changed(self) -> bool:
        return bool(self._before) and (self._edited or self._now != self._before)

    def next_step(self) -> bool:
        """Returns whether the step that ends had changed."""
        self._had_changed = self.changed
        self._before = self._now
        self._now = set()
        self._edited = False
        self._first = None
        return self._had_changed

    def repeats_first(self, label: str | None, arguments: Mapping[str, Any]) -> bool:
        """Whether a call has the conditioning of the step's first."""
        if self._first is None or self._first[0] != label:
            return False
        first = self._first[1]
        found = ((path, value) for path, value in _conditioning(arguments, ()) if path in first.inputs)
        inputs = {path: _fingerprint(value, path, [first], self._watches) for path, value in found}
        return not _compare(inputs, first.inputs).paths

    def identify(
        self, expert: str, label: str | None, arguments: Mapping[str, Any], signature: object, ignored: Sequence[Tensor]
    ) -> tuple[str, bool]:
        """The call's branch, and whether that is new or has other conditioning than in the step before.

        The `ignored` tensors are no conditioning.
        """
        known = self._known.setdefault((expert, label), {})
        free = [branch for branch in known.values() if (expert, branch.name) not in self._now]
        free.sort(key=lambda branch: (branch.signature != signature, (expert, branch.name) not in self._before))
        conditioning = _conditioning(arguments, ignored)
        inputs = {path: _fingerprint(value, path, free, self._watches) for path, value in conditioning}
        latent = _known_latent(latent_of(arguments), known)
        alike = [branch for branch in free if branch.signature == signature]

        is_doubtful = False
        if len(alike) > 1 or (alike and self._watches):
            match = self._match(expert, inputs, latent, alike)
            branch = _continued(match.branch, inputs, latent, match.difference)
            is_edited = branch.was_edited
            is_doubtful = match.is_tied and self._had_changed
        else:
            branch = Branch(free[0].name if free else _unused_name(label, known), signature, inputs, latent)
            is_edited = not alike

        known[branch.name] = branch
        self._first = self._first or (label, branch)
        self._now.add((expert, branch.name))
        self._edited |= is_edited
        return branch.name, is_edited or is_doubtful or (expert, branch.name) not in self._before

    def _match(self, expert: str, inputs: Inputs, latent: KnownLatent | None, branches: list[Branch]) -> Match:
        """The branch with the fewest inputs that differ. Of several, one that the step before had."""
        tied = [branch for branch in branches if branch.inputs == inputs]
        least = Difference(set(), False)
        if not tied:
            differences = [_compare(inputs, branch.inputs) for branch in branches]
            least = min(differences, key=lambda each: len(each.paths))
            tied = [branch for branch, each in zip(branches, differences, strict=True) if each == least]
        tied = [branch for branch in tied if (expert, branch.name) in self._before] or tied
        return Match(_by_latent(latent, tied), least, len(tied) > 1)


def _continued(old: Branch, inputs: Inputs, latent: KnownLatent | None, difference: Difference) -> Branch:
    """A branch after its next call. An input that keeps changing is an edit only where that starts and stops."""
    differed = difference.paths
    starts_changing = not differed <= old.varying
    stops_changing = not (old.varying & inputs.keys() <= differed or old.was_edited)
    returns = _returns({path: inputs[path] for path in differed}, old.earlier)
    return Branch(
        name=old.name,
        signature=old.signature,
        inputs=inputs,
        latent=latent,
        earlier=[*old.earlier, old.inputs][-_LONGEST_CYCLE + 1 :],
        differed=differed,
        varying=differed if old.differed is None else differed & old.differed,
        was_edited=difference.toggles_zero or starts_changing or stops_changing or returns,
    )


def _by_latent(latent: KnownLatent | None, tied: list[Branch]) -> Branch:
    """Among calls of the same conditioning, such as tiles: the first, unless another's latent is much nearer."""
    latents = [branch.latent for branch in tied if branch.latent is not None]
    if latent is None or len(set(latents)) < 2 or latent.start.is_meta:
        return tied[0]
    distances = torch.stack([(each.start - latent.start).norm() for each in latents]).tolist()
    return tied[distances.index(min(distances)) if 2 * min(distances) < distances[0] else 0]


def _returns(changed: Inputs, earlier: list[Inputs]) -> bool:
    """Whether an input that changed has had this value before, as prompts that take turns have."""
    return any(len(_compare(changed, inputs).paths) < len(changed) for inputs in earlier)


def _known_latent(latent: Tensor | None, known: Mapping[str, Branch]) -> KnownLatent | None:
    """Branches that are given one latent share what is known of it, so that no wait for the device is spent on them."""
    latents = (branch.latent for branch in known.values() if branch.latent is not None)
    return (
        None if latent is None else next((each for each in latents if each.is_of(latent)), None) or KnownLatent(latent)
    )


def _compare(now: Mapping[str, Any], then: Mapping[str, Any]) -> Difference:
    """This waits for the device if a tensor is another object than before."""
    other = [path for path in now if now[path] != then.get(path)]
    comparable = [path for path in other if _can_compare(now[path], then.get(path))]
    pairs = [(now[path].sums, then[path].sums) for path in comparable]
    tests = [torch.stack([(new == old).all(), new.any() != old.any()]) for new, old in pairs]
    answers = torch.stack([each.to(tests[0].device) for each in tests]).tolist() if tests else []
    equal = {path for path, (is_equal, _) in zip(comparable, answers, strict=True) if is_equal}
    return Difference(set(other) - equal, any(toggles_zero for _, toggles_zero in answers))


def _can_compare(one: object, other: object) -> bool:
    if not (isinstance(one, Fingerprint) and isinstance(other, Fingerprint)):
        return False
    return one.sums.shape == other.sums.shape and not one.sums.is_meta


def _fingerprint(value: Tensor | float, path: str, branches: list[Branch], surely: bool) -> Fingerprint | float:
    if not isinstance(value, Tensor):
        return value
    earlier = (branch.inputs.get(path) for branch in branches)
    same = (each for each in earlier if isinstance(each, Fingerprint) and each.is_of(value, surely=surely))
    return next(same, None) or Fingerprint(value)


def _conditioning(arguments: Mapping[str, Any], ignored: Sequence[Tensor]) -> Iterator[tuple[str, Tensor | float]]:
    """All tensors and numbers but the latent, the time, and the `ignored` ones."""
    left_out = {id(tensor) for tensor in (latent_of(arguments), *ignored)}
    latent = latent_name(arguments)
    for name, value in arguments.items():
        if name != latent and not _NEW_AT_EACH_STEP.search(name):
            yield from ((path, leaf) for path, leaf in leaves_of(name, value) if id(leaf) not in left_out)


def _unused_name(label: str | None, known: Mapping[str, Branch]) -> str:
    names = (str(n) if label is None else f"{label}.{n}" if n else label for n in count())
    return next(name for name in names if name not in known)
