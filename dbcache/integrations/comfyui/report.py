"""What a run did, as text on the node."""

import sys
from dataclasses import dataclass, field
from itertools import groupby

from dbcache.stats import Note


@dataclass
class Report:
    sampler: str
    calls: int = 0  # that the sampler and its guidance asked for
    calls_made: int = 0
    skipped_steps: set[int] = field(default_factory=set)  # counted from 0, as a sampler's start_at_step is
    notes: list[Note] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return f"{self.sampler} made {self.calls_made} model calls of {self.calls}"

    def __str__(self) -> str:
        """Warnings come first, since a node shows two lines until it is made taller."""
        lines = [f"⚠ {note.text}." for note in self.notes if note.warns]
        lines += [f"{self.summary}."] if self.calls else []
        lines += [f"Skipped steps: {_spans(sorted(self.skipped_steps))}."] if self.skipped_steps else []
        return "\n".join([*lines, *(f"{note.text}." for note in self.notes if not note.warns)])


class NodeText:
    """A node that feeds several samplers shows each one's run of the present prompt."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._prompt: str | None = None
        self._texts: dict[str | None, str] = {}  # by the sampler's node

    def show(self, text: str) -> None:
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is None or self._node is None:  # ComfyUI is used as a library
            return
        prompt = getattr(server, "last_prompt_id", None)
        if prompt != self._prompt:
            self._prompt = prompt
            self._texts = {}
        self._texts[server.last_node_id] = text
        server.send_progress_text("\n\n".join(self._texts.values()), self._node, server.client_id)


def _spans(steps: list[int]) -> str:
    runs = ([step for _, step in run] for _, run in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
