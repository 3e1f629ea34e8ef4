"""Faster diffusion transformers, by not recomputing what barely changed since the last denoising step.

cache = enable_cache(pipe, speedup=3)
"""

import importlib
from typing import TYPE_CHECKING, Any

from dbcache.config import DBCacheConfig, Profile

if TYPE_CHECKING:
    from dbcache.api import Cache, disable_cache, enable_cache
    from dbcache.calibration import Calibration, calibrate
    from dbcache.denoiser import cached_denoiser

__all__ = [
    "Cache",
    "Calibration",
    "DBCacheConfig",
    "Profile",
    "cached_denoiser",
    "calibrate",
    "disable_cache",
    "enable_cache",
]

# These need torch, which reading settings should not wait for.
_LAZY = {
    "Cache": "api",
    "enable_cache": "api",
    "disable_cache": "api",
    "cached_denoiser": "denoiser",
    "calibrate": "calibration",
    "Calibration": "calibration",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dbcache' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dbcache.{_LAZY[name]}"), name)
