"""cache-dit's caching interface, translated to dbcache's. See docs/migrating.md.

import dbcache.integrations.cache_dit as cache_dit
"""

from typing import Any

from dbcache.integrations.cache_dit.enabling import disable_cache, enable_cache, refresh_context, summary
from dbcache.integrations.cache_dit.loading import load_configs, load_options
from dbcache.integrations.cache_dit.masks import steps_mask
from dbcache.integrations.cache_dit.options import (
    BasicCacheConfig,
    BlockAdapter,
    DBCacheConfig,
    ForwardPattern,
    ParamsModifier,
    TaylorSeerCalibratorConfig,
)
from dbcache.integrations.cache_dit.stats import CacheStats

__all__ = [
    "BasicCacheConfig",
    "BlockAdapter",
    "CacheStats",
    "DBCacheConfig",
    "ForwardPattern",
    "ParamsModifier",
    "TaylorSeerCalibratorConfig",
    "disable_cache",
    "enable_cache",
    "load_configs",
    "load_options",
    "refresh_context",
    "steps_mask",
    "summary",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(f"dbcache does not have cache-dit's {name}. It has {', '.join(__all__)}")
