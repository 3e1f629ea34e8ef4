"""The tables follow from the results, and each has a place in the docs."""

import re

from benchmarks import pages, speedup
from dbcache.bench.results import Results, Row, Sample


def row(method, name, counted, psnr, **fields):
    scores = {"ssim": psnr / 100, "worst_frame_psnr": 0, "worst_frame_ssim": 0, "flicker": None, "frames": 1}
    sample = Sample(psnr=psnr, work=1200 // counted, uncached_work=1200, **scores)
    return Row(method=method, name=name, samples={0: sample}, **fields)


def test_the_margins_are_over_the_best_peer_and_reach_the_docs(tmp_path):
    rows = [
        row("SeaCache", "", 3, 30),
        row("TaylorSeer", "", 3, 32, default_warmup=False),
        row("dbcache", "speedup=3.0", 3, 35),
        row("dbcache", "threshold=0.24", 2, 25),
        row("dbcache", "speedup=2.0 min_steps=12", 2, 40),
        row("dbcache", "payback=true", 2, 29),
    ]
    results = Results(model={}, calls=[], packages={}, hardware={"cpu": "any"}, code="", rows=rows)
    sections = speedup.sections({"a": results})
    assert "| a | 3 |  | 35.0 (35.0) | 32.0 (TaylorSeer) |" in sections["headline"]
    assert "| a, 3x | +3.0 (+5.0) | 0.3500 / 0.3200 |" in sections.pop("margins")  # it is only printed
    assert "| a | 2.0x | 25.0 | 29.0 | 40.0 |" in sections["threshold"]
    page = tmp_path / "page.md"
    page.write_bytes((pages.ROOT / "README.md").read_bytes() + (pages.DOCS / "benchmarks.md").read_bytes())
    pages.rewrite(page, sections)
    written = dict(re.findall(r"<!-- (\S+) -->\n(.*?)\n<!-- /", page.read_text(encoding="utf-8"), re.S))
    assert {name: written.get(name) for name in sections} == sections
