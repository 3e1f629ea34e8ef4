"""The two nodes, and the folder of their profiles."""

import functools
import importlib
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from dbcache.adapters.calls import replay
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import identify
from dbcache.adapters.models import find_blocks
from dbcache.calibration.stream import MOST_REQUESTS, Stream
from dbcache.calibration.trials import Workshop
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.profile import MAX_STEPS, Identity, check_replaceable
from dbcache.integrations.comfyui.job import binds_profile
from dbcache.integrations.comfyui.report import NodeText, Report
from dbcache.integrations.comfyui.wrappers import KEY, Sample, patched
from dbcache.stats import logger
from dbcache.stepcache.recording import Recording

NO_PROFILE = "none"
EXPERT = "diffusion_model"
_MODEL = ("MODEL", {"tooltip": "Any diffusion model, after its LoRAs. For Wan2.2, give each of the two a node."})
_SPEEDUP = {"default": 2.0, "min": 1.0, "max": 10.0, "step": 0.05}
_HIDDEN = {"node": "UNIQUE_ID"}

# ComfyUI may drop a node's result between two runs. These hold no tensor.
_streams: dict[tuple[Path, float], tuple[Identity, Stream]] = {}


class DBCache:
    DESCRIPTION = "Faster sampling: skips model calls, forecasts their outputs, and pays back the error."
    CATEGORY = "dbcache"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, for any sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        speedup = "2 makes at most half the model calls, and 1 all. For a model of 4 to 8 steps, lower the steps."
        profile = "Made by DBCache Calibrate, for the same speedup, sampler, steps, size and cfg."
        profiles = [NO_PROFILE, *sorted(path.name for path in _folder().glob("*.json"))]
        count = "How many steps run the model, in place of the speedup. At 0, the speedup decides."
        return {
            "required": {"model": _MODEL, "speedup": ("FLOAT", _SPEEDUP | {"tooltip": speedup})},
            # A saved workflow has its values in this order, so a new input goes last.
            "optional": {
                "profile": (profiles, {"tooltip": profile}),
                "computed_steps": ("INT", {"default": 0, "min": 0, "max": MAX_STEPS, "tooltip": count}),
            },
            "hidden": _HIDDEN,
        }

    @classmethod
    def IS_CHANGED(cls, profile: str = NO_PROFILE, **_: Any) -> int:
        """ComfyUI keeps a node's result while its inputs are the same, and a profile may have been rewritten."""
        return 0 if profile == NO_PROFILE else _profile_path(profile).stat().st_mtime_ns

    def patch(
        self, model: Any, speedup: float, profile: str = NO_PROFILE, computed_steps: int = 0, node: str | None = None
    ) -> tuple[Any]:
        settings: dict[str, Any] = {"computed_steps": computed_steps} if computed_steps else {"speedup": speedup}
        if profile not in (NO_PROFILE, "", None):
            settings["profile"] = _load_profile(profile, model)
        config = DBCacheConfig.model_validate(settings)
        text = NodeText(node)

        def on_sampling(sample: Sample) -> Tensor:
            result, report = sample(config, None)
            logger.info("dbcache: %s", report.summary)
            text.show(str(report))
            return result

        return (patched(model, on_sampling),)


class DBCacheCalibrate:
    DESCRIPTION = (
        "Use it in place of DBCache, and queue 8, 16 or 32 runs with other seeds or prompts. Each gives the uncached "
        "picture, takes up to five times as long, and improves a profile in models/dbcache."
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
        return {"required": required, "hidden": _HIDDEN}

    def patch(self, model: Any, speedup: float, name: str, node: str | None = None) -> tuple[Any]:
        check_replaceable(path := _profile_path(name), "name")
        identity = _identity(model)
        known, stream = _streams.get((path, speedup), (None, None))
        if known is None or stream is None or not identity.is_like(known):
            stream = Stream(Workshop({EXPERT: identity}, SyncGroup()), [speedup])
            _streams[path, speedup] = identity, stream
        text = NodeText(node)

        def on_sampling(sample: Sample) -> Tensor:
            result, finding = _calibrate(sample, stream, path)
            text.show(finding)
            return result

        return (patched(model, on_sampling),)


class _UnfollowedError(Exception):
    """A run that shows nothing to calibrate on."""


def _calibrate(sample: Sample, stream: Stream, path: Path) -> tuple[Tensor, str]:
    """The uncached result, and what to tell the user. The result survives whatever becomes of the profile."""
    results: list[Tensor] = []

    def generate(recording: Recording, decode: bool) -> None:
        result, report = replay(functools.partial(sample, recording.config, recording), {})
        results[:] = [result]
        if recording.config.enabled and not recording.is_complete:
            raise _UnfollowedError(_why_unfollowed(report))

    before = stream.requests
    try:
        stream.add(generate)
    except _UnfollowedError as error:
        generate(Recording(DBCacheConfig(enabled=False)), False)
        return results[0], _warning(f"this run does not calibrate: {error}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        finding = stream.save(path)
    except OSError as error:
        advice = "Close any program that has it open. The next run writes it, with what this one found"
        return results[0], _warning(f"{path} could not be written ({error.strerror}). {advice}")
    logger.info("dbcache: %s", finding)
    if stream.requests == before < MOST_REQUESTS:
        finding = f"⚠ this run added nothing. Change the seed or the prompt each time, and nothing else.\n{finding}"
    return results[0], finding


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
