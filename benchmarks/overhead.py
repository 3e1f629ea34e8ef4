"""The docs' table of the cache's own work, from the timings of time_overhead.py."""

from importlib.metadata import version

import torch

from benchmarks.pages import markdown
from benchmarks.timed import DEVICE, GPU, HOOKED_BLOCKS, duration, results_of
from dbcache.bench.store import processor

CPU_LEAD = 3  # the least ratio of cache-dit's own work to ours
HOOK_SECONDS = 100e-6  # for each block: 0.03% of a Wan2.2 A14B step, which takes 23 s on four GPUs


def sections():
    """The table of this device. Raises, with the table, if the cache's own work breaks a bound."""
    results = results_of("benchmarks/time_overhead.py")
    assert results["Generation"]["dbcache"]["computed"] == results["Generation"]["cache-dit"]["computed"]
    steps = {group: {name: each["seconds"] for name, each in found.items()} for group, found in results.items()}
    hooks, generation = steps.pop("Hooks"), steps.pop("Generation")
    hook = (hooks["dbcache"] - hooks["uncached"]) / HOOKED_BLOCKS
    table = [
        {"measure": name}
        | {cache: duration(seconds[cache]) for cache in ("dbcache", "cache-dit")}
        | {"ratio": f"{seconds['cache-dit'] / seconds['dbcache']:.2f}"}
        for name, seconds in (steps | {f"Generation ({duration(generation['uncached'])} uncached)": generation}).items()
    ]
    hardware = torch.cuda.get_device_name() if GPU else f"{processor()}, {torch.get_num_threads()} threads"
    text = f"{hardware}, torch {version('torch')}. A hook adds {duration(hook)} to a block.\n\n{markdown(table)}"
    is_behind = any(seconds["cache-dit"] < CPU_LEAD * seconds["dbcache"] for seconds in steps.values())
    if hook > HOOK_SECONDS or (not GPU and is_behind):
        bounds = f"a hook may add {duration(HOOK_SECONDS)}, and a step's ratio on a CPU is at least {CPU_LEAD}"
        raise AssertionError(f"{bounds}:\n{text}")
    return {f"overhead-{DEVICE}": text}
