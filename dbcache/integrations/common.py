"""What the plugins of all serving stacks share. Importing this file does not import torch."""

import os
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from itertools import groupby
from typing import Any

from dbcache.config import DBCacheConfig
from dbcache.config.fields import Settings, unquote
from dbcache.config.files import read_environment
from dbcache.config.variables import OURS

ENDLESS = 10_000  # more steps than any request has


def own_variables() -> dict[str, str]:
    """The DBCACHE_ variables that are set. With none, a plugin must change nothing."""
    return {name: text for name, text in os.environ.items() if name.startswith(OURS) and unquote(text)}


def own_settings() -> Settings:
    """What the DBCACHE_ variables and the DBCACHE_CONFIG file say, without any stack's variables."""
    return read_environment(own_variables())


def own_config() -> DBCacheConfig:
    return DBCacheConfig.from_settings(own_settings())


def is_switched_on() -> bool:
    """By the DBCACHE_ variables. They need not be complete, since a stack's own settings may add to them."""
    enabled = own_settings().get("enabled")
    return bool(own_variables()) and (enabled is None or enabled.value)


def as_cache_dit(config: DBCacheConfig) -> DBCacheConfig:
    """Where no rule was chosen, the threshold rule: whoever asks a stack for cache-dit has chosen that."""
    return config.replace(cache_type="DBCache")


def for_any_steps(mask: Sequence[Any]) -> str:
    """As bins. cache-dit cuts a mask that is too long, and reads zeros past the end of one that is too short."""
    runs = [len(list(run)) for _, run in groupby([1, *map(int, mask[1:]), 0])]
    runs[-1] = ENDLESS
    return "/".join(",".join(map(str, sizes)) for sizes in (runs[::2], runs[1::2]))


def experts_of(owner: Any) -> list[Any]:
    """Of a stack's pipeline, or of its stage."""
    models = (getattr(owner, name, None) for name in ("transformer", "transformer_2", "unet"))
    return list(dict.fromkeys(model for model in models if model is not None))


def tokens_of_rank(tokens: int, padding: int, rank: int, ranks: int) -> int:
    """How many of a rank's tokens are real. The padding is at the end, and may fill more than one shard."""
    shard = (tokens + padding) // ranks
    return min(max(tokens - rank * shard, 0), shard)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def require_internals(distribution: str, tested: Iterable[str], names: Iterable[str]) -> None:
    """Raise one error if any of `names`, such as "package.module:Class.method", is not in the installed stack."""
    missing = []
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            missing.append(f"{name} ({error})")
    if missing:
        raise RuntimeError(
            f"dbcache cannot run in {distribution} {_version(distribution)}, which lacks {', '.join(missing)}. It was "
            f"tested with {distribution} {' and '.join(tested)}: install that, or unset every DBCACHE_ variable"
        )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "of an unknown version"
