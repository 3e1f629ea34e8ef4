"""Writes the fixtures: what commit 0d6ca6e offered, and what it did. The tests ask today's code the same questions.

git worktree add ../released 0d6ca6e
PYTHONPATH=../released:. python tests/released/record.py
"""

import inspect
import json
import os
import pkgutil
import subprocess
import tempfile
from enum import EnumMeta
from pathlib import Path
from typing import get_args, get_type_hints

import torch
import typer
from PIL import Image
from typer.testing import CliRunner

import dbcache
from dbcache import DBCacheConfig, Profile, enable_cache
from dbcache.cli import app
from dbcache.stats import Reason
from subjects import builders
from subjects.weights import noise

COMMIT = "0d6ca6e"
FIXTURES = Path(__file__).with_name("fixtures")

# As that commit's docs and examples show them.
NAMES = {
    "dbcache": "enable_cache disable_cache calibrate Cache DBCacheConfig Profile",
    "dbcache:Cache": "config stats override request step",
    "dbcache:DBCacheConfig": "from_env from_file replace for_expert to_python to_env",
    "dbcache:Profile": "save load",
    "dbcache.bench": "run",
    "dbcache.demo": "load_pipeline PROMPTS",
}
# For each field of the threshold rule: a value other than the default, its SGLang variable, and the peers' keys.
RULE = {
    "fn": (2, "FN", "Fn_compute_blocks"),
    "bn": (1, "BN", "Bn_compute_blocks"),
    "threshold": (0.12, "RDT", "residual_diff_threshold"),
    "warmup": (7, "WARMUP", "max_warmup_steps"),
    "warmup_interval": (2, "", ""),
    "max_consecutive": (-1, "MC", "max_continuous_cached_steps"),
    "max_cached": (9, "", "max_cached_steps"),
    "mask": ("fast", "SCM_PRESET", "steps_computation_mask scm_steps_mask_policy"),
    "mask_policy": ("static", "SCM_POLICY", "steps_computation_policy scm_steps_policy"),
    "forecast": ("taylor", "", ""),
    "taylor_order": (2, "TS_ORDER", "taylorseer_order"),
}
TAYLOR = {"forecast": "taylor"}
RUNS = {
    "wan_t2v": [
        {},
        {"threshold": 0.01, "warmup": 2} | TAYLOR,
        {"mask": "medium", "warmup": 1, "secondary": {"fn": 2, "max_cached": 1}},
        {"mask": "2,1/2,3", "mask_policy": "static", "secondary": {"mask": "101001", "warmup": 0}},
    ],
    "flux": [
        {"enabled": False},
        {"threshold": 0.08, "warmup": 2},
        {"threshold": 0.08, "warmup": 2} | TAYLOR,
        {"threshold": 0.08, "warmup": 2, "taylor_order": 2} | TAYLOR,
        {"fn": 2, "bn": 1, "warmup": 6, "warmup_interval": 2, "max_consecutive": None},
        {"fn": 0, "mask": "ultra", "mask_policy": "static"},
        {"threshold": 1, "warmup": 1, "max_consecutive": 2, "max_cached": 5},
    ],
    "flux_img2img": [{"mask": "fast"}],
    "flux_controlnet": [TAYLOR],
    "flux2": [{"threshold": 0.04, "warmup": 2}],
    "wan_vace": [TAYLOR],
    "sd3_skip_layers": [{"warmup": 2}],
}
PROFILED = {"num_inference_steps": 16}


def parameters(name):
    """Each parameter's name, kind and default. None for what is not a function."""
    found = pkgutil.resolve_name(name)
    if not inspect.isroutine(found):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def choices(hint):
    if isinstance(hint, EnumMeta):
        return [member.value for member in hint]
    return [choice for part in get_args(hint) for choice in choices(part)]


def flags():
    group, found = typer.main.get_command(app), {}
    for name, command in {"dbcache": group, **group.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            spellings = [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
            for spelling in spellings:
                found[f"{name} {spelling}"] = {
                    "default": str(each.default),
                    "required": each.required,
                    "multiple": each.multiple,
                    "switch": getattr(each, "is_flag", False),
                    "choices": choices(get_type_hints(command.callback)[each.name]),
                }
    return found


def compared():
    """What `dbcache compare --json` prints for two pictures."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{shift}.png" for shift in range(2)]
        for shift, path in enumerate(paths):
            Image.fromarray(((noise(16, 16, 3) + shift / 8).sigmoid() * 255).byte().numpy()).save(path)
        return json.loads(CliRunner().invoke(app, ["compare", *paths, "--json"]).stdout)


def environments():
    sglang = "SGLANG_CACHE_DIT_"
    for expert in ("", "SECONDARY_"):
        for name, (value, theirs, _) in RULE.items():
            yield {f"DBCACHE_{expert}{name.upper()}": str(value)}
            if theirs and not (expert and theirs.startswith("SCM_")):
                yield {sglang + expert + theirs: str(value)}
        yield from ({sglang + expert + name: "true"} for name in ("TAYLORSEER", "DMD"))
    yield from ({"DBCACHE_ENABLED": "off"}, {sglang + "ENABLED": "False"}, {"DBCACHE_PAYBACK": ' "yes"\r'})
    yield {sglang + "SCM_COMPUTE_BINS": "3 1", sglang + "SCM_CACHE_BINS": "2,4", sglang + "SCM_PRESET": "slow"}
    yield {"DBCACHE_SPEEDUP": "3", "DBCACHE_PROFILE": "profile-v2.json"}
    yield {"DBCACHE_CONFIG": "../../config/samples/settings.yaml", "DBCACHE_FN": "3", sglang + "FN": "4"}


def dictionaries():
    for name, (value, _, keys) in RULE.items():
        yield from ({key: value} for key in (name, *keys.split()))
    yield {"enable_taylorseer": True, "enable_separate_cfg": True, "num_inference_steps": 9, "cache_type": "DBCache"}
    yield {"cache_config": {"Bn_compute_blocks": 1}}
    yield {"cache_backend": "cache_dit", "cache_config": {"Bn_compute_blocks": 1}}
    yield {"mask": [1, 1, 0, 1], "payback": True, "secondary": {"mask": None, "max_warmup_steps": 2}}
    yield {"speedup": 2.5, "enabled": False}
    yield {"speedup": 3, "profile": "profile-v1.json"}


def dumps(config):
    return {"json": json.loads(config.model_dump_json()), "python": config.to_python(), "env": config.to_env()}


def run(pipeline, settings):
    """The stats, and a digest of the output: its parts along eight random directions."""
    pipe, call = getattr(builders, pipeline)()
    cache = enable_cache(pipe, settings)
    output = builders.generate(pipe, call).flatten().double()
    directions = torch.nn.functional.normalize(noise(8, len(output), seed=7).double())
    return {"stats": cache.stats.to_dict(), "digest": (directions @ output).tolist()}


def write(name, records):
    """One record a line."""
    lines = ",\n".join(json.dumps(record) for record in records)
    Path(f"{name}.json").write_text(f"[\n{lines}\n]\n")


def main():
    head = subprocess.check_output(["git", "-C", Path(dbcache.__file__).parent, "rev-parse", "HEAD"], text=True)
    if not head.startswith(COMMIT):
        raise SystemExit(f"dbcache was imported from {dbcache.__file__}. Put a checkout of {COMMIT} on PYTHONPATH")
    pipe, call = builders.wan_t2v()
    profile = dbcache.calibrate(pipe, [call | PROFILED], progress=False)
    profile.save("profile-v2.json")
    Profile(**profile.model_dump() | {"version": 1, "response": None}).save("profile-v1.json")
    names = [f"{owner}{'.' if ':' in owner else ':'}{name}" for owner in NAMES for name in NAMES[owner].split()]
    write("names", ([name, parameters(name)] for name in names))
    write("flags", flags().items())
    write("compared", compared().items())
    write("reasons", (reason.value for reason in Reason))
    write("variables", ([given, DBCacheConfig.from_env(given).to_python()] for given in environments()))
    write("configs", ([given, dumps(DBCacheConfig(**given))] for given in dictionaries()))
    write("runs", ([name, settings, run(name, settings)] for name in RUNS for settings in RUNS[name]))


if __name__ == "__main__":
    os.chdir(FIXTURES)
    main()
