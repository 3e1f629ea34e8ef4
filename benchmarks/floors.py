"""A floor that was calibrated on mixed requests, on fresh ones from the same mix."""

import time
from typing import Any, NamedTuple

import numpy as np

import dbcache
from benchmarks.pages import markdown
from benchmarks.profiles import Traffic, counted_work, generate, quiet
from benchmarks.speedup import EVALUATION, FIRST_SEED
from dbcache import demo
from dbcache.bench.metrics import psnr
from subjects import flux_model
from subjects.traffic import mixed_requests

CALIBRATED = 40
FRESH = 100


class Subject(NamedTuple):
    model: Any
    floor: float


SUBJECTS = {"Wan, mixed": Subject(demo, 30), "FLUX, mixed steps": Subject(flux_model, 40)}


def row(title):
    model, floor = SUBJECTS[title]
    pipe = quiet(model.load_pipeline())
    text = flux_model.still if model is flux_model else str
    traffic = Traffic(
        mixed_requests(CALIBRATED, 0, model.PROMPTS, video=model is demo),
        mixed_requests(FRESH, FIRST_SEED, list(map(text, EVALUATION)), video=model is demo),
    )
    with counted_work(pipe, traffic.calibrated) as work:
        began = time.monotonic()
        profile = dbcache.calibrate(pipe, traffic.calibrated, min_psnr=floor)
    print(f"{profile.finding}\nIt took {time.monotonic() - began:.0f} s.", flush=True)

    reports = []
    dbcache.enable_cache(pipe, profile=profile, on_request=reports.append)
    cached = [generate(pipe, request) for request in traffic.fresh]
    dbcache.disable_cache(pipe)
    skips = [stats.blocks_run < stats.blocks_total for stats in reports]
    is_served = np.array(["outside_floor" not in stats.note_codes for stats in reports])
    # A request that skipped nothing is its own uncached run.
    pairs = zip(traffic.fresh, cached, skips, strict=True)
    scores = np.array([psnr(generate(pipe, request) if skipped else own, own) for request, own, skipped in pairs])
    blocks_total = sum(stats.blocks_total for stats in reports)
    blocks_run = sum(stats.blocks_run for stats in reports)
    return {
        "subject": title,
        "floor, dB": str(floor),
        "computed steps": str(profile.floor.computed_steps),
        "within the range": f"{is_served.mean():.0%}",
        "skipped some steps": f"{np.mean(skips):.0%}",
        "promised": f"{int(100 * profile.floor.share)}%",
        "held": f"{np.mean(scores[is_served] >= floor):.0%}",
        "worst, dB": f"{scores.min():.1f}",
        "counted speedup": f"{blocks_total / blocks_run:.2f}x",
        "calibration's work": f"{work():.1f}",
    }


def sections():
    return {"floors": markdown(list(map(row, SUBJECTS)))}
