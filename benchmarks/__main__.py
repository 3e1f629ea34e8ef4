"""Measure what the docs show, and rewrite their tables.

python -m benchmarks                      # every part
python -m benchmarks speedup              # the peers' results are kept in out/, so only dbcache's rows run again
python -m benchmarks speedup --subject wan --rounds 0 --no-peers    # a trial: it prints, and leaves the docs alone
"""

import argparse
import importlib
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks import speedup
from benchmarks.pages import DOCS, ROOT, rewrite

PARTS = ("speedup", "compatibility", "memory", "overhead", "demo")
WORKERS = 2


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--subject", action="append", choices=speedup.SUBJECTS, help="repeatable; all by default")
    parser.add_argument("--prompts", type=int, default=len(speedup.EVALUATION), help="how many to score")
    parser.add_argument("--rounds", type=int, default=speedup.ROUNDS, help="timed rounds; 0 measures quality alone")
    parser.add_argument("--no-peers", action="store_true", help="run no peer that out/ lacks")
    parser.add_argument("--redo", action="append", choices=("timings", "dbcache", "peers"), default=[])
    parser.add_argument("--out", type=Path, default=ROOT / "out")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}: choose from {', '.join(PARTS)}")
    return options


def call(threads, module, function, *arguments):
    torch.set_num_threads(threads)
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def run(jobs, workers, threads=1):
    """Run each (module, function, arguments...) in a fresh process, and publish the sections that it returns."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for done in as_completed([pool.submit(call, threads, *job) for job in jobs]):
            publish(done.result() or {})


def publish(sections, write=True):
    for text in sections.values():
        print(f"\n{text}\n", flush=True)
    for page in (ROOT / "README.md", DOCS / "benchmarks.md") if write else ():
        rewrite(page, sections)


def main():
    options, start = parse(), time.monotonic()
    parts = options.parts or PARTS
    subjects = (options.subject or list(speedup.SUBJECTS)) if "speedup" in parts else []
    untimed = [(part, "sections") for part in ("compatibility", "memory") if part in parts]
    run(untimed + [("speedup", "score", name, options) for name in subjects], WORKERS)

    # What is timed runs alone.
    if subjects:
        run([("speedup", "time", subjects, options)] if options.rounds else [], workers=1)
        found = speedup.load(subjects, options)
        trial = options.subject or options.no_peers or not options.rounds or options.prompts < len(speedup.EVALUATION)
        publish(speedup.sections(found), write=not trial)
        if not trial:
            (DOCS / "img" / "bench-headline.svg").write_text(speedup.figure(found), encoding="utf-8")
    if "demo" in parts:
        subprocess.run([sys.executable, "-m", "dbcache", "demo", "--out", DOCS / "img"], check=True)
    if "overhead" in parts:
        run([("overhead", "sections")], workers=1, threads=WORKERS)
    print(f"Done in {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
