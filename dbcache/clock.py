"""Which step and which guidance branch a call belongs to. Calls are never counted to find the step."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Clock:
    """Steps count from 0 over those that really run: image-to-image starts at 0, midway through its schedule."""

    steps: int
    step: int = 0
    _calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        """The model calls made so far in this step."""
        return self._calls.total()

    def move_to(self, step: int) -> None:
        self.step = step
        self._calls.clear()

    def has_seen(self, name: str) -> bool:
        return any(name == seen for _, seen in self._calls)

    def branch(self, expert: str, name: str | None) -> str:
        """Count a call, and name its branch: its ordinal within the step, or the name that the pipeline gave."""
        ordinal = self._calls[expert, name]
        self._calls[expert, name] += 1
        if name is None:
            return str(ordinal)
        return f"{name}.{ordinal}" if ordinal else name
