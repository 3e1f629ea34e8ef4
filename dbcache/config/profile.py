"""What calibration learned about a model, as a small versioned JSON file. It holds no prompt and no tensor."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import ConfigDict, Field, ValidationError, model_serializer, model_validator
from typing_extensions import Self

from dbcache.config.conditions import MAX_STEPS as MAX_STEPS
from dbcache.config.conditions import Conditions, Numbers, Record, RequestRange
from dbcache.config.findings import FittedClock, SpeedupFloor, StepFloor, Tuning
from dbcache.files import read_text, whole

MAX_BYTES = 32 * 2**20  # version 1 takes 20 MB for 1,000 steps

VERSION: Final = 5
OLDEST_IN_USE = 4  # earlier versions open, but change no plan
_NEW_KEYS = {4: {"tunings", "floor"}, 5: {"input_size", "range", "clock", "requests"}}  # by the version that added them
FEWEST_REQUESTS = 8  # with fewer, a fit seldom wins clearly


class Identity(Record):
    """Tells one expert from another model's, and still knows it in another dtype, quantized, or with a LoRA."""

    model_class: str
    blocks: int
    biases: Numbers = ()  # the start of one bias, where it could be read

    def __str__(self) -> str:
        return f"{self.model_class} with {self.blocks} blocks"

    def is_like(self, other: "Identity") -> bool:
        if (self.model_class, self.blocks) != (other.model_class, other.blocks):
            return False
        if len(self.biases) != len(other.biases):
            return not (self.biases and other.biases)
        return math.dist(self.biases, other.biases) <= 0.25 * math.hypot(*self.biases)


class Profile(Conditions):
    """Made by `dbcache.calibrate`, and used as `enable_cache(pipe, speedup=4, profile=...)`.

    Its own conditions are those of its first request. The `tunings` serve that schedule alone.
    """

    # Versions 1 to 3 were measured for another forecaster. Their own keys are kept as they were, and are not read.
    model_config = ConfigDict(extra="allow")

    version: Literal[1, 2, 3, 4, 5] = 1
    experts: Annotated[tuple[tuple[str, Identity], ...], Field(fail_fast=True)]
    tunings: Annotated[tuple[Tuning, ...], Field(fail_fast=True)] = ()
    floor: StepFloor | SpeedupFloor | None = None
    range: RequestRange | None = None  # of the requests that it was made with
    clock: FittedClock | None = None  # None where the default stays
    requests: int = Field(default=0, ge=0)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        text = read_text(path, MAX_BYTES)
        try:
            data = json.loads(text, object_pairs_hook=_few_keys)
            if isinstance(data, dict) and isinstance(version := data.get("version"), int) and version > VERSION:
                raise ValueError(f"{path} is a profile of version {version}, from a newer dbcache: upgrade dbcache")
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        except (json.JSONDecodeError, RecursionError) as error:
            fault = str(error)
        raise ValueError(f"{path} is not a profile ({fault}). Make one with `dbcache calibrate`")

    def save(self, path: str | Path) -> None:
        with whole(path) as file:
            file.write(f"{self.model_dump_json()}\n".encode())

    def require_model(self, name: str, found: Identity) -> None:
        experts = dict(self.experts)
        if not any(found.is_like(known) for known in ([experts[name]] if name in experts else experts.values())):
            known = " and ".join(dict.fromkeys(map(str, experts.values())))
            other = "has other weights" if str(found) in known else f"is a {found}"
            raise ValueError(f"the profile was made for a {known}, but {name} {other}. Calibrate this model")

    @property
    def finding(self) -> str:
        """What calibration found, in words: a line for the clock and for each speedup's shifts, and the floor."""
        found: list[object] = [self.clock] if self.clock else []
        found += sorted((each for each in self.tunings if each.plan), key=lambda each: each.speedup)
        return "\n".join(map(str, filter(None, [*(found or [self._why_default]), self.floor])))

    @property
    def _why_default(self) -> str:
        if self.version < OLDEST_IN_USE:
            return "it was measured for an earlier version of dbcache, so the default plan stays"
        if 0 < self.requests < FEWEST_REQUESTS:
            return f"the default plan stays. Few requests could check another: give {FEWEST_REQUESTS} or more"
        return "the default plan stays, since nothing was clearly better on the requests that the fit did not see"

    def __repr__(self) -> str:
        made_with = f"{self.requests} requests" if self.requests else f"{len(self.levels)} steps of {self.scheduler}"
        return f"<Profile of {self.experts[0][1]}, {made_with}>"

    __str__ = __repr__

    @model_serializer(mode="wrap")
    def _keys_of_its_version(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        unset = set() if self.version == VERSION else type(self).model_fields.keys() - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key == "version" or key not in unset}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        steps = len(self.levels)
        if steps < 2 or not self.experts or not 0 < (self.switch or 1) < steps:
            raise ValueError("its experts, levels and switch don't fit together")
        is_in_use = self.version >= OLDEST_IN_USE
        foreign = {key for version, keys in _NEW_KEYS.items() if version > self.version for key in keys}
        foreign &= self.model_fields_set
        foreign |= set(self.model_extra or ()) if is_in_use else set()
        if foreign:
            raise ValueError(f"version {self.version} has no key {min(foreign)!r:.80}")
        if is_in_use and len(self.weights) != steps:
            raise ValueError(f"it must have {steps} weights")
        if self.version == VERSION and self.range is None:
            raise ValueError("it must have a range")
        if self.floor is not None and isinstance(self.floor, StepFloor) != (self.version == VERSION):
            raise ValueError(f"its floor is not one of version {self.version}")
        for plan in filter(None, (tuning.plan for tuning in self.tunings)):
            if len(plan) != steps or plan[self.switch or 0] != "1":
                raise ValueError(f"a plan must have {steps} digits, and compute each expert's first step")
        return self


def check_replaceable(path: Path, origin: str) -> None:
    """Before a calibration that will write to `path`: only a profile may lie there."""
    if path.is_dir():
        raise ValueError(f"{origin} {path} is a folder: name a file, such as {path / 'profile.json'}")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(ValueError):
        if path.is_file() and Profile.load(path):
            return
    raise ValueError(f"{origin} {path} holds something other than a profile: name another file")


def _few_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > 2 * len(Profile.model_fields):
        raise json.JSONDecodeError(f"it has an object of {len(pairs):,} keys", "", 0)
    return dict(pairs)
