"""What a profile records of its calibration: the best setting for each speedup, and the floor that held."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import Self

TERMS = 6  # of the measured shift at a computed step
CONFIDENCE = 0.9
AIMED_SHARE = 0.9  # of future requests. Below it, the report asks for more samples
FEWEST_TO_CHOOSE = 2  # unseen samples

Mix = Annotated[tuple[float, ...], Field(min_length=TERMS, max_length=TERMS, fail_fast=True)]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )


class Tuning(Record):
    """How to run one speedup. With no plan, it is as without a profile."""

    speedup: float = Field(ge=1)
    plan: str = Field(default="", pattern="^(1[01]*)?$")  # a digit for each step; 1 computes
    mixes: Annotated[tuple[Mix, ...], Field(fail_fast=True)] = ()  # for each computed step, or for none
    samples: int = Field(default=0, ge=0)  # those that checked it, which the fit did not see
    gain: float = 0  # in dB over the default, in their mean
    worst_gain: float = 0  # between the worst of them with it, and the worst without
    error_scale: float | None = Field(default=None, gt=0)  # older profiles have one. It is kept, but not read

    @property
    def steps(self) -> list[int]:
        return [step for step, digit in enumerate(self.plan) if digit == "1"]

    def __str__(self) -> str:
        if self.plan:
            found = f"gained {self.gain:.1f} dB over the default, and {self.worst_gain:.1f} for the worst,"
        elif self.samples >= FEWEST_TO_CHOOSE:
            found = "keeps the default, since nothing was clearly better"
        else:
            return (
                f"speedup={self.speedup:g} keeps the default, since too few calls could check another: give 8 or more"
            )
        return f"speedup={self.speedup:g} {found} on {self.samples} samples that the fit did not see"

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.mixes and len(self.mixes) != len(self.steps):
            raise ValueError("it must have a mix for each computed step")
        return self


class Held(Record):
    """The fastest speedup at which every unseen sample held the floor."""

    speedup: float = Field(ge=1)
    limits: str  # such as "PSNR at least 30"
    samples: int = Field(ge=1)
    missing_calls: int = Field(default=0, ge=0)  # to support the aimed share

    @property
    def share(self) -> float:
        """Of future requests that hold it. With a lower share, so many passes in a row would be too unlikely."""
        return float((1 - CONFIDENCE) ** (1 / self.samples))

    def __str__(self) -> str:
        return (
            f"speedup={self.speedup:g} is the fastest that held {self.limits} on all {self.samples} unseen samples. At "
            f"{CONFIDENCE:.0%} confidence, it holds for at least {math.floor(100 * self.share)}% of requests like them"
        ) + (f". To support {AIMED_SHARE:.0%}, it needs {self.missing_calls} more calls" if self.missing_calls else "")
