"""Writes the lists in docs/models.md: `python -m tests.adapters.table`."""

import textwrap
from pathlib import Path

from dbcache.adapters.quirks import QUIRKS
from subjects.cases import CASES
from tests.adapters.pipelines.census import COMPUTE_IN_FULL, NOT_RUN, RUN, SHORTFALLS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- The rest of this page is written by `python -m tests.adapters.table`. -->\n"


def _short(names):
    return ", ".join(sorted((name.removesuffix("Pipeline") for name in names), key=str.lower))


def _by_remark(remarks):
    """One item for each remark, with all the names that it applies to."""
    return [
        f"- {_short(name for name in remarks if remarks[name] == remark)}: {remark}."
        for remark in dict.fromkeys(remarks.values())
    ]


def _remark(quirk):
    remarks = {
        f"refused by the threshold rule, as {quirk.refused}": quirk.refused,
        "its last blocks read its first, so `bn` may not exceed `fn`": quirk.long_skips,
        f"`{quirk.between}` is skipped with the blocks": quirk.between,
        "calls that write the KV cache compute": quirk.writes_cache,
    }
    return "; ".join(remark for remark, applies in remarks.items() if applies)


def page():
    cached = [name for name in RUN if name not in COMPUTE_IN_FULL]
    modular = [name.removesuffix("ModularPipeline") for name in cached if "Modular" in name]
    far = {name: f"the result moves further, under {' and '.join(rules)}" for name, rules in SHORTFALLS.items()}
    lines = [
        f"**Cached ({len(cached)}).** {_short(name for name in cached if 'Modular' not in name)}.",
        "",
        f"Modular: {_short(modular)}.",
        "",
        "**With a limit.**",
        "",
        *_by_remark({name: remark for name, (remark, _) in COMPUTE_IN_FULL.items()} | far),
        "",
        "**Not run.**",
        "",
        *_by_remark(NOT_RUN),
        "",
        f"**Denoisers.** {len(CASES)} classes are also tested alone: a skip gives what the rule says. The odd ones:",
        "",
        *_by_remark({name: _remark(quirk) for name, quirk in QUIRKS.items() if _remark(quirk)}),
    ]
    wrapped = (textwrap.fill(line, 120, subsequent_indent="  " * line.startswith("-")) for line in lines)
    return "\n".join([PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, *wrapped, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
