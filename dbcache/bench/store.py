"""Decide which results in an output folder still hold for this run."""

import inspect
import json
import os
import platform
import re
import secrets
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dbcache.adapters.distributed import local
from dbcache.adapters.private import stored_weight
from dbcache.bench.measure import is_compiled
from dbcache.bench.pipelines import Call
from dbcache.bench.results import DBCACHE, Results, digest
from dbcache.bench.ulysses import world_size
from dbcache.files import keep_copy

PACKAGES = ("torch", "diffusers", "transformers", "cache-dit", "dbcache-dit")
REPORT_TITLE = b"<title>dbcache"
LORA = ("scaling", "active_adapters", "disable_adapters")  # the attributes of peft's layers


def open_results(out: Path, pipe: Any, calls: Sequence[Call], tell: Callable[[str], None]) -> Results:
    """Empty results for this run, or the folder's where they are of the same model, calls and versions."""
    new = Results(
        model=describe_model(pipe),
        calls=[_describe(call) for call in calls],
        packages=_versions(),
        hardware=_describe_hardware(pipe),
        code=code_digest(),
    )
    path = out / "results.json"
    report = out / "report.html"
    if report.exists() and REPORT_TITLE not in report.read_bytes():
        tell(f"{report} is not dbcache's. It is kept as {keep_copy(report).name}.")
        report.unlink()
    if not path.exists():
        return new

    def set_aside(why: str) -> None:
        kept = " and ".join(keep_copy(each).name for each in (path, report) if each.exists())
        report.unlink(missing_ok=True)
        tell(f"{why} What was there is kept as {kept}.")

    try:
        old = Results.load(path)
        reason = _difference(old, new)
    except ValueError:
        reason = "is not a results file of this version"
    if reason:
        set_aside(f"{path} {reason}. Starting afresh.")
        path.unlink()
        return new
    outdated = []
    if old.code != new.code and old.of(DBCACHE):
        outdated.append("dbcache has changed, so its rows run again.")
        old.rows = [row for row in old.rows if row.method != DBCACHE]
    if old.hardware != new.hardware and any(row.timings for row in old.rows):
        outdated.append("The hardware, threads or compilation differ, so the timings run again.")
        for row in old.rows:
            row.timings = []
    if outdated:
        set_aside(" ".join(outdated))
    tell(f"Resuming from {path}.")
    return new.model_copy(update={"rows": old.rows, "loops": old.loops})


def _difference(old: Results, new: Results) -> str | None:
    for name in {**old.model, **new.model}:
        if old.model.get(name) != new.model.get(name):
            return f"is of another model ({name})"
    for name in old.packages.keys() & new.packages.keys() - {"dbcache-dit"}:
        if old.packages[name] != new.packages[name]:
            return f"was made with {name} {old.packages[name]}, not {new.packages[name]}"
    return "is of other prompts, seeds or arguments" if old.calls != new.calls else None


def describe_model(pipe: Any) -> dict[str, str]:
    parts = sorted(pipe.components.items())
    models = [part for _, part in parts if isinstance(part, torch.nn.Module)]
    dtypes = {str(weight.dtype).removeprefix("torch.") for model in models for weight in model.parameters()}
    configs = [getattr(pipe.components.get("scheduler"), "config", {}), pipe.config]
    # Component entries and private keys hold only paths and versions.
    settings = [{k: v for k, v in c.items() if k[0] != "_" and k not in pipe.components} for c in configs]
    parameters = inspect.signature(pipe.__call__).parameters
    settings.append(
        {name: _describe(each.default) for name, each in parameters.items() if each.default is not each.empty}
    )
    description = {
        "pipeline": type(pipe).__name__,
        "source": Path(pipe.config.get("_name_or_path", "")).name,
        "scheduler": type(pipe.scheduler).__name__,
        "dtype": ", ".join(sorted(dtypes)),
        "device": pipe._execution_device.type,
        "ranks": str(world_size()),
        "settings": digest(json.dumps(settings, sort_keys=True, default=str).encode()),
        "weights": digest(repr([_describe_part(model) for model in models]).encode()),
    }
    modules = (module for model in models for module in model.modules())
    # A LoRA's scale and whether it is active are not among the weights.
    adapted = [[getattr(module, name) for name in LORA] for module in modules if all(hasattr(module, n) for n in LORA)]
    return description | ({"lora": digest(repr(adapted).encode())} if adapted else {})


def _describe_part(model: torch.nn.Module) -> list[str]:
    config = getattr(model, "config", {})
    settings = {key: each for key, each in config.items() if key[0] != "_"} if isinstance(config, Mapping) else {}
    layers = [type(module).__name__ for module in model.modules()]
    weights = (_checksum(stored_weight(model, name, weight)) for name, weight in model.state_dict().items())
    return [json.dumps(settings, sort_keys=True, default=str), *layers, *weights]


def _checksum(weight: Any) -> str:
    """Of all its values, also if it is sharded or quantized."""
    if not isinstance(weight, torch.Tensor) or (weight := local(weight)).is_meta:
        return _unknown()
    weight = weight if type(weight.data) is torch.Tensor else weight.dequantize()
    return str(zlib.crc32(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()))


def _describe(value: Any) -> Any:
    """A call's arguments as JSON, with a digest for what is large."""
    if isinstance(value, Mapping):
        return {str(name): _describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, torch.Generator):
        unused = torch.Generator(value.device).manual_seed(value.initial_seed()).get_state()
        state = value.get_state()
        return f"seed {value.initial_seed()}" if torch.equal(state, unused) else _describe(state)
    if isinstance(value, torch.Tensor | np.ndarray | Image.Image):
        array = value.detach().cpu().float().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return f"{'x'.join(map(str, array.shape))} {digest(array.tobytes())}"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum | Path | torch.dtype | torch.device | np.generic):
        return str(value)
    return f"{getattr(value, '__qualname__', type(value).__name__)}, {_unknown()}"


def _unknown() -> str:
    """For what cannot be shown to be the same as in an earlier run, such as a callback. That is measured again."""
    return f"run {secrets.token_hex(4)}"


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def _describe_hardware(pipe: Any) -> dict[str, str]:
    hardware = {"cpu": processor(), "cores": str(os.cpu_count()), "threads": str(torch.get_num_threads())}
    if (device := pipe._execution_device).type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(device)
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    offloaded = any(hasattr(part, "_hf_hook") or part.device.type != device.type for part in parts)
    modes = {"compiled": is_compiled(pipe), "offloaded": offloaded}
    return hardware | {"system": platform.system()} | {name: "yes" for name, on in modes.items() if on}


def _versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def code_digest() -> str:
    """A digest of the cache's source, since a clone can change while its version number does not."""
    root = Path(__file__).parents[1]
    outside = ("bench", "cli", "demo", "integrations")
    files = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in outside]
    return digest(b"".join(path.read_bytes() for path in sorted(files)))
