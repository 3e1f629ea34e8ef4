"""What a profile records of its calibration: the clock, the shifts for each speedup, and the floor that held."""

import math
import re
from typing import Annotated, Any

from pydantic import Field, model_validator
from typing_extensions import Self

from dbcache.config.conditions import Record, RequestRange

TERMS = 6  # of the measured shift at a computed step
CONFIDENCE = 0.9
AIMED_SHARE = 0.9  # of new requests. Below it, a report asks for more samples
ENOUGH_SAMPLES = math.ceil(math.log(1 - CONFIDENCE, AIMED_SHARE))

Mix = Annotated[tuple[float, ...], Field(min_length=TERMS, max_length=TERMS, fail_fast=True)]


def supported_share(samples: int) -> float:
    """Of new requests that hold a floor, if all `samples` did. With a lower one, that would have been too unlikely."""
    return float((1 - CONFIDENCE) ** (1 / samples))


def support_in_words(samples: int) -> str:
    percent = math.floor(100 * supported_share(samples))
    text = f"At {CONFIDENCE:.0%} confidence, it holds for at least {percent}% of new requests like them"
    if samples >= ENOUGH_SAMPLES:
        return text
    return f"{text}. To support {AIMED_SHARE:.0%}, it must hold on {ENOUGH_SAMPLES} samples"


class Gain(Record):
    """Over the default, on samples that the fit did not see."""

    samples: int = Field(default=0, ge=0)
    gain: float = 0  # in dB, in their mean
    worst_gain: float = 0  # between the worst of them with it, and the worst without

    @property
    def in_words(self) -> str:
        return (
            f"gained {self.gain:.1f} dB over the default, and {self.worst_gain:.1f} for the worst, on {self.samples} "
            "samples that the fit did not see"
        )


class FittedClock(Gain):
    """The numbers of `forecast.prior.Clock`. They carry over to other numbers of steps and other speedups."""

    onset: float = Field(ge=1e-4, le=10)
    growth: float = Field(ge=0, le=10)
    detail: float = Field(ge=0, le=1e4)
    tail: float = Field(ge=1e-4, le=10)
    most_computed_steps: int | None = None  # that it serves, if it was not seen to gain with more

    def __str__(self) -> str:
        numbers = f"onset {self.onset:.2g}, growth {self.growth:.2g}, detail {self.detail:.2g}, tail {self.tail:.2g}"
        limit = f". It serves up to {self.most_computed_steps} computed steps" if self.most_computed_steps else ""
        return f"the fitted clock ({numbers}) {self.in_words}{limit}"


class Tuning(Gain):
    """How to run one speedup on one schedule. With no plan, it changes nothing."""

    speedup: float = Field(ge=1)
    plan: str = Field(default="", pattern="^(1[01]*)?$")  # a digit for each step; 1 computes
    mixes: Annotated[tuple[Mix, ...], Field(fail_fast=True)] = ()  # for each computed step, or for none
    error_scale: float | None = Field(default=None, gt=0)  # older profiles have one. It is kept, but not read

    @property
    def steps(self) -> list[int]:
        return [step for step, digit in enumerate(self.plan) if digit == "1"]

    def __str__(self) -> str:
        fitted = "the fitted shifts" if self.mixes else "the fitted plan"
        return f"at {len(self.plan)} steps and speedup={self.speedup:g}, {fitted} {self.in_words}"

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.mixes and len(self.mixes) != len(self.steps):
            raise ValueError("it must have a mix for each computed step")
        return self


class Weights(Record):
    """Digests that tell whether a LoRA was loaded, scaled or fused."""

    lora: str = ""  # of the adapters that are active and not fused. Empty with none
    blocks: Annotated[tuple[str, ...], Field(fail_fast=True)] = ()  # "kind:digest". Only those of one kind compare

    def difference(self, other: "Weights") -> str | None:
        if self.lora != other.lora:
            return "no LoRA" if not self.lora else "another LoRA or LoRA scale" if other.lora else "a LoRA"
        if len(self.blocks) != len(other.blocks):
            return "other experts"
        for own, theirs in zip(self.blocks, other.blocks, strict=True):
            if own != theirs and own.partition(":")[0] == theirs.partition(":")[0]:
                return "other weights, as when a LoRA is fused"
        return None


class HeldFloor(Record):
    """Every unseen sample held the limits."""

    speedup: float = Field(ge=1)
    limits: str  # such as "PSNR at least 30"
    samples: int = Field(ge=1)

    @property
    def share(self) -> float:
        """Of new requests, that it promises."""
        return supported_share(self.samples)


class StepFloor(HeldFloor):
    """Its `speedup` is the counted one of the requests that it was checked on."""

    computed_steps: int = Field(ge=1)
    promised_psnr: float  # the limit. Beside limits that an audit does not measure, the lowest PSNR that was seen
    range: RequestRange
    weights: Annotated[tuple[Weights, ...], Field(min_length=1, fail_fast=True)]  # each that it was checked with

    @property
    def budget(self) -> dict[str, Any]:
        return {"computed_steps": self.computed_steps}

    def difference(self, weights: Weights) -> str | None:
        """What it was checked with, if not with these weights."""
        differences = [known.difference(weights) for known in self.weights]
        return differences[0] if all(differences) else None

    def __str__(self) -> str:
        return (
            f"{self.computed_steps} computed steps are the fewest that held {self.limits} on all {self.samples} unseen "
            f"samples, for a counted speedup of {self.speedup:.2f}x. {support_in_words(self.samples)}.\n"
            f"The floor serves {self.range}. Any other request runs uncached"
        )


class SpeedupFloor(HeldFloor):
    """The floor of version 4, which serves its profile's one schedule."""

    missing_calls: int = Field(default=0, ge=0)  # it is kept, but not read

    @property
    def budget(self) -> dict[str, Any]:
        return {"speedup": self.speedup}

    @property
    def promised_psnr(self) -> float | None:
        found = re.match(r"PSNR at least (\d+\.?\d*)", self.limits)
        return float(found[1]) if found else None

    def difference(self, weights: Weights) -> str | None:
        return "a version that did not record LoRAs" if weights.lora else None

    def __str__(self) -> str:
        return (
            f"speedup={self.speedup:g} is the fastest that held {self.limits} on all {self.samples} unseen samples. "
            f"{support_in_words(self.samples)}"
        )
