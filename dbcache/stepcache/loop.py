"""What a host tells the step cache about a denoising loop."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from typing_extensions import Self

from dbcache.forecast.path import Path


@dataclass(frozen=True)
class Loop:
    """A host may learn more as the loop runs, and then gives a new one."""

    paths: tuple[Path, ...]  # for each of the model's outputs. The first serves those that have none
    name: str = "the loop"  # of its scheduler or sampler
    is_known: bool = False  # whether the host is sure of how it steps. If not, its first step must bear that out
    problem: str | None = None  # why its steps cannot be forecast, and what to do
    order: int = 1  # 2 if each step of Heun's counts as two
    expects_switch: bool = False  # whether a second expert may take over at a step that nobody has told
    jumps: Collection[int] = ()  # the steps at which the conditioning is known to change
    # What a profile must fit:
    solver: str | None = None  # its name, where its weights are not measured and only that tells it from another
    size: int | None = None  # the values in one sample, where the model's output has others too
    guided: bool = False
    guidance: Mapping[str, float] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.paths[0]

    def with_switch(self, step: int | None) -> Self:
        """With the second expert's first step."""
        if step is None or not 0 < step < self.path.steps:
            return self
        return replace(self, paths=tuple(replace(path, switch=step) for path in self.paths), expects_switch=False)
