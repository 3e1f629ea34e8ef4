"""Running one request under several settings from the same noise, and then uncached."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.pictures import Sample, read_samples
from dbcache.adapters.replay import Replay
from dbcache.bench.floor import Floor
from dbcache.bench.store import code_digest
from dbcache.calibration.scores import NEEDS_PICTURES, NOT_FINITE, Score, Scorer
from dbcache.calibration.shifts import gram_of
from dbcache.calibration.store import Store
from dbcache.config import DBCacheConfig
from dbcache.config.conditions import Conditions
from dbcache.config.findings import Weights
from dbcache.forecast.path import Array, Path
from dbcache.stepcache.recording import Recording

T = TypeVar("T")

PROBED_STEPS = 2  # enough for each expert's first

_UNFOLLOWED = (
    "calibration needs requests that run a whole loop of several steps, through a scheduler that it can follow, such "
    "as flow-matching Euler, UniPC, DPM-Solver or DDIM. With another, use speedup= without a profile"
)
_OTHER_NOISE = (
    "a request began from other noise or another latent when it ran again. Draw its noise with torch or from a fixed "
    "seed, and do not change its inputs in place"
)


class Run(NamedTuple):
    recording: Recording
    samples: list[Sample] | None  # None if the result is unreadable, and on ranks that do not score


class Outcome(NamedTuple):
    """Of one trial."""

    scores: Array  # a row for each sample
    plan: Array  # the steps that were first planned
    gram: Array  # for `fit_mixes`

    @property
    def samples(self) -> list[Score]:
        return [Score(*row) for row in self.scores.tolist()]


class Probe(NamedTuple):
    """What the cheapest run of a request shows."""

    key: str  # it changes with the weights, the decoder, the prompt, the seed and any callback
    noise: Array
    conditions: Conditions
    path: Path
    required: list[int]  # the steps that any plan must compute
    weights: Weights
    seconds: float  # of the whole run
    step_seconds: float  # that one more computed step would add

    @property
    def steps(self) -> int:
        return len(self.conditions.levels)


class Trials(Generic[T]):
    """All the runs of one request. Every rank runs them, and gets the first rank's findings."""

    def __init__(
        self,
        generate: Callable[[Recording], T],
        weights: Callable[[], Weights],
        *,
        pictures: Callable[[T], Any] | None = None,
        seed: int | None = None,
    ) -> None:
        """`generate` runs the request under a recording's config. `pictures` decodes its result."""
        self._generate = generate
        self._weights = weights
        self._pictures = pictures
        self._replay = Replay(seed)
        self._uncached: list[T] = []  # the result, once there is one

    def uncached_result(self) -> T:
        """The request's last run is always the uncached one."""
        if not self._uncached:
            self._uncached.append(self._generate_again(Recording(DBCacheConfig(enabled=False), is_last=True)))
        return self._uncached[0]

    def release(self) -> None:
        """Free the result and the noise, once no further run is needed."""
        self._uncached = []
        self._replay = Replay()

    def probe(self, floor: Floor, ranks: SyncGroup) -> Probe:
        began = time.perf_counter()
        recording, samples = self._try(DBCacheConfig(computed_steps=PROBED_STEPS), ranks)
        seconds = time.perf_counter() - began
        is_unreadable = ranks.of_first(samples is None)
        if floor.limits and is_unreadable:
            raise ValueError(NEEDS_PICTURES)
        assert recording.conditions is not None and recording.path is not None
        measured = (floor.ssim is not None, floor.perceptual is not None)
        facts = f"{code_digest()}{measured}{recording.conditions.model_dump_json()}"
        durations = np.diff(recording.times)  # from the second step on
        computed = durations[recording.plan[-1] - 1]
        probe = Probe(
            key=_digest(facts.encode(), *(each.tobytes() for each in [*recording.x, *(samples or ())])),
            noise=recording.x[0],
            conditions=recording.conditions,
            path=recording.path,
            required=recording.required,
            weights=self._weights(),
            seconds=seconds,
            step_seconds=float(max(computed - np.median(durations), computed / 4)),
        )
        # A path holds functions, which cannot be sent to another rank.
        return ranks.of_first(probe._replace(path=None))._replace(path=recording.path)  # type: ignore[arg-type]

    def measure(
        self, probe: Probe, configs: Sequence[DBCacheConfig], scorer: Scorer, ranks: SyncGroup, store: Store
    ) -> list[Outcome]:
        """Run the trials that the store lacks, and then the uncached run that they are compared with."""
        names = [f"{_digest(config.model_dump_json().encode())}.npz" for config in configs]
        stored = ranks.of_first({name: store.load(probe.key, name) for name in names if ranks.logs})
        outcomes = {name: Outcome(**arrays) for name, arrays in stored.items() if arrays is not None}
        missing = {name: config for name, config in zip(names, configs, strict=True) if name not in outcomes}
        if missing:
            runs = {name: self._try(config, ranks) for name, config in missing.items()}
            reference = self._run_uncached(ranks)
            measured = _on_first_rank(ranks, lambda: _compare(probe, runs, reference, scorer))
            for name, outcome in measured.items() if ranks.logs else ():
                store.save(probe.key, name, outcome._asdict())
            outcomes |= measured
        return [outcomes[name] for name in names]

    def _try(self, config: DBCacheConfig, ranks: SyncGroup) -> Run:
        recording = Recording(config)
        return self._read(recording, self._generate_again(recording), ranks)

    def _run_uncached(self, ranks: SyncGroup) -> Run:
        recording = Recording(DBCacheConfig(speedup=1), is_last=True)
        self._uncached = [self._generate_again(recording)]
        return self._read(recording, self._uncached[0], ranks)

    def _generate_again(self, recording: Recording) -> T:
        return self._replay.run(lambda: self._generate(recording))

    def _read(self, recording: Recording, result: T, ranks: SyncGroup) -> Run:
        if not recording.is_complete:
            raise ValueError(_UNFOLLOWED)
        pictures = self._pictures
        decoded = result if pictures is None else self._replay.run(lambda: pictures(result))
        try:
            samples = read_samples(decoded) if ranks.logs else None
        except (TypeError, ValueError):
            samples = None
        if samples is not None and len(samples) > len(recording.x[0]) == 1:  # one sample, with no batch axis
            samples = [np.stack(samples)]
        return Run(recording, samples)


def _compare(probe: Probe, runs: dict[str, Run], reference: Run, scorer: Scorer) -> dict[str, Outcome]:
    """Where a request returns nothing that can be read, the sketches of its last latent are scored."""
    uncached = reference.recording.x
    if not np.any(uncached[-1]):  # a sketch has 0 for whatever is not finite
        raise ValueError(NOT_FINITE.format("latents", "the model's dtype and the request"))
    for run in (*runs.values(), reference):
        if not np.allclose(run.recording.x[0], probe.noise, atol=0.05 * np.abs(probe.noise).max()):
            raise ValueError(_OTHER_NOISE)
    scorer.check_reference(_samples_of(reference))
    outcomes = {}
    for name, run in runs.items():
        recording = run.recording
        ends = [*recording.plan[1:], probe.steps] if len(recording.terms) == len(recording.plan) else []
        outcomes[name] = Outcome(
            scores=scorer(_samples_of(reference), _samples_of(run)),
            plan=np.array(recording.plan),
            gram=gram_of(recording.terms, [uncached[end] - recording.x[end] for end in ends], len(probe.noise)),
        )
    return outcomes


def _samples_of(run: Run) -> list[Sample]:
    return run.samples or list(run.recording.x[-1].astype(np.float32))


def _on_first_rank(ranks: SyncGroup, work: Callable[[], T]) -> T:
    """Every rank gets its result, or its error."""
    found: Any = None
    try:
        found = work() if ranks.logs else None
    except Exception as error:
        found = error
    found = ranks.of_first(found)
    if isinstance(found, Exception):
        raise found
    return found  # type: ignore[no-any-return]


def _digest(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:24]
