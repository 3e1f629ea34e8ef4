"""Running one request under many settings, none of them twice."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dbcache.adapters.distributed import SyncGroup
from dbcache.calibration.shifts import gram_of
from dbcache.calibration.store import Store
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.findings import Tuning
from dbcache.config.profile import MAX_STEPS, VERSION, Identity
from dbcache.forecast import constants
from dbcache.forecast.path import Array
from dbcache.stepcache.recording import Recording

T = TypeVar("T")
Generate = Callable[[Recording, bool], Any]  # with True, it returns the pictures
Arrays = dict[str, Any]
TRIAL_FORMAT = 2  # trials that were stored in another are not resumed
PROBED_STEPS = 2  # each expert's first

_UNFOLLOWED = (
    "calibrate needs calls that run a whole loop of several steps, through a scheduler that it can follow, such as "
    "flow-matching Euler, UniPC, DPM-Solver or DDIM; in ComfyUI, one that DBCache speeds up. With another, use "
    "speedup= without a profile"
)


class Workshop:
    """What the calls of one calibration share. `on_run` is told each run's work, in uncached generations."""

    def __init__(
        self, experts: Mapping[str, Identity], ranks: SyncGroup, on_run: Callable[[float], None] = lambda work: None
    ) -> None:
        self.experts, self.ranks, self.on_run, self.store = experts, ranks, on_run, Store(writes=ranks.logs)

    def agreed(self, value: T) -> T:
        """The first rank's. Ranks may round differently, and must still run the same trials."""
        return next(iter(self.ranks.gather(value).values()))


@dataclass(frozen=True)
class Trial:
    """Each array has a row for each sample."""

    tuning: Tuning
    plan: list[int]  # the steps that were first planned
    required: list[int]
    error: Array  # |result - uncached| / |uncached|
    gram: Array  # for `fit_mixes`
    scores: Array  # of the pictures, if this call has a judge


class Call:
    """One request. `generate` runs it under a recording's config, from the same noise each time."""

    def __init__(self, generate: Generate, shop: Workshop, name: str | None = None) -> None:
        """A call is known by its uncached run. If a `name` tells what acts later, its first step is enough."""
        self._generate: Generate | None = generate
        self._shop = shop
        self.judge: Callable[[Any, Any], Array] | None = None  # of the uncached pictures and a trial's
        self.trials: dict[Tuning, Trial] = {}
        probe, _ = self._run(DBCacheConfig(speedup=1 if name is None else MAX_STEPS), None)
        self.prior, self.noise = probe.prior, probe.x[0]
        conditions = dict(shop.agreed(probe.conditions))
        self.profile = Profile(version=VERSION, experts=tuple(shop.experts.items()), **conditions)
        facts = f"{TRIAL_FORMAT}{name}{self.profile.model_dump_json()}{constants.CONSTANTS}"
        self.key = shop.agreed(_digest(facts.encode(), np.stack(probe.x).tobytes()))
        self._x: Array | None = shop.agreed(np.stack(probe.x)) if name is None else None
        self._pictures: Any = None

    @property
    def samples(self) -> int:
        return len(self.noise)

    @property
    def steps(self) -> int:
        return len(self.profile.levels)

    def uncached(self) -> Array:
        """The sketches of x, before each step and at the end."""
        if self.judge is not None and self._pictures is None:
            self._pictures = self._shop.store.load(self.key, "pictures.npy")
        if self._shop.agreed(self.judge is not None and self._pictures is None):
            self._x = self._kept("uncached", self._record, anew=True)["x"]
        elif self._x is None:
            self._x = self._kept("uncached", self._record)["x"]
        if not np.isfinite(self._x).all():
            raise ValueError("the model gave NaN or infinity without the cache: check its dtype and the calls")
        return self._x

    def trial(self, tuning: Tuning) -> Trial:
        tuning = Tuning(speedup=tuning.speedup, plan=tuning.plan, mixes=tuning.mixes)
        if tuning not in self.trials:
            self.uncached()
            found = self._kept(_digest(tuning.model_dump_json().encode()), lambda: self._try(tuning))
            steps = {name: found.pop(name).tolist() for name in ("plan", "required")}
            self.trials[tuning] = Trial(tuning, **steps, **found)
        return self.trials[tuning]

    def close(self) -> None:
        """Let go of the request. The trials so far can still be read."""
        self._generate = self._x = self._pictures = None

    def discard(self) -> None:
        self.close()
        self._shop.store.discard(self.key)

    def _record(self) -> Arrays:
        recording, pictures = self._run(DBCacheConfig(speedup=1), self.noise)
        if self.judge is not None and self._shop.ranks.logs:
            self._shop.store.save(self.key, "pictures.npy", lambda file: np.save(file, pictures))
            on_disk = self._shop.store.load(self.key, "pictures.npy")
            self._pictures = pictures if on_disk is None else on_disk
        return {"x": np.stack(recording.x)}

    def _try(self, tuning: Tuning) -> Arrays:
        profile = self.profile.model_copy(update={"tunings": (tuning,)})
        recording, pictures = self._run(DBCacheConfig(speedup=tuning.speedup, profile=profile), self.noise)
        uncached = self._x
        assert uncached is not None
        error = np.linalg.norm(recording.x[-1] - uncached[-1], axis=1) / (np.linalg.norm(uncached[-1], axis=1) + 1e-30)
        ends = [*recording.plan[1:], self.steps] if len(recording.terms) == len(recording.plan) else []
        return {
            "plan": np.array(recording.plan),
            "required": np.array(recording.required, dtype=int),
            "error": np.nan_to_num(error, nan=1e3).clip(1e-7, 1e3),
            "gram": gram_of(recording.terms, [uncached[end] - recording.x[end] for end in ends], self.samples),
            "scores": self.judge(self._pictures, pictures) if self.judge and self._shop.ranks.logs else np.zeros(0),
        }

    def _run(self, config: DBCacheConfig, noise: Array | None) -> tuple[Recording, Any]:
        assert self._generate is not None
        output = self._generate(recording := Recording(config), self.judge is not None)
        if not recording.is_complete:
            raise ValueError(_UNFOLLOWED)
        if noise is not None and not self._shop.agreed(
            np.allclose(recording.x[0], noise, atol=0.05 * np.abs(noise).max())
        ):
            raise ValueError("a call began from other noise when it ran again: give it a seed of its own")
        self._shop.on_run(len(recording.plan) / len(recording.conditions.levels))
        return recording, output

    def _kept(self, name: str, measure: Callable[[], Arrays], *, anew: bool = False) -> Arrays:
        shop, name = self._shop, f"{name}{'-judged' * (self.judge is not None)}.npz"
        found: Arrays | None = None if anew else shop.agreed(shop.store.load(self.key, name))
        if found is None:
            found = measured = shop.agreed(measure())
            shop.store.save(self.key, name, lambda file: np.savez(file, **measured))
        return found


@dataclass(frozen=True, eq=False)
class Case:
    """Some samples of a call: all of them, unless the calls are too few to divide."""

    call: Call
    rows: list[int]

    @classmethod
    def of(cls, call: Call) -> "Case":
        return cls(call, list(range(call.samples)))


def unfit(call: Call, earlier: Sequence[Case]) -> str | None:
    """Why a call cannot join the others."""
    if any(call.key == case.call.key for case in earlier):
        return "it repeats an earlier one: change its prompt or its seed"
    differences = earlier[0].call.profile.differences(call.profile) if earlier else []
    return f"the first had {' and '.join(differences)}" if differences else None


def halves(cases: Sequence[Case], most: int) -> tuple[list[Case], list[Case]]:
    """The cases to learn from, `most` at the most, and those to check on."""
    if len(cases) == 1 and (middle := len(cases[0].rows) // 2):
        return [Case(cases[0].call, cases[0].rows[:middle])], [Case(cases[0].call, cases[0].rows[middle:])]
    count = min(len(cases) // 2, most)
    return list(cases[:count]), list(cases[count:])


def measured(cases: Sequence[Case], tuning: Tuning, name: str = "error") -> Array:
    """One of a trial's arrays, for all samples of these cases."""
    return np.concatenate([getattr(case.call.trial(tuning), name)[case.rows] for case in cases])


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]
