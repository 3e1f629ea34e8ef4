"""Environment variables as settings: ours, and SGLang's beneath them."""

import logging
from collections.abc import Mapping
from functools import cache

from dbcache.config.fields import FIELDS, FOR_THRESHOLD, RULE, SECONDARY, Settings
from dbcache.config.values import MASK, TAYLORSEER, Setting, suggest, unquote

logger = logging.getLogger("dbcache.settings")

OURS, SGLANG = "DBCACHE_", "SGLANG_CACHE_DIT_"
CONFIG = OURS + "CONFIG"
CALIBRATE = OURS + "CALIBRATE"  # read by the serving stacks' plugins
BINS = (SGLANG + "SCM_COMPUTE_BINS", SGLANG + "SCM_CACHE_BINS")
EXPERTS = {"": "", "SECONDARY_": SECONDARY}
SGLANG_NAMES = {
    SGLANG + infix + spec.sglang: expert + name
    for infix, expert in EXPERTS.items()
    for name, spec in FIELDS.items()
    if spec.sglang and (not expert or (name in RULE and not spec.sglang.startswith("SCM_")))
}
DMD = tuple(SGLANG + infix + "DMD" for infix in EXPERTS)


def variable_for(name: str) -> str:
    return OURS + name.replace(".", "_").upper()


OUR_NAMES = {variable_for(name): name for name in [*FIELDS, *(SECONDARY + name for name in RULE)]}


def read_variables(environ: Mapping[str, str], source: str = "") -> Settings:
    """The settings among these variables. `source` is the `.env` file that they came from."""
    where = f" in {source}" if source else ""
    given = {key: text for key, text in environ.items() if key.startswith((OURS, SGLANG)) and unquote(text)}
    known = [*OUR_NAMES, *SGLANG_NAMES, *BINS, CONFIG, CALIBRATE]
    for key in given:
        if key not in known and not key.startswith(DMD):
            hint = suggest(key, known, prefix=OURS if key.startswith(OURS) else SGLANG)
            logger.warning("%s%s is not a setting, and is ignored: %s", key, where, hint)

    def read(names: dict[str, str]) -> Settings:
        settings = Settings()
        for key, name in names.items():
            if key in given:
                kind = TAYLORSEER if key.endswith("TAYLORSEER") else FIELDS[name.removeprefix(SECONDARY)].kind
                settings[name] = kind.read(key + where, given[key])
        return settings

    settings = read(SGLANG_NAMES)
    if (switch := settings.get("enabled")) and switch.value:
        settings[FOR_THRESHOLD] = switch
    if any(key in given for key in BINS):
        settings["mask"] = _read_bins(given, where)
    _replace_dmd(settings, given, where)
    settings |= read(OUR_NAMES)
    return settings


def _read_bins(given: Mapping[str, str], where: str) -> Setting:
    for key, other in (BINS, BINS[::-1]):
        if other not in given:
            raise ValueError(f"{key}{where} is {given[key]!r}, but {other} is not set: set both, or neither")
    return MASK.read("/".join(BINS) + where, "/".join(unquote(given[key]) for key in BINS))


def _replace_dmd(settings: Settings, given: Mapping[str, str], where: str) -> None:
    """Forecast with `taylor` for each expert that SGLang would give its DMD forecaster."""
    first, second = (TAYLORSEER.read(key + where, given[key]) if key in given else None for key in DMD)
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
