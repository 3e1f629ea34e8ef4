"""The two tensor operations of the cache."""

from dbcache.kernels.reference import combine, probe

__all__ = ["combine", "probe"]
