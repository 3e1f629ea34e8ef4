"""Stands in for cache-dit, where this folder is on PYTHONPATH."""

import sys

from dbcache.config.variables import CALIBRATE
from dbcache.integrations import cache_dit, common
from dbcache.integrations.cache_dit.step_cache import step_cache_config
from dbcache.stats import logger

ignored = [name for name in common.own_variables() if name != "DBCACHE_ENABLED"]
if ignored and step_cache_config() is None:
    logger.warning("%s does nothing here: the stack's own settings for cache-dit apply", " and ".join(ignored))
elif CALIBRATE in ignored:
    logger.warning("%s does nothing here, since dbcache cannot run this stack's requests again", CALIBRATE)
sys.modules[__name__] = cache_dit
