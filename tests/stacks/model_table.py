"""Writes a serving stack's table of pipelines. `make model-tables` runs it in each stack's environment.

python -m tests.stacks.model_table sglang
"""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

RAN = "ran"
UNTRIED = "untried"
REFUSED = "refused"
MARKER = "<!-- The rest of this page is written by `make model-tables`. -->"
HEADER = ("Pipeline", "Models", "`speedup`", "Threshold rule", "cache-dit", "Note")


@dataclass(frozen=True)
class Row:
    """`tests/stacks/<stack>/model_table.py` has a function `rows()`, which gives one for each pipeline."""

    pipeline: str
    speedup: str  # RAN, UNTRIED or REFUSED
    threshold_rule: str
    has_cache_dit: bool
    models: tuple[str, ...] = ()  # the names by which users know it
    note: str = ""  # a sentence. Whatever is refused needs one

    def cells(self):
        assert self.note or REFUSED not in (self.speedup, self.threshold_rule), f"{self.pipeline} needs a reason"
        cache_dit = "yes" if self.has_cache_dit else "no"
        return self.pipeline, ", ".join(self.models), self.speedup, self.threshold_rule, cache_dit, self.note


def page_of(stack):
    return Path(__file__).parents[2] / "docs" / f"{stack.replace('_', '-')}-models.md"


def current_text(stack):
    """The page as it should be: its own introduction, and then the table."""
    introduction, marker, _ = page_of(stack).read_text(encoding="utf-8").partition(MARKER)
    assert marker, f"{page_of(stack)} lacks the line {MARKER}"
    rows = sorted(import_module(f"tests.stacks.{stack}.model_table").rows(), key=lambda row: row.pipeline.lower())
    lines = [HEADER, ["---"] * len(HEADER), *(row.cells() for row in rows)]
    return f"{introduction}{MARKER}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def check(stack):
    assert page_of(stack).read_text(encoding="utf-8") == current_text(stack), "run `make model-tables`"


if __name__ == "__main__":
    page_of(sys.argv[1]).write_text(current_text(sys.argv[1]), encoding="utf-8")
