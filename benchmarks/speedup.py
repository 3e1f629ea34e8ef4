"""`speedup=` and its peers on the small trained models: the tables of docs/benchmarks.md."""

from dataclasses import dataclass
from types import ModuleType

from benchmarks.pages import markdown
from dbcache import demo
from dbcache.bench import frontier, peers, plot
from dbcache.bench.floor import Floor
from dbcache.bench.methods import ours
from dbcache.bench.pipelines import make_calls
from dbcache.bench.results import DBCACHE, FEWER_STEPS, Results
from dbcache.bench.runner import open_runner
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
SPEEDUPS = (3, 4)
ROUNDS = 9  # one round's ratio is off by about a fifth on a shared machine

# The settings of `dbcache bench --peers` that bound some subject's envelope at 3x or 4x, and their near rivals.
PEERS = {
    FEWER_STEPS: [f"steps/{factor}" for factor in (2.5, 3, 3.5, 4)],
    "cache-dit": [
        *(f"warmup=1 every={every} taylor=2" for every in (4, 5)),
        *(f"warmup=2 every={every} taylor=1" for every in (7, 10)),
        "warmup=4 every=24",
        "warmup=4 threshold=0.8 taylor=1",
    ],
    "FirstBlockCache": [f"threshold={threshold}" for threshold in (0.12, 0.17, 0.25, 0.4)],
    "TaylorSeer": [
        *(f"warmup=1 span=blocks interval={interval}" for interval in (3, 5)),
        *(f"warmup=1 span=lite interval={rest}" for rest in ("4 order=2", "4 tail=1", "5", "6 tail=1")),
        *(f"warmup=3 span=lite interval={rest}" for rest in ("3", "5 tail=1", "7")),
    ],
    "MagCache": [
        *(f"retention=0.1 threshold={limit} max_skip={skip}" for limit, skip in ((0.24, 3), (0.5, 5), (2, 8))),
        *(f"retention=0.05 threshold=10 max_skip={skip}" for skip in (2, 3)),
    ],
    "SeaCache": ["threshold=0.37 max_consecutive=0", *(f"threshold=10 max_consecutive={n}" for n in (2, 3, 4))],
}


@dataclass(frozen=True)
class Subject:
    title: str
    model: ModuleType
    arguments: dict

    def calls(self, prompts, first_seed):
        """Each prompt has a seed of its own."""
        seeded = enumerate(prompts if self.model is demo else map(flux_model.still, prompts), first_seed)
        return [make_calls([{"prompt": prompt}], [seed], **self.arguments)[0] for seed, prompt in seeded]


GUIDED_FLUX = {"num_inference_steps": 50, "true_cfg_scale": 3.0, "negative_prompt": ""}
SUBJECTS = {
    "wan": Subject("Wan, guided", demo, {}),
    "flux": Subject("FLUX, unguided", flux_model, {"num_inference_steps": 28}),
    "flux-guided": Subject("FLUX, guidance 3", flux_model, GUIDED_FLUX),
    "flux-guided-4": Subject("FLUX, guidance 4", flux_model, GUIDED_FLUX | {"true_cfg_scale": 4.0}),
    "wan-12": Subject("Wan, guidance 12", demo, {"guidance_scale": 12.0}),
    "wan-unguided": Subject("Wan, unguided", demo, {"guidance_scale": 1.0}),
}


def opened(name, options):
    subject = SUBJECTS[name]
    calls = subject.calls(EVALUATION[: options.prompts], FIRST_SEED)
    return open_runner(subject.model.load_pipeline(), calls, folder(name, options), floor=Floor())


def folder(name, options):
    """A trial on fewer prompts has a folder of its own, so that it does not displace the peers' results."""
    return options.out / (name if options.prompts >= len(EVALUATION) else f"{name}-{options.prompts}")


def score(name, options):
    sweep = {(setting.method, setting.name): setting for setting in peers.sweep()}
    others = [] if options.no_peers else [sweep[method, each] for method, names in PEERS.items() for each in names]
    with opened(name, options) as runner:
        runner.forget(options.redo)
        configs = [{"threshold": 0.24}, {"payback": True}, {}, *({"speedup": speedup} for speedup in SPEEDUPS)]
        runner.score([*map(ours, configs), *others])
        if failed := [f"{row.title}: {row.error}" for row in runner.results.rows if row.error]:
            raise RuntimeError(f"on {name}, {'; '.join(failed)}")


def time(names, options):
    for name in names:
        with opened(name, options) as runner:
            runner.time([ours({"speedup": speedup}) for speedup in SPEEDUPS], options.rounds)


def load(names, options):
    return {SUBJECTS[name].title: Results.load(folder(name, options) / "results.json") for name in names}


def sections(subjects):
    tables = {"headline": headline, "margins": margins, "peers": each_peer, "threshold": threshold}
    found = {
        name: markdown([row for title, results in subjects.items() for row in rows(title, results)])
        for name, rows in tables.items()
    }
    first = next(iter(subjects.values()))
    versions = ", ".join(f"{name} {version}" for name, version in first.packages.items() if name != "dbcache-dit")
    return found | {"hardware": f"{first.hardware['cpu']}, one thread, float32; {versions}."}


def figure(subjects):
    rows = {title: results.rows for title, results in subjects.items()}
    return plot.svg([plot.Panel(f"{title}: PSNR, dB", rows[title], "psnr") for title in list(rows)[:2]])


def budgets(results):
    for speedup in SPEEDUPS:
        if row := results.find(DBCACHE, f"speedup={speedup:.1f}"):
            yield speedup, row


def headline(title, results):
    for speedup, alone in budgets(results):
        peer = frontier.best_peer(results, speedup)
        yield {
            "subject": title,
            "`speedup=`": str(speedup),
            "loop, wall-clock (range)": str(alone.speed.loop_speedup) if alone.speed else "",
            "PSNR (worst prompt)": f"{alone.quality.psnr:.1f} ({alone.quality.worst_psnr:.1f})",
            "best peer": f"{peer[1]:.1f} ({peer[0]})" if peer else "",
        }


def margins(title, results):
    for speedup, alone in budgets(results):
        if not (usual := frontier.best_peer(results, speedup, default_warmup=True)):
            continue
        psnr, ssim = (frontier.best_peer(results, speedup, metric)[1] for metric in ("psnr", "ssim"))
        yield {
            "subject": f"{title}, {speedup}x",
            "margin": f"{alone.quality.psnr - psnr:+.1f} ({alone.quality.psnr - usual[1]:+.1f})",
            "SSIM / best peer's": f"{alone.quality.ssim:.4f} / {ssim:.4f}",
        }


def each_peer(title, results):
    scores = [frontier.peers_at(results, speedup) for speedup in SPEEDUPS]
    cells = {name: "/".join(f"{at[name]:.1f}" if name in at else "-" for at in scores) for name in PEERS}
    yield {"subject": title} | cells


def threshold(title, results):
    plain, payback = (results.find(DBCACHE, name).quality for name in ("threshold=0.24", "payback=true"))
    yield {
        "subject": title,
        "counted": f"{plain.counted_speedup:.1f}x",
        "PSNR": f"{plain.psnr:.1f}",
        "`payback=True`": f"{payback.psnr:.1f}",
        "no settings, at 2x": f"{results.find(DBCACHE, ours({}).name).quality.psnr:.1f}",
    }
