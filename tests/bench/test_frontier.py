import json
import random
from pathlib import Path

import pytest

from dbcache.bench import frontier, report, tables
from dbcache.bench.floor import Floor
from dbcache.bench.results import Results, Row, Sample


def row(method, speedup, *psnrs, ssim=0.99, perceptual=None, **fields):
    scores = {"ssim": ssim, "worst_frame_psnr": 0, "worst_frame_ssim": 0, "flicker": None, "frames": 1}
    work = {"work": round(12_000 / speedup), "uncached_work": 12_000}
    samples = {index: Sample(psnr=psnr, perceptual=perceptual, **scores, **work) for index, psnr in enumerate(psnrs)}
    return Row(method=method, name=f"{speedup}x", samples=samples, **fields)


def results(*rows, **fields):
    return Results(model={}, calls=[], packages={}, hardware={}, code="", rows=list(rows), **fields)


def test_the_best_peer_is_interpolated_on_each_envelope():
    found = results(
        row("a", 2, 40),
        row("a", 3, 20),  # slower and worse than the next
        row("a", 8, 30),
        row("b", 1, 100),  # skipped nothing
        row("b", 3, 50, default_warmup=False),
        row("b", 6, 99, error="failed"),
        row("dbcache", 8, 90),
    )
    assert frontier.best_peer(found, 4) == ("a", pytest.approx(35))
    assert frontier.best_peer(found, 3) == frontier.best_peer(found, 2) == ("b", 50)
    assert frontier.best_peer(found, 2, default_warmup=True) == ("a", 40)
    assert frontier.best_peer(found, 4, "ssim") == ("a", 0.99)
    assert frontier.best_peer(found, 9) is None
    assert frontier.lead_over_peers(found, row("dbcache", 4, 38)) == pytest.approx(3)
    assert frontier.lead_over_peers(found, row("dbcache", 1.2, 70)) is None  # no peer was tried so slow


@pytest.mark.parametrize("seed", range(10))
def test_no_setting_lies_above_its_envelope(seed):
    rng = random.Random(seed)
    points = frontier.points(row("a", rng.uniform(1.1, 6), rng.uniform(10, 60)) for _ in range(20))
    line = frontier.envelope(points)
    assert all(frontier.value_at(line, point.speedup) >= point.value - 1e-9 for point in points)
    assert all(frontier.value_at(line, point.speedup) == pytest.approx(point.value) for point in line)


@pytest.mark.parametrize(
    ("floor", "fastest"),
    [
        ({"psnr": 28, "ssim": 0.94}, "2x"),
        ({"psnr": 29}, "4x"),
        ({"psnr": 27, "ssim": 0.94}, "3x"),
        ({"psnr": 30, "ssim": 0.94}, None),  # the mean of 3x holds it, and 1x skips nothing
        ({"perceptual": 0.02}, "3x"),  # it was not measured for 4x
        ({"perceptual": 0.01}, "2x"),
    ],
)
def test_the_fastest_row_holds_each_limit_on_every_call(floor, fastest):
    rows = [
        row("dbcache", 1, 100, 100),
        row("dbcache", 2, 29, 29, perceptual=0.01),
        row("dbcache", 3, 50, 27, perceptual=0.02),
        row("dbcache", 4, 50, 50, ssim=0.93),
        row("dbcache", 6, 50, error="not finished"),
    ]
    best = results(floor=Floor(**floor)).fastest(rows)
    assert (best and best.name) == fastest


def test_the_worst_call_is_the_one_that_breaks_the_floor():
    config = row("dbcache", 2, 40, 30, 50)
    for sample, distance in zip(config.samples.values(), (0.02, 0.01, 0.03), strict=True):
        sample.perceptual = distance
    assert config.worst_first(Floor(psnr=20)) == [1, 0, 2]
    assert config.worst_first(Floor(psnr=20, perceptual=0.025)) == [2, 1, 0]
    assert config.worst_first(Floor(perceptual=1)) == [2, 0, 1]


def test_the_verdict_tells_how_far_fewer_steps_hold_the_floor():
    rows = [row("dbcache", 2, 40), row("fewer steps", 3, 35), row("fewer steps", 4, 29)]
    verdict = tables.verdict(results(*rows, floor=Floor(psnr=30), recommended="2x"))
    assert verdict.startswith("Recommended: 2x") and "PSNR at least 30" in verdict and "up to 3.00x counted" in verdict
    assert tables.verdict(results(*rows, floor=Floor(psnr=41))).startswith("No config")


def leaves(value, path=()):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}
    return {path: value}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_file_opens_whole(version, tmp_path):
    path = Path(__file__).with_name(f"results-v{version}.json")
    opened = Results.load(path)
    stored = leaves(json.loads(path.read_text(encoding="utf-8")) | {"version": 3})
    assert stored.items() <= leaves(opened.model_dump(mode="json")).items()
    assert opened.recommendation is opened.of("dbcache")[0]
    assert opened.floor == (Floor(psnr=28, ssim=0.94) if version == 1 else Floor(psnr=30))
    report.write(opened, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"Recommended: {opened.recommended}" in page
    assert "<th>detail</th>" in page
    shown = [cells["detail"] for cells in tables.main_table(opened.rows, opened)]
    assert all((cell == "-") == (version < 3) for cell in shown)


def test_a_rows_detail_is_the_mean_of_its_calls_once_they_all_have_one():
    found = row("a", 2, 40, 30)
    found.samples[0].detail = 0.5
    assert found.quality.detail is None
    found.samples[1].detail = 1.0
    assert found.quality.detail == 0.75
