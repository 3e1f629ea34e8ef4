"""What a profile must know of a request, and the range of requests that a profile or a floor serves."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import Self

MAX_STEPS = 2000  # 1,000 of Heun's. Measuring a scheduler takes memory by the square of this

# Checked up to the first fault: a list of them all can take gigabytes.
Numbers = Annotated[tuple[float, ...], Field(fail_fast=True, max_length=MAX_STEPS + 1)]
Words = Annotated[tuple[str, ...], Field(fail_fast=True, min_length=1)]

STEPS = "steps"
_SIZE = "latent size"
_INPUT_SIZE = "input size with any reference images, in latents"
_FIRST_SIGMA = "first sigma"
_MIDDLE_SIGMA = "middle sigma"
_FIRST_EXPERT = "first expert's share of the steps"
_SCALE = "guidance_scale"
_SECOND_SCALE = "guidance_scale_2"
_TRUE_CFG = "true_cfg_scale"
_RELATIVE_MARGINS = {STEPS: 0.15, _SIZE: 0.15, _INPUT_SIZE: 0.1}
_ABSOLUTE_MARGINS = {_FIRST_SIGMA: 0.05, _MIDDLE_SIGMA: 0.05, _FIRST_EXPERT: 0.1}
_GUIDANCE_MARGIN = 0.1  # relative, for every other number


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )


class Conditions(Record):
    """Of one request."""

    scheduler: str
    levels: Numbers  # each step's sigma
    switch: int | None  # the second expert's first step
    size: int = Field(default=1, ge=1)  # the values in one sample's latent
    guided: bool = False  # whether a step has more than one guidance branch
    guidance: Annotated[tuple[tuple[str, float], ...], Field(fail_fast=True)] = ()  # the scales, where they are known
    solver: str = "linear"  # or "clips" or "adds noise"; or a sampler's name, where its weights cannot be measured
    weights: Numbers = ()  # of each step's v in the result. They tell one solver from another, whatever its name
    input_size: float | None = Field(default=None, ge=0)  # of the model's latent inputs, over `size`. From version 5

    def differences(self, other: "Conditions") -> list[str]:
        """How another request's schedule differs. Another aspect ratio changes the size and the levels a little."""
        found = []
        if len(self.levels) != len(other.levels):
            found.append(f"{len(self.levels)} steps, not {len(other.levels)}")
        elif not _near(self.levels, other.levels, 0.01) or self.switch != other.switch:
            found.append("other noise levels, or another switch of experts")
        elif self.solver != other.solver or not _near(self.weights, other.weights, 0.05 / len(self.levels)):
            found.append(f"another solver ({self.scheduler})")
        if self.guided != other.guided:
            found.append("guidance in several branches" if self.guided else "no guidance branches")
        elif other.guidance and self.scales != other.scales:
            found.append(f"{self._scales_in_words}, not {other._scales_in_words}")
        if not 0.9 <= other.size / self.size <= 1.1:
            found.append(f"a latent size of {self.size:,} values, not {other.size:,}")
        if self.input_size and other.input_size and not math.isclose(self.input_size, other.input_size, rel_tol=0.1):
            found.append("other reference images")
        return found

    @property
    def scales(self) -> dict[str, float]:
        """The guidance scales that have an effect, named alike whichever host gave them."""
        scales = dict(self.guidance)
        if not self.guided:
            scales = {name: scale for name, scale in scales.items() if name != _TRUE_CFG and scale != 1}
        if _TRUE_CFG in scales and _SCALE not in scales:
            scales[_SCALE] = scales.pop(_TRUE_CFG)
        if _SCALE in scales and self.switch is not None:
            scales.setdefault(_SECOND_SCALE, scales[_SCALE])
        elif scales.get(_SECOND_SCALE) == scales.get(_SCALE):
            scales.pop(_SECOND_SCALE, None)
        return scales

    @property
    def numbers(self) -> dict[str, float]:
        """Those that a range limits. None of the others depends on the number of steps."""
        steps = len(self.levels)
        return {
            STEPS: steps,
            _SIZE: self.size,
            **self.scales,
            _INPUT_SIZE: self.input_size or 1,
            _FIRST_SIGMA: self.levels[0],
            _MIDDLE_SIGMA: (self.levels[steps // 2] + self.levels[min((steps + 1) // 2, steps - 1)]) / 2,
            _FIRST_EXPERT: (self.switch or steps) / steps,
        }

    @property
    def solver_kind(self) -> str:
        """Euler's method goes by many names, and its weights tell it."""
        if self.solver not in ("linear", "clips", "adds noise"):
            return self.solver
        moves = tuple(after - before for before, after in pairwise(self.levels))
        is_euler = _near(moves, self.weights[:-1], 0.05 / len(self.levels))
        name = "Euler" if is_euler else self.scheduler.removesuffix("Scheduler").replace("Flow", "")
        return name if self.solver == "linear" else f"{name} that {self.solver}"

    @property
    def guidance_kind(self) -> str:
        names = " and ".join(sorted(self.scales)) or "no scale given"
        return f"{'guidance in several branches' if self.guided else 'no guidance branches'} ({names})"

    @property
    def _scales_in_words(self) -> str:
        return " and ".join(f"{name} {scale:g}" for name, scale in self.scales.items()) or "no known guidance scale"


class Span(Record):
    name: str
    low: float
    high: float

    @classmethod
    def around(cls, name: str, values: Sequence[float]) -> Self:
        """With a margin, within which a request behaves much as its neighbours do."""
        low = min(values)
        high = max(values)
        if name in _ABSOLUTE_MARGINS:
            margin = _ABSOLUTE_MARGINS[name]
            return cls(name=name, low=round(low - margin, 4), high=round(high + margin, 4))
        margin = _RELATIVE_MARGINS.get(name, _GUIDANCE_MARGIN)
        low -= margin * abs(low)
        high += margin * abs(high)
        if name in (STEPS, _SIZE):
            return cls(name=name, low=math.ceil(low), high=math.floor(high))
        return cls(name=name, low=round(low, 6), high=round(high, 6))

    def __str__(self) -> str:
        name = "guidance" if self.name == _SCALE else self.name  # which Qwen-Image's users give as true_cfg_scale
        return f"{name} from {_in_words(self.low)} to {_in_words(self.high)}"


class RequestRange(Record):
    """The requests that are like some measured ones. It includes the margins."""

    solvers: Words
    guidance: Words
    spans: Annotated[tuple[Span, ...], Field(fail_fast=True)]

    @classmethod
    def around(cls, requests: Iterable[Conditions]) -> Self:
        requests = list(requests)
        values: dict[str, list[float]] = {}
        for request in requests:
            for name, value in request.numbers.items():
                values.setdefault(name, []).append(value)
        return cls(
            solvers=tuple(sorted({request.solver_kind for request in requests})),
            guidance=tuple(sorted({request.guidance_kind for request in requests})),
            spans=tuple(Span.around(name, each) for name, each in values.items()),
        )

    def differences(self, request: Conditions, *, any_steps: bool = False) -> list[str]:
        """How a request lies outside, in words."""
        found = []
        if request.solver_kind not in self.solvers:
            found.append(f"another solver ({' or '.join(self.solvers)}, not {request.solver_kind})")
        if request.guidance_kind not in self.guidance:
            found.append(f"{' or '.join(self.guidance)}, while this request has {request.guidance_kind}")
        numbers = request.numbers
        for span in self.spans:
            value = numbers.get(span.name)
            if value is not None and not (any_steps and span.name == STEPS) and not span.low <= value <= span.high:
                found.append(f"{span}, not {_in_words(value)}")
        return found

    def __str__(self) -> str:
        """The spans that a user sets."""
        return ", ".join(str(span) for span in self.spans if span.name not in (*_ABSOLUTE_MARGINS, _INPUT_SIZE))


def _in_words(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _near(values: Numbers, others: Numbers, tolerance: float) -> bool:
    return all(abs(one - other) <= tolerance for one, other in zip(values, others, strict=True))
