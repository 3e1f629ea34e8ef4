"""What calibration learned about a model, as a small versioned JSON file. It holds no prompt and no tensor."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_serializer, model_validator

from dbcache.config.textfile import read_text
from dbcache.files import whole

MAX_BYTES = 32 * 2**20  # a Gram matrix of 1,000 steps takes 20 MB
MAX_STEPS = 2000  # 1,000 of Heun's. Measuring a scheduler takes memory by the square of this

# Checked up to the first fault: a list of them all can take gigabytes.
Numbers = Annotated[tuple[float, ...], Field(fail_fast=True, max_length=MAX_STEPS + 1)]


_OWN_KEYS = {
    1: ("gram", "blend", "search"),
    2: ("gram", "blend", "search", "response"),
    3: ("size", "guided", "guidance", "later", "gain", "error_scale", "error_power"),
}


class _Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )


class Identity(_Record):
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


class MeasuredResponse(_Record):
    """Of version 2."""

    follows: Numbers
    scatters: Numbers
    growth: float = Field(ge=0, le=100)


class Profile(_Record):
    """Made by `dbcache.calibrate`, and used as `DBCacheConfig(speedup=4, profile=...)`."""

    version: Literal[1, 2, 3] = 1
    experts: Annotated[tuple[tuple[str, Identity], ...], Field(fail_fast=True)]
    scheduler: str
    levels: Numbers  # each step's sigma
    switch: int | None  # the second expert's first step
    # Versions 1 and 2 were measured for another forecaster. These are kept as they were, and are not used.
    gram: Annotated[tuple[Numbers, ...], Field(fail_fast=True)] = ()
    blend: float = Field(default=0.5, ge=0)
    search: bool = True
    response: MeasuredResponse | None = None
    # Version 3:
    size: int = Field(default=1, ge=1)  # the values in one sample's latent
    guided: bool = False  # whether a step has more than one guidance branch
    guidance: Annotated[tuple[tuple[str, float], ...], Field(fail_fast=True)] = ()  # the scales, by argument
    later: float = Field(default=1, ge=1e-3, le=1e3)  # a factor on the onset, which moves the computed steps
    gain: float = 0  # of that in dB, on the calls that did not choose it
    error_scale: float = Field(default=1, gt=0)  # estimated_error = error_scale * (the plain estimate) ** error_power
    error_power: float = Field(default=1, gt=0, le=4)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        text = read_text(path, MAX_BYTES)
        try:
            data = json.loads(text, object_pairs_hook=_few_keys)
            if isinstance(data, dict) and isinstance(version := data.get("version"), int) and version > 3:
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

    def is_far_from(self, levels: Sequence[float]) -> bool:
        """Far is under half or over twice the steps, or a noise level that is 0.1 off at the same point of the run."""
        if not len(self.levels) / 2 <= len(levels) <= len(self.levels) * 2:
            return True
        ours = (*self.levels, 0.0)
        for step, level in enumerate(levels):
            index, part = divmod(step * len(self.levels) / len(levels), 1)
            if abs(level - (1 - part) * ours[int(index)] - part * ours[int(index) + 1]) > 0.1:
                return True
        return False

    def differences(self, size: int, guided: bool, guidance: Mapping[str, float]) -> list[str]:
        """How a request differs from the calibration, in words. A size within a quarter counts as the same."""
        own = dict(self.guidance)
        found = [f"{name} {own[name]:g}, not {now:g}" for name, now in guidance.items() if own.get(name, now) != now]
        if guided != self.guided:
            found.append("guidance in several branches" if self.guided else "no guidance branches")
        if not 0.8 <= size / self.size <= 1.25:
            found.append(f"a latent size of {self.size:,} values, not {size:,}")
        return found

    @property
    def finding(self) -> str:
        """What calibration gained, in words."""
        if self.later == 1:
            return "no other plan was clearly better on the calls that did not choose it, so the default plan stays"
        return f"the profile's plan gained {self.gain:.1f} dB over the default, on the calls that did not choose it"

    def __repr__(self) -> str:
        return f"<Profile of {self.experts[0][1]}, {len(self.levels)} steps of {self.scheduler}>"

    __str__ = __repr__

    @model_serializer(mode="wrap")
    def _keys_of_its_version(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        others = {key for keys in _OWN_KEYS.values() for key in keys} - set(_OWN_KEYS[self.version])
        return {key: value for key, value in dump(self).items() if key not in others}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        steps = len(self.levels)
        if steps < 2 or not self.experts or not 0 < (self.switch or 1) < steps:
            raise ValueError("its experts, levels and switch don't fit together")
        if self.version < 3 and {len(self.gram), *map(len, self.gram)} != {steps + 1}:
            raise ValueError(f"gram must have {steps + 1} rows and columns")
        if (self.response is not None) != (self.version == 2):
            raise ValueError("version 2 has a response, and the others have none")
        if self.version < 3 and self.model_fields_set & set(_OWN_KEYS[3]):
            raise ValueError(f"version {self.version} has keys of version 3")
        if self.response and {len(self.response.follows), len(self.response.scatters)} != {steps}:
            raise ValueError(f"the response must have {steps} values in follows and in scatters")
        return self


def _few_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > 2 * len(Profile.model_fields):
        raise json.JSONDecodeError(f"it has an object of {len(pairs):,} keys", "", 0)
    return dict(pairs)
