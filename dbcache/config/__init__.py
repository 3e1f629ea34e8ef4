"""The settings: their model, their sources (dictionaries, variables, files), and the profile file."""

from dbcache.config.model import DBCacheConfig
from dbcache.config.profile import Profile

__all__ = ["DBCacheConfig", "Profile"]
