"""The settings that the environment gives."""

import os
from collections.abc import Mapping

from dbcache.config.fields import Settings
from dbcache.config.files import read_file
from dbcache.config.values import SWITCH, unquote
from dbcache.config.variables import CONFIG, read_variables


def read_environment(environ: Mapping[str, str] | None = None) -> Settings:
    """Our variables, over SGLang's, over the file that DBCACHE_CONFIG names."""
    environ = os.environ if environ is None else environ
    path = unquote(environ.get(CONFIG, ""))
    try:
        settings = read_file(path) if path else Settings()
    except OSError as error:
        raise ValueError(f"{CONFIG} is {path!r}, but must name a config file ({error.strerror})") from None
    settings |= read_variables(environ)
    return settings


def switched_off() -> bool:
    """Whether DBCACHE_ENABLED is false, which overrules a config given in code too."""
    text = os.environ.get("DBCACHE_ENABLED", "")
    return bool(unquote(text)) and not SWITCH.read("DBCACHE_ENABLED", text).value
