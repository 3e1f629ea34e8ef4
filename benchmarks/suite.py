"""Run dbcache and its peers on the trained models, and rewrite the docs' figures from the results.

python -m benchmarks.suite                                    # all that out/ does not hold yet
python -m benchmarks.suite --subject wan --only dbcache --repeats 0
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import dbcache
from benchmarks import summary
from benchmarks.pages import ROOT
from dbcache import bench, demo
from dbcache.bench.jobs import UNFINISHED
from dbcache.bench.pipelines import make_calls
from dbcache.bench.results import Results, digest
from dbcache.bench.store import code_digest, describe_model
from subjects import flux_model

# Nothing may be tuned on these prompts, in any motion, or on these seeds.
FIRST_SEED = 2000
EVALUATION = (
    "a blue circle moving down on grass",
    "an orange triangle moving right on sand",
    "a purple square moving left on water",
    "a yellow cross moving left on grass",
    "an orange ring moving up on bricks",
    "a white circle moving right on water",
    "a red square moving up on bricks",
    "a blue cross moving down on sand",
)
CALIBRATION = demo.PROMPTS[6:10]
RULES = (
    {"threshold": 0.08},
    {"threshold": 0.12},
    {},
    {"threshold": 0.24, "max_consecutive": 8},
    {"threshold": 0.4, "max_consecutive": 8},
    {"threshold": 0.24, "max_consecutive": 8, "mask": "fast"},
)
SPEEDUPS = (2, 3, 4, 5)
# One round's ratio is off by about a fifth on a shared machine, so the speedups with a target for the clock get more.
MORE_ROUNDS = 8


@dataclass(frozen=True)
class Subject:
    title: str
    model: ModuleType
    arguments: dict

    def calls(self, prompts, first_seed):
        """Each prompt has a seed of its own."""
        seeded = enumerate(prompts if self.model is demo else map(flux_model.still, prompts), first_seed)
        return [make_calls([prompt], [seed], **self.arguments)[0] for seed, prompt in seeded]


GUIDED_FLUX = {"num_inference_steps": 50, "true_cfg_scale": 3.0, "negative_prompt": ""}
SUBJECTS = {
    "wan": Subject("Wan, guided", demo, {}),
    "flux": Subject("FLUX, unguided", flux_model, {"num_inference_steps": 28}),
    "flux-guided": Subject("FLUX, guided", flux_model, GUIDED_FLUX),
    "wan-rough": Subject("Wan, guidance 12", demo, {"guidance_scale": 12.0}),
    "wan-unguided": Subject("Wan, unguided", demo, {"guidance_scale": 1.0}),
}


def measure(subject, out, only=None, redo=(), repeats=5):
    pipe, configs = subject.model.load_pipeline(), []
    if only != "peers":
        configs = [rule | {"payback": payback} for rule in RULES for payback in (False, True)]
        configs += [{"speedup": speedup} for speedup in SPEEDUPS]
        profile = calibrated(pipe, subject, out, again="dbcache" in redo)
        configs += [{"speedup": speedup, "profile": profile} for speedup in SPEEDUPS]
    calls = subject.calls(EVALUATION, FIRST_SEED)
    bench.run(pipe, calls, configs, out=out, peers=only != "dbcache", repeats=repeats, timed_peers=2, redo=redo)
    if judged := [config for config in configs if config.get("speedup") in summary.BUDGETS]:
        bench.run(pipe, calls, judged, out=out, repeats=MORE_ROUNDS * repeats)


def calibrated(pipe, subject, out, again):
    """A profile's path. It is kept until the cache's code or the model changes, as its rows are."""
    key = digest(f"{code_digest()} {describe_model(pipe)} {subject.arguments}".encode())
    if again or not (out / f"profile-{key}.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        pipe.set_progress_bar_config(disable=True)
        dbcache.calibrate(pipe, subject.calls(CALIBRATION, 0)).save(out / f"profile-{key}.json")
    return out / f"profile-{key}.json"


def complete(results):
    return results.peers and results.of("dbcache") and all(row.error != UNFINISHED for row in results.rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--subject", action="append", choices=SUBJECTS, help="repeatable; all by default")
    parser.add_argument("--only", choices=("peers", "dbcache", "docs"), help="docs: run nothing")
    parser.add_argument("--redo", action="append", choices=("timings", "dbcache", "peers"), default=[])
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds; 0 measures quality alone")
    parser.add_argument("--out", type=Path, default=ROOT / "out")
    options = parser.parse_args()
    for name in options.subject or SUBJECTS if options.only != "docs" else ():
        print(f"\n{SUBJECTS[name].title}", flush=True)
        measure(SUBJECTS[name], options.out / name, options.only, options.redo, options.repeats)
    paths = {subject.title: options.out / name / "results.json" for name, subject in SUBJECTS.items()}
    found = {title: Results.load(path) for title, path in paths.items() if path.exists()}
    sections = summary.sections(found)
    print(*(sections[name] for name in ("margins", "profile-margins", "payback")), sep="\n\n")
    # Part of the subjects or of the methods must not replace the whole.
    if len(found) == len(SUBJECTS) and all(map(complete, found.values())):
        summary.write(found)
    else:
        print(f"\nThe docs stay as they are until {options.out} has dbcache and its peers on every subject.")


if __name__ == "__main__":
    main()
