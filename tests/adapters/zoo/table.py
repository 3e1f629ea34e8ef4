"""Writes the table of models in docs/models.md: `python -m tests.adapters.zoo.table`."""

from pathlib import Path

from dbcache.adapters.quirks import QUIRKS, Quirk
from subjects.cases import CASES
from tests.adapters.pipelines.families import FAMILIES

PAGE = Path(__file__).parents[3] / "docs" / "models.md"
MARK = "<!-- The rest of this page is written by `python -m tests.adapters.zoo.table`. -->\n"
TRAINED = {"WanTransformer3DModel", "FluxTransformer2DModel"}  # the demo's model, and the benchmarks'


def _notes(quirk):
    notes = {
        f"Refused: {quirk.refused}.": quirk.refused,
        f"The probe is `{quirk.probe}`.": quirk.probe != Quirk().probe,
        "Its last blocks read its first, so `bn` may not exceed `fn`.": quirk.long_skips,
        f"`{quirk.between}` is skipped with the blocks.": quirk.between,
        "Calls that write its KV cache compute.": quirk.writes_cache,
    }
    return " ".join(note for note, applies in notes.items() if applies)


def _row(name):
    pipelines = ", ".join(title for title, family in FAMILIES.items() if family.model == name)
    level = "trained" if name in TRAINED else "pipeline" if pipelines else "model" if name in CASES else "refusal"
    return f"| `{name}` | {level} | {pipelines} | {_notes(QUIRKS.get(name, Quirk()))} |"


def page():
    names = sorted({*CASES, *QUIRKS}, key=str.lower)
    summary = f"Of {len(names)} denoiser classes, {len(CASES)} are cached and {len(names) - len(CASES)} are refused."
    rows = ["| Class | Tested | Pipelines tested | Notes |", "|---|---|---|---|", *map(_row, names)]
    return "\n".join([PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, summary, "", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
