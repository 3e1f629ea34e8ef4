import random
from pathlib import Path

import pytest

from dbcache.bench import frontier, tables
from dbcache.bench.results import Results, Row, Sample


def row(method, speedup, *psnrs, ssim=0.99, **fields):
    scores = {"ssim": ssim, "worst_frame_psnr": 0, "worst_frame_ssim": 0, "flicker": None, "frames": 1}
    work = {"work": round(12_000 / speedup), "uncached_work": 12_000}
    samples = {index: Sample(psnr=psnr, **scores, **work) for index, psnr in enumerate(psnrs)}
    return Row(method=method, name=f"{speedup}x", samples=samples, **fields)


def results(*rows):
    return Results(model={}, calls=[], packages={}, hardware={}, code="", rows=list(rows))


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


def test_the_gate_needs_both_floors_on_every_prompt():
    rows = [row("dbcache", 2, 29, 29), row("dbcache", 3, 50, 27), row("dbcache", 4, 50, ssim=0.93)]
    assert frontier.fastest_at_gate(results(*rows, row("a", 5, 50))) is rows[0]
    assert tables.verdict(results(*rows[1:])).startswith("No config")


def test_a_stored_file_of_version_1_opens():
    stored = Results.load(Path(__file__).with_name("results-v1.json"))
    (config,) = stored.of("dbcache")
    assert config.quality.counted_speedup == pytest.approx(48 / 30, rel=0.01)
    assert config.speed.loop_speedup.median == config.timings[0].uncached_loop / config.timings[0].loop
