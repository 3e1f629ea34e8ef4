"""Where a request is, and the calls made there. Each step, and each stage of a step, has a new clock."""

from collections import Counter
from dataclasses import dataclass, field

# More calls than this in one step are steps that we fail to see, and each would hold tensors of its own.
MAX_BRANCHES = 16


@dataclass
class Clock:
    step: int = 0  # counted from 0, over the steps that run
    stage: int = 0  # above 0 for a sampler's further calls within the step
    part: float = 0  # of the way to the next step
    calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by expert and branch name
    writes: int = 0  # the calls that write a KV cache
    is_open: bool = False  # whether a branch has been called

    @property
    def awaits_first_call(self) -> bool:
        """Of the whole step."""
        return not (self.calls or self.stage or self.writes)

    @property
    def has_too_many_calls(self) -> bool:
        return self.calls.total() > MAX_BRANCHES

    def open(self) -> bool:
        """A branch is called. Returns whether it is the first."""
        is_first = not self.is_open
        self.is_open = True
        return is_first

    def count(self, expert: str, branch: str | None, *, writes: bool) -> int:
        """Count a call. Returns how many with the same names came before it. One that `writes` is no branch."""
        place = self.calls[expert, branch]
        if writes:
            self.writes += 1
        else:
            self.calls[expert, branch] += 1
        return place
