"""What becomes of each pipeline of a serving stack. `make fates` writes the table in docs/models.md.

python -m tests.stacks.fates sglang    # in that stack's environment
"""

import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
STACKS = {"sglang": "SGLang", "vllm_omni": "vLLM-Omni"}
RUN, UNTRIED, SPEEDUP_ALONE, REFUSED = "both rules", "both rules, untried", "`speedup=`, untried", "refused"


def rows(stack):
    groups = defaultdict(set)
    for name, fate, has_cache_dit in import_module(f"tests.stacks.{stack}.fates").fates():
        groups[fate, "yes" if has_cache_dit else "no"].add(name.replace("Pipeline", ""))
    return [
        f"| {STACKS[stack]} | {fate} | {theirs} | {', '.join(sorted(groups[fate, theirs], key=str.lower))} |"
        for fate in (RUN, UNTRIED, SPEEDUP_ALONE, REFUSED)
        for theirs in ("yes", "no")
        if groups[fate, theirs]
    ]


def written(stack):
    return [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith(f"| {STACKS[stack]} |")]


if __name__ == "__main__":
    old, new = ("\n".join(each(sys.argv[1])) for each in (written, rows))
    PAGE.write_text(PAGE.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
