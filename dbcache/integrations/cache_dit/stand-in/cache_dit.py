"""Stands in for cache-dit, where this folder is on PYTHONPATH."""

import sys

from dbcache.integrations import cache_dit, common
from dbcache.integrations.cache_dit.step_cache import step_cache_config
from dbcache.stats import logger

ignored = [name for name in common.own_variables() if name != "DBCACHE_ENABLED"]
if ignored and step_cache_config() is None:
    logger.warning("%s does nothing here: the stack's own settings for cache-dit apply", " and ".join(ignored))
sys.modules[__name__] = cache_dit
