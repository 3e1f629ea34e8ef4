"""The two nodes, and the folder of their profiles."""

import functools
import importlib
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import identify
from dbcache.adapters.models import find_blocks
from dbcache.bench.floor import Floor
from dbcache.calibration.own_loop import TrafficCalibration
from dbcache.calibration.trials import Trials
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.profile import MAX_STEPS, Identity, check_replaceable
from dbcache.integrations.comfyui.job import binds_profile
from dbcache.integrations.comfyui.report import NodeText, Report
from dbcache.integrations.comfyui.sampling import Sampling
from dbcache.integrations.comfyui.wrappers import KEY, patched
from dbcache.stats import logger
from dbcache.stepcache.recording import Recording

NO_PROFILE = "none"
EXPERT = "diffusion_model"
_MODEL = ("MODEL", {"tooltip": "Any diffusion model, after its LoRAs. For Wan2.2, give each of the two a node."})
_SPEEDUP = {"default": 2.0, "min": 1.0, "max": 10.0, "step": 0.05}
_HIDDEN = {"node": "UNIQUE_ID"}
_LEAVES_NOISE = "its sampler leaves noise for another, so it has no picture to check a floor on. Set min_psnr to 0"

# ComfyUI may drop a node's result between two runs. These hold no tensor.
_calibrations: dict[tuple[Path, float, float], tuple[Identity, TrafficCalibration]] = {}


class DBCache:
    DESCRIPTION = "Faster sampling: skips model calls, forecasts their outputs, and pays back the error."
    CATEGORY = "dbcache"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for any sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        speedup = "2 makes at most half the model calls, and 1 all. For a model of 4 to 8 steps, lower the steps."
        profile = "Made by DBCache Calibrate, on runs like this one."
        profiles = [NO_PROFILE, *sorted(path.name for path in _folder().glob("*.json"))]
        count = "How many steps run the model, in place of the speedup. At 0, the speedup decides."
        floor = "If the profile holds a floor, it decides in place of the speedup. A run outside its range is uncached."
        return {
            "required": {"model": _MODEL, "speedup": ("FLOAT", _SPEEDUP | {"tooltip": speedup})},
            # A saved workflow has its values in this order, so a new input goes last.
            "optional": {
                "profile": (profiles, {"tooltip": profile}),
                "computed_steps": ("INT", {"default": 0, "min": 0, "max": MAX_STEPS, "tooltip": count}),
                "keep_floor": ("BOOLEAN", {"default": True, "tooltip": floor}),
            },
            "hidden": _HIDDEN,
        }

    @classmethod
    def IS_CHANGED(cls, profile: str = NO_PROFILE, **_: Any) -> int:
        """ComfyUI keeps a node's result while its inputs are the same, and a profile may have been rewritten."""
        return 0 if profile == NO_PROFILE else _profile_path(profile).stat().st_mtime_ns

    def patch(
        self,
        model: Any,
        speedup: float,
        profile: str = NO_PROFILE,
        computed_steps: int = 0,
        keep_floor: bool = True,
        node: str | None = None,
    ) -> tuple[Any]:
        settings: dict[str, Any] = {"computed_steps": computed_steps} if computed_steps else {"speedup": speedup}
        if profile not in (NO_PROFILE, "", None):
            loaded = _load_profile(profile, model)
            settings = {"profile": loaded} if keep_floor and loaded.floor else settings | {"profile": loaded}
        config = DBCacheConfig.model_validate(settings)
        text = NodeText(node)

        def on_sampling(sampling: Sampling) -> Tensor:
            result, report = sampling.run(config, None)
            logger.info("dbcache: %s", report.summary)
            text.show(str(report))
            return result

        return (patched(model, on_sampling),)


class DBCacheCalibrate:
    DESCRIPTION = (
        "Use it in place of DBCache, and queue 8, 16 or 32 runs with other seeds or prompts. Each gives the uncached "
        "picture, takes up to four times as long, and improves a profile in models/dbcache."
    )
    CATEGORY = "dbcache"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for one sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        speedup = _SPEEDUP | {"min": 1.05, "tooltip": "The speedup that you will give DBCache."}
        name = {
            "default": "profile",
            "tooltip": "The file to write. Runs add up under one name, so give a new one to start anew.",
        }
        required = {"model": _MODEL, "speedup": ("FLOAT", speedup), "name": ("STRING", name)}
        floor = "A floor in dB for each picture, or 0 for none. It needs the vae, and 30 runs to promise 90% of runs."
        optional = {
            "min_psnr": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 100.0, "step": 0.5, "tooltip": floor}),
            "vae": ("VAE", {"tooltip": "With it, calibration compares pictures, and not latents."}),
        }
        return {"required": required, "optional": optional, "hidden": _HIDDEN}

    def patch(
        self, model: Any, speedup: float, name: str, min_psnr: float = 0, vae: Any = None, node: str | None = None
    ) -> tuple[Any]:
        path = _profile_path(name)
        check_replaceable(path, "name")
        if min_psnr and vae is None:
            raise ValueError("dbcache: a floor is checked on pictures. Connect the vae, or set min_psnr to 0")
        identity = _identity(model)
        known, calibration = _calibrations.get((path, speedup, min_psnr), (None, None))
        if known is None or calibration is None or not identity.is_like(known):
            speedups = None if min_psnr else [speedup]
            calibration = TrafficCalibration({EXPERT: identity}, SyncGroup(), speedups, Floor(psnr=min_psnr or None))
            _calibrations[path, speedup, min_psnr] = identity, calibration
        text = NodeText(node)

        def on_sampling(sampling: Sampling) -> Tensor:
            trials = _trials_of(sampling, vae, has_floor=bool(min_psnr))
            text.show(_calibrate(trials, calibration, path))
            return trials.uncached_result()

        return (patched(model, on_sampling),)


def _trials_of(sampling: Sampling, vae: Any, *, has_floor: bool) -> Trials[Tensor]:
    def generate(recording: Recording) -> Tensor:
        if has_floor and recording.config.enabled and not sampling.ends_clean:
            raise ValueError(_LEAVES_NOISE)
        result, report = sampling.run(recording.config, recording)
        if recording.config.enabled and not recording.is_complete:
            raise ValueError(_why_unfollowed(report))
        return result

    decodes = vae is not None and sampling.ends_clean
    return Trials(generate, sampling.weights, pictures=functools.partial(sampling.decode, vae) if decodes else None)


def _calibrate(trials: Trials[Tensor], calibration: TrafficCalibration, path: Path) -> str:
    """Returns what to tell the user. The run's picture survives whatever becomes of the profile."""
    try:
        is_new = calibration.add(trials)
    except ValueError as error:
        return _warning(f"this run does not calibrate: {error}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        finding = calibration.save(path)
    except OSError as error:
        advice = "Close any program that has it open. The next run writes it, with what this one found"
        return _warning(f"{path} could not be written ({error.strerror}). {advice}")
    logger.info("dbcache: %s", finding)
    return finding if is_new else f"⚠ this run added nothing. Change the seed or the prompt each time.\n{finding}"


def _why_unfollowed(report: Report) -> str:
    uncached = (note.text for note in report.notes if note.code == "uncached_sampler")
    return next(uncached, f"{report.sampler} did not run each of its steps, or had only one")


def _warning(text: str) -> str:
    logger.warning("dbcache: %s", text)
    return f"⚠ {text}."


def _load_profile(name: str, model: Any) -> Profile:
    profile = Profile.load(_profile_path(name))
    profile.require_model(EXPERT, _identity(model))
    # Earlier profiles list a sampler's seed among its settings.
    return profile.model_copy(update={"guidance": tuple(each for each in profile.guidance if binds_profile(each[0]))})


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
