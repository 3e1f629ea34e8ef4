"""Environment variables as settings: ours, and SGLang's beneath them."""

import logging
import os
from collections.abc import Mapping
from functools import cache

from dbcache.config.fields import FIELDS, PEERS, RULE, SECONDARY, Settings, read, read_taylorseer, suggest, unquote
from dbcache.config.rules import FOR_THRESHOLD

logger = logging.getLogger("dbcache.settings")

OURS = "DBCACHE_"
SGLANG = "SGLANG_CACHE_DIT_"
CONFIG = OURS + "CONFIG"
CALIBRATE = OURS + "CALIBRATE"  # read by the serving stacks' plugins, as is its floor
FLOOR_LIMITS = {OURS + "MIN_PSNR": "psnr", OURS + "MIN_SSIM": "ssim", OURS + "MAX_PERCEPTUAL": "perceptual"}
BINS = (SGLANG + "SCM_COMPUTE_BINS", SGLANG + "SCM_CACHE_BINS")
EXPERTS = {"": "", "SECONDARY_": SECONDARY}
SGLANG_NAMES = {
    SGLANG + infix + peers.sglang: expert + name
    for infix, expert in EXPERTS.items()
    for name, peers in PEERS.items()
    if peers.sglang and (not expert or (name in RULE and not peers.sglang.startswith("SCM_")))
}
DMD = tuple(SGLANG + infix + "DMD" for infix in EXPERTS)


def variable_for(name: str) -> str:
    return OURS + name.replace(".", "_").upper()


OUR_NAMES = {variable_for(name): name for name in [*FIELDS, *(SECONDARY + name for name in RULE)]}


def read_variables(environ: Mapping[str, str], source: str = "") -> Settings:
    """The settings among these variables. `source` is the `.env` file that they came from."""
    where = f" in {source}" if source else ""
    given = {key: text for key, text in environ.items() if key.startswith((OURS, SGLANG)) and unquote(text)}
    known = [*OUR_NAMES, *SGLANG_NAMES, *BINS, CONFIG, CALIBRATE, *FLOOR_LIMITS]
    for key in given:
        if key not in known and not key.startswith(DMD):
            hint = suggest(key, known, prefix=OURS if key.startswith(OURS) else SGLANG)
            logger.warning("%s%s is not a setting, and is ignored: %s", key, where, hint)

    settings = _read(SGLANG_NAMES, given, where)
    if (switch := settings.get("enabled")) and switch.value:
        settings[FOR_THRESHOLD] = switch
    for key, other in (BINS, BINS[::-1]):
        if key in given and other not in given:
            raise ValueError(f"{key}{where} is {given[key]!r}, but {other} is not set: set both, or neither")
    if BINS[0] in given:
        settings["mask"] = read("mask", "/".join(BINS) + where, "/".join(unquote(given[key]) for key in BINS))
    _replace_dmd(settings, given, where)
    return Settings(settings | _read(OUR_NAMES, given, where))


def switched_off() -> bool:
    """Whether DBCACHE_ENABLED is false, which overrules a config given in code too."""
    text = os.environ.get("DBCACHE_ENABLED", "")
    return bool(unquote(text)) and not read("enabled", "DBCACHE_ENABLED", text).value


def _read(names: Mapping[str, str], given: Mapping[str, str], where: str) -> Settings:
    settings = Settings()
    for key, name in names.items():
        if key in given and key.endswith("TAYLORSEER"):
            settings[name] = read_taylorseer(key + where, given[key])
        elif key in given:
            settings[name] = read(name.removeprefix(SECONDARY), key + where, given[key])
    return settings


def _replace_dmd(settings: Settings, given: Mapping[str, str], where: str) -> None:
    """Forecast with `taylor` for each expert that SGLang would give its DMD forecaster."""
    first, second = (read_taylorseer(key + where, given[key]) if key in given else None for key in DMD)
    if second:  # the second expert inherits TAYLORSEER, and not our stand-in for the first's DMD
        settings.setdefault(SECONDARY + "forecast", settings.get("forecast", second))
    for name, dmd in (("forecast", first), (SECONDARY + "forecast", second or first)):
        if dmd and dmd.value == "taylor":
            _warn_of_dmd()
            if name == "forecast" or name in settings:
                settings[name] = dmd


@cache
def _warn_of_dmd() -> None:
    logger.warning("%s asks for SGLang's DMD forecaster, which dbcache lacks: using taylor", DMD[0])
