"""The docs' tables say "met" only where a target is met."""

import pytest

from benchmarks import pages, summary
from dbcache.bench.results import Timing
from tests.bench.test_frontier import results, row

PEERS = [row("SeaCache", 3, 30, ssim=0.95), row("TaylorSeer", 3, 32, ssim=0.96, default_warmup=False)]


def ours(speedup, psnr, clock=3.0, ssim=0.99, **settings):
    environment = {f"DBCACHE_{name.upper()}": value for name, value in settings.items()}
    fixed = {"stages": {}, "steps": 1, "peak_bytes": None, "loop": 1, "total": 1}
    timings = [Timing(uncached_loop=clock, uncached_total=clock, **fixed)]
    return row("dbcache", speedup, psnr, ssim=ssim, environment=environment, timings=timings)


def budget(counted, *scores, **settings):
    made = ours(counted, *scores, **settings)
    made.environment["DBCACHE_SPEEDUP"] = "3.0"
    return made


@pytest.mark.parametrize(
    ("config", "margin", "verdict"),
    [
        (budget(3, 33), "+3.0", "met"),
        (budget(3, 32.9), "+2.9", "**missed: PSNR**"),
        (budget(3, 40, 2.6, 0.94), "+10.0", "**missed: SSIM, clock**"),
        (budget(2.9, 40), "+10.0", "**missed: work**"),
        (budget(3, 38, profile="p.json"), "+6.0", "met"),
        (budget(3, 37, profile="p.json"), "+5.0", "**missed: PSNR**"),
    ],
)
def test_margins(config, margin, verdict):
    (line,) = summary.margins(results(*PEERS, config), "DBCACHE_PROFILE" in config.environment)
    assert (line["margin"], line["targets"]) == (margin, verdict)


def test_one_loss_fails_payback():
    pairs = [ours(2, 30), ours(2, 45, payback="true"), ours(3, 30, threshold="0.4")]
    assert "**+15.0**, met" in summary.payback({"a": results(*pairs)})
    loss = ours(3, 29, threshold="0.4", payback="true")
    assert "**+7.0**, **missed**" in summary.payback({"a": results(*pairs, loss)})


def test_every_table_has_its_place_in_the_docs(tmp_path):
    found = results(*PEERS, budget(3, 33), budget(3, 38, profile="p.json"))
    found.hardware, found.model = {"cpu": "any", "threads": "1"}, {"dtype": "float32"}
    sections = summary.sections({"a": found})
    page = tmp_path / "page.md"
    page.write_text((pages.DOCS / "benchmarks.md").read_text(encoding="utf-8"), encoding="utf-8")
    pages.rewrite(page, sections)
    text = page.read_text(encoding="utf-8")
    assert {name for name in sections if f"<!-- {name} -->\n{sections[name]}\n" not in text} == {"headline"}
    assert "computed, not measured" in text
