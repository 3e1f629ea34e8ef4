"""Write tables into the docs."""

import re
from pathlib import Path

from dbcache.bench.tables import columns

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def markdown(table):
    """A table from rows that map a column's name to its text."""
    if not table:
        return "None."
    names = columns(table)
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in table)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rewrite(page, sections):
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`, for the names that the page has."""

    def replace(found):
        name = found[1]
        return f"<!-- {name} -->\n{sections[name]}\n<!-- /{name} -->" if name in sections else found[0]

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- (\S+) -->.*?<!-- /\1 -->", replace, text, flags=re.S), encoding="utf-8")


def publish(sections, write=True):
    for text in sections.values():
        print(f"\n{text}\n", flush=True)
    for page in (ROOT / "README.md", DOCS / "benchmarks.md") if write and sections else ():
        rewrite(page, sections)
