"""What the cache did in one request. This record is only written: no decision reads it."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, NamedTuple

logger = logging.getLogger("dbcache")


class Reason(str, Enum):
    """Why a call was computed or skipped."""

    FIRST = "first step"
    NEW_INPUT = "input of another shape"
    NEW_BRANCH = "new branch or conditioning"
    WARMUP = "warm-up"
    MASK = "mask"
    MAX_CACHED = "max_cached"
    MAX_CONSECUTIVE = "max_consecutive"
    CHANGED = "not below threshold"
    NOT_FINITE = "NaN or infinity"
    SIMILAR = "below threshold"
    FOLLOWS = "as the first branch"
    PLAN = "plan"
    GRADIENTS = "gradients on"
    SIDE_EFFECT = "writes a cache"
    TOO_MANY_CALLS = "too many calls in a step"
    UNFOLLOWED = "a sampler that cannot be followed"
    OUTSIDE_FLOOR = "outside the floor's range"
    DISABLED = "disabled"

    __str__ = str.__str__


class Verdict(NamedTuple):
    skip: bool
    reason: Reason
    difference: float | None = None


class Note(NamedTuple):
    """A remark on a request. Its code is stable, and listed in docs/troubleshooting.md."""

    code: str
    text: str
    warns: bool = True


_AS_INTENDED = {Reason.PLAN, Reason.OUTSIDE_FLOOR}  # a request that skips nothing for these needs no further note
_LETTERS = {
    Reason.FIRST: "F",
    Reason.WARMUP: "W",
    Reason.MASK: "M",
    Reason.MAX_CACHED: "L",
    Reason.MAX_CONSECUTIVE: "L",
    Reason.CHANGED: "#",
    Reason.FOLLOWS: "#",
    Reason.PLAN: "#",
}


@dataclass(frozen=True)
class Decision:
    """One call of a model. `difference` is None where the probe was not needed."""

    step: int
    expert: str
    branch: str
    skipped: bool
    reason: Reason
    difference: float | None = None

    @property
    def letter(self) -> str:
        return "." if self.skipped else _LETTERS.get(self.reason, "!")


@dataclass
class Stats:
    """`print(stats)` shows a timeline. `bytes_held` is the most that this process held between two calls."""

    steps: int = 0
    decisions: list[Decision] = field(default_factory=list)
    blocks_run: int = 0
    blocks_total: int = 0
    bytes_held: int = 0
    notes: list[str] = field(default_factory=list)
    note_codes: list[str] = field(default_factory=list)
    completed: bool = False
    seconds: float = field(default=0.0, compare=False)
    config: dict[str, Any] = field(default_factory=dict)
    audited_psnr: list[float] | None = None  # of each sample of the cached run, if the request was audited

    def add(self, note: Note) -> bool:
        """Whether the note is new."""
        if is_new := note.code not in self.note_codes:
            self.note_codes.append(note.code)
            self.notes.append(note.text)
        return is_new

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        decisions = [asdict(decision) | {"reason": decision.reason.value} for decision in self.decisions]
        return asdict(self) | {"decisions": decisions, "plan": self.plan}

    @property
    def plan(self) -> str:
        """A digit for each step, as `plan=` takes it: 1 where the step's first call computed."""
        first = {decision.step: decision for decision in reversed(self.decisions)}
        return "".join("0" if first[step].skipped else "1" for step in sorted(first))

    @property
    def summary(self) -> str:
        """One line, for a log."""
        skipped = sum(decision.skipped for decision in self.decisions)
        counts = f"{self.steps} steps, {skipped} of {len(self.decisions)} calls skipped, {self._work}"
        return "; ".join([counts, *self._remarks])

    @property
    def _remarks(self) -> list[str]:
        if self.audited_psnr is None:
            return self.notes
        return [f"audited PSNR {', '.join(f'{each:.1f}' for each in self.audited_psnr)} dB", *self.notes]

    @property
    def _work(self) -> str:
        return ("" if self.completed else "NOT COMPLETED: ") + (
            f"{self.blocks_run} of {self.blocks_total} blocks ran "
            f"({self.blocks_total / max(self.blocks_run, 1):.2f}x less work), {self.bytes_held / 1e6:.2f} MB held"
        )

    def __str__(self) -> str:
        if not self.decisions:
            return "the request failed before its first step" if self.config else "no request has run yet"
        rows: dict[str, dict[int, str]] = {}
        for decision in self.decisions:
            rows.setdefault(f"{decision.expert} {decision.branch}", {})[decision.step] = decision.letter
        width = max(map(len, rows))
        timeline = [
            f"{name:{width}}  " + "".join(letters.get(step, " ") for step in range(max(letters) + 1))
            for name, letters in rows.items()
        ]
        legend = Counter(f"{d.letter} {'skipped' if d.skipped else d.reason}" for d in self.decisions)
        letters_used = ", ".join(f"{key} ({count})" for key, count in legend.items())
        return "\n".join([*timeline, letters_used, self._work, *self._remarks])

    def why_nothing_was_skipped(self) -> str | None:
        counts = Counter(decision.reason for decision in self.decisions)
        if any(decision.skipped for decision in self.decisions) or set(counts) <= _AS_INTENDED:
            return None
        reasons = ", ".join(f"{reason} ({count} calls)" for reason, count in counts.most_common())
        differences = [d.difference for d in self.decisions if d.difference is not None]
        if not differences:
            return f"nothing was skipped: {reasons}; no difference was measured"
        return f"nothing was skipped: {reasons}; the smallest difference was {min(differences):.3g}"
