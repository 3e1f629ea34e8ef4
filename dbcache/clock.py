"""Which step and which guidance branch a call belongs to. Calls are never counted to find the step."""

from dataclasses import dataclass, field


@dataclass
class Clock:
    """Steps count from 0 over those that really run: image-to-image starts at 0, midway through its schedule."""

    steps: int
    step: int = 0
    calls: int = 0  # of the model, so far in this step
    _calls: dict[tuple[str, str | None], int] = field(default_factory=dict)

    def move_to(self, step: int) -> None:
        self.step, self.calls = step, 0
        self._calls.clear()

    def has_seen(self, name: str) -> bool:
        return any(name == seen for _, seen in self._calls)

    def branch(self, expert: str, name: str | None) -> str:
        """Count a call, and name its branch: its ordinal within the step, or the name that the pipeline gave."""
        ordinal = self._calls.get((expert, name), 0)
        self._calls[expert, name] = ordinal + 1
        self.calls += 1
        if name is None:
            return str(ordinal)
        return f"{name}.{ordinal}" if ordinal else name
