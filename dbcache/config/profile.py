"""What calibration learned about a model, as a small versioned JSON file. It holds no prompt and no tensor."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import ConfigDict, Field, ValidationError, model_serializer, model_validator
from typing_extensions import Self

from dbcache.config.findings import Held, Record, Tuning
from dbcache.files import read_text, whole

MAX_BYTES = 32 * 2**20  # version 1 takes 20 MB for 1,000 steps
MAX_STEPS = 2000  # 1,000 of Heun's. Measuring a scheduler takes memory by the square of this

# Checked up to the first fault: a list of them all can take gigabytes.
Numbers = Annotated[tuple[float, ...], Field(fail_fast=True, max_length=MAX_STEPS + 1)]

VERSION: Final = 4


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


class Conditions(Record):
    """What a request has in common with those that a profile was measured on."""

    scheduler: str
    levels: Numbers  # each step's sigma
    switch: int | None  # the second expert's first step
    size: int = Field(default=1, ge=1)  # the values in one sample's latent
    guided: bool = False  # whether a step has more than one guidance branch
    guidance: Annotated[tuple[tuple[str, float], ...], Field(fail_fast=True)] = ()  # the scales, where they are known
    solver: str = "linear"  # or "clips" or "adds noise"; or a sampler's name, where its weights cannot be measured
    weights: Numbers = ()  # of each step's v in the result. They tell one solver from another, whatever its name

    def differences(self, other: "Conditions") -> list[str]:
        """How another request differs, in words. Another aspect ratio changes the size and the levels a little."""
        found = []
        if len(self.levels) != len(other.levels):
            found.append(f"{len(self.levels)} steps, not {len(other.levels)}")
        elif not _near(self.levels, other.levels, 0.01) or self.switch != other.switch:
            found.append("other noise levels, or another switch of experts")
        elif self.solver != other.solver or not _near(self.weights, other.weights, 0.05 / len(self.levels)):
            found.append(f"another solver ({self.scheduler})")
        if self.guided != other.guided:
            found.append("guidance in several branches" if self.guided else "no guidance branches")
        elif other.guidance and dict(self.guidance) != dict(other.guidance):
            own, theirs = (" and ".join(f"{name} {scale:g}" for name, scale in each.guidance) for each in (self, other))
            found.append(f"{own or 'no known guidance scale'}, not {theirs}")
        if not 0.9 <= other.size / self.size <= 1.1:
            found.append(f"a latent size of {self.size:,} values, not {other.size:,}")
        return found


class Profile(Conditions):
    """Made by `dbcache.calibrate`, and used as `enable_cache(pipe, speedup=4, profile=...)`."""

    # Versions 1 to 3 were measured for another forecaster. Their own keys are kept as they were, and are not read.
    model_config = ConfigDict(extra="allow")

    version: Literal[1, 2, 3, 4] = 1
    experts: Annotated[tuple[tuple[str, Identity], ...], Field(fail_fast=True)]
    tunings: Annotated[tuple[Tuning, ...], Field(fail_fast=True)] = ()
    floor: Held | None = None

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
        """What calibration found, in words: a line for each speedup, and the floor."""
        found = [*sorted(self.tunings, key=lambda each: each.speedup), *filter(None, [self.floor])]
        return "\n".join(map(str, found)) or "nothing was measured that steers: the default plan stays"

    def __repr__(self) -> str:
        return f"<Profile of {self.experts[0][1]}, {len(self.levels)} steps of {self.scheduler}>"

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
        if foreign := self.model_extra if self.version == VERSION else self.model_fields_set & {"tunings", "floor"}:
            raise ValueError(f"version {self.version} has no key {min(foreign)!r:.80}")
        if self.version == VERSION and len(self.weights) != steps:
            raise ValueError(f"it must have {steps} weights")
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


def _near(values: Numbers, others: Numbers, tolerance: float) -> bool:
    return all(abs(one - other) <= tolerance for one, other in zip(values, others, strict=True))


def _few_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > 2 * len(Profile.model_fields):
        raise json.JSONDecodeError(f"it has an object of {len(pairs):,} keys", "", 0)
    return dict(pairs)
