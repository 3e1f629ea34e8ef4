"""Measure what the docs show, and rewrite their tables.

python -m benchmarks                      # every part
python -m benchmarks speedup              # the peers' results are kept in out/, so only dbcache's rows run again
python -m benchmarks speedup --subject wan --rounds 0 --no-peers    # a trial: it prints, and leaves the docs alone
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import speedup
from benchmarks.pages import DOCS, ROOT, publish
from benchmarks.pool import run

UNTIMED = (
    "pretrained",
    "routes",
    "detail",
    "added_noise",
    "short_runs",
    "replicas",
    "profiles",
    "floors",
    "compatibility",
    "memory",
)
PARTS = (*UNTIMED, "speedup", "overhead", "demo")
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


def main():
    options, start = parse(), time.monotonic()
    parts = options.parts or PARTS
    os.environ["OMP_NUM_THREADS"] = "1"  # for numpy in the workers; the models are too small to gain from more
    subjects = (options.subject or list(speedup.SUBJECTS)) if "speedup" in parts else []
    untimed = [(part, "sections") for part in UNTIMED if part in parts]
    run(untimed + [("speedup", "score", name, options) for name in subjects], WORKERS)

    # What is timed runs alone.
    if options.rounds:
        run([(part, "timings") for part in ("pretrained", "routes") if part in parts], workers=1)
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
        os.environ["OMP_NUM_THREADS"] = str(WORKERS)
        run([("overhead", "sections")], workers=1, threads=WORKERS)
    print(f"Done in {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
