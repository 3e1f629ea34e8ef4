"""ComfyUI's nodes. They use its public wrappers alone, so they serve every model. ComfyUI is imported as they run."""

import functools
import importlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.calls import replay
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import identify
from dbcache.adapters.models import find_blocks
from dbcache.adapters.sigmas import read_sigmas
from dbcache.calibration.stream import Stream
from dbcache.calibration.trials import Workshop
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Identity, check_replaceable
from dbcache.denoiser import CachedDenoiser, Host
from dbcache.stats import logger
from dbcache.stepcache.tape import Tape

KEY, NO_PROFILE, EXPERT = "dbcache", "none", "diffusion_model"
UNSUITED = {
    "dpm_fast|dpm_adaptive|heunpp2|ar_video": "it calls the model off the schedule",
    "dpmpp_2m_sde.*": "it does as well with fewer steps: lower those, or choose er_sde",
}
_CACHES = re.compile("(db|easy|lazy|tea|mag|fb|first_?block|deep)_?cache|cache_?dit|taylorseer", re.I)
_MODEL = ("MODEL", {"tooltip": "Any diffusion model, after its LoRAs. For Wan2.2, give each of the two a node."})
_SPEEDUP = {"default": 2.0, "min": 1.0, "max": 10.0, "step": 0.05}

Sample = Callable[[DBCacheConfig, Tape | None], Tensor]

# ComfyUI may drop a node's result between two runs. These hold no tensor.
_streams: dict[tuple[Path, float], tuple[Identity, Stream]] = {}


class DBCache:
    DESCRIPTION = "Faster sampling: skips model calls, forecasts their outputs, and pays back the error."
    CATEGORY, FUNCTION, RETURN_TYPES = "dbcache", "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for any sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        speedup = "2 makes at most half the model calls, and 1 all. Models of 4 to 8 steps bear 1.33 at the most."
        profile = "Made by DBCache Calibrate, for the same speedup, sampler, steps, size and cfg."
        profiles = [NO_PROFILE, *sorted(path.name for path in _folder().glob("*.json"))]
        return {
            "required": {"model": _MODEL, "speedup": ("FLOAT", _SPEEDUP | {"tooltip": speedup})},
            "optional": {"profile": (profiles, {"tooltip": profile})},
        }

    @classmethod
    def IS_CHANGED(cls, profile: str = NO_PROFILE, **_: Any) -> int:
        """ComfyUI keeps a node's result while its inputs are the same, and a profile may have been rewritten."""
        return 0 if profile == NO_PROFILE else _profile_path(profile).stat().st_mtime_ns

    def patch(self, model: Any, speedup: float, profile: str = NO_PROFILE) -> tuple[Any]:
        path = None if profile in (NO_PROFILE, "", None) else _profile_path(profile)
        config = DBCacheConfig.model_validate({"speedup": speedup, "profile": path})
        if config.profile is not None:
            config.profile.require_model(EXPERT, _identity(model))
        return (_patched(model, lambda sample: sample(config, None)),)


class DBCacheCalibrate:
    DESCRIPTION = (
        "Use it in place of DBCache, and queue 8, 16 or 32 runs with other seeds or prompts. Each gives the uncached "
        "picture, takes up to five times as long, and improves a profile in models/dbcache."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = "dbcache", "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for one sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        speedup = _SPEEDUP | {"min": 1.05, "tooltip": "The speedup that you will give DBCache."}
        name = {
            "default": "profile",
            "tooltip": "The file to write. Runs add up under one name, so give a new one to start anew.",
        }
        return {"required": {"model": _MODEL, "speedup": ("FLOAT", speedup), "name": ("STRING", name)}}

    def patch(self, model: Any, speedup: float, name: str) -> tuple[Any]:
        check_replaceable(path := _profile_path(name), "name")
        identity, (known, stream) = _identity(model), _streams.get((path, speedup), (None, None))
        if known is None or stream is None or not identity.is_like(known):
            stream = Stream(Workshop({EXPERT: identity}, SyncGroup()), [speedup])
            _streams[path, speedup] = identity, stream

        def calibrate(sample: Sample) -> Tensor:
            latest: list[Tensor] = []

            def generate(tape: Tape, decode: bool) -> None:
                latest[:] = [replay(functools.partial(sample, tape.config, tape), {})]

            stream.add(generate)
            path.parent.mkdir(parents=True, exist_ok=True)
            logger.info("dbcache: %s", stream.save(path))
            return latest[0]

        return (_patched(model, calibrate),)


NODE_CLASS_MAPPINGS = {"DBCache": DBCache, "DBCacheCalibrate": DBCacheCalibrate}
NODE_DISPLAY_NAME_MAPPINGS = {"DBCache": "DBCache", "DBCacheCalibrate": "DBCache Calibrate"}


def _patched(model: Any, run: Callable[[Sample], Tensor]) -> Any:
    _refuse_other_caches(model)
    wrappers = importlib.import_module("comfy.patcher_extension").WrappersMP

    def around_sampler(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Tensor:
        _refuse_other_caches(guider.model_patcher, but=KEY)  # one may have been added after this node
        return run(lambda config, tape: _sample(executor, config, tape, guider, *args, **kwargs))

    model = model.clone()
    model.add_wrapper_with_key(wrappers.SAMPLER_SAMPLE, KEY, around_sampler)
    model.add_wrapper_with_key(wrappers.PREDICT_NOISE, KEY, _around_prediction)
    return model


def _sample(
    executor: Any, config: DBCacheConfig, tape: Tape | None, guider: Any, sigmas: Tensor, extra: Any, *args: Any
) -> Any:
    """One run of a sampler. Its state lies in the run's own options, and goes with them."""
    sampler, options = executor.class_obj, dict(extra["model_options"])
    function = getattr(sampler, "sampler_function", sampler)
    name = re.sub("^sample_|_function$", "", getattr(function, "__name__", type(function).__name__))
    flow = isinstance(guider.inner_model.model_sampling, importlib.import_module("comfy.model_sampling").CONST)
    try:
        levels = read_sigmas(sigmas, flow)
    except ValueError:
        logger.warning("dbcache: %s runs uncached, since its sigmas do not fall at every step", name)
        return executor(guider, sigmas, extra, *args)
    scales = {key: value for key, value in vars(guider).items() if "cfg" in key} | getattr(sampler, "extra_options", {})
    scales["guidance"] = (guider.conds.get("positive") or [{}])[0].get("guidance")  # FLUX's
    scales = {key: float(value) for key, value in scales.items() if isinstance(value, int | float)}
    host = Host(name, jumps=_jumps(guider.conds, sigmas), guidance=scales, tape=tape)
    denoiser = CachedDenoiser(lambda x, sigma, predict: predict(x, sigma), levels, config, flow, host)
    for pattern, why in UNSUITED.items():
        if re.fullmatch(pattern, name):
            denoiser.give_up(why)
    options[KEY] = state = [denoiser, len(options.get("sampler_post_cfg_function", ()))]
    try:
        # Some samplers write to their sigmas, and calibration runs them again.
        result = executor(guider, sigmas if tape is None else sigmas.clone(), extra | {"model_options": options}, *args)
        stats = denoiser.stats
        level = logging.INFO if tape is None else logging.DEBUG
        logger.log(level, "dbcache: %s made %d model calls of %d", name, stats.blocks_run, stats.blocks_total)
        return result
    finally:
        state.clear()
        denoiser.close()  # a traceback would keep its tensors


def _around_prediction(executor: Any, x: Tensor, sigma: Tensor, options: Any, seed: Any = None) -> Any:
    if not options.get(KEY):
        return executor(x, sigma, options, seed)
    denoiser, hooks = options[KEY]
    if len(options.get("sampler_post_cfg_function", ())) > hooks:
        denoiser.give_up("it reads the unguided output of every call")
    return denoiser(x, sigma, predict=lambda x, sigma: executor(x, sigma, options, seed))


def _jumps(conds: dict[str, Any], sigmas: Tensor) -> list[int]:
    """The steps at which a cond or a ControlNet comes or goes. ComfyUI compares in the sigmas' own precision."""
    steps = sigmas[:-1].cpu()
    active = [(steps <= start) & (steps >= end) for each in conds.values() for start, end in _ranges(each or ())]
    return (torch.stack(active).diff().any(0).nonzero().flatten() + 1).tolist() if active else []


def _ranges(conds: Any) -> Iterator[tuple[float, float]]:
    for cond in conds:
        yield float(cond.get("timestep_start", "inf")), float(cond.get("timestep_end", 0))
        control = cond.get("control")
        while control is not None:
            if limits := getattr(control, "timestep_range", None):
                yield float(limits[0]), float(limits[1])
            control = getattr(control, "previous_controlnet", None)


def _refuse_other_caches(model: Any, but: str | None = None) -> None:
    options = model.model_options
    names = [key for wrappers in model.wrappers.values() for key in wrappers]
    names += [*options, *options.get("transformer_options", {})]
    names += [getattr(options.get("model_function_wrapper"), "__qualname__", "")]
    if found := next(filter(None, (_CACHES.search(str(name)) for name in names if name != but)), None):
        raise ValueError(f"dbcache: this model has another cache node ({found[0]}). Remove or bypass one of the two")


def _identity(model: Any) -> Identity:
    network = model.get_model_object(EXPERT)
    return identify(network, find_blocks(network))


def _folder() -> Path:
    return Path(importlib.import_module("folder_paths").models_dir) / KEY


def _profile_path(name: str) -> Path:
    """Whoever can post a workflow must not reach other files."""
    if not re.fullmatch(r"\w[\w .()+-]{0,99}", name := name.strip()):
        raise ValueError(f"dbcache: the profile is named {name!r}, but must be a plain file name, such as wan-high")
    return _folder() / f"{name.removesuffix('.json')}.json"
