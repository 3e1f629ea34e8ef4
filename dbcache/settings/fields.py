"""What each setting allows, and which settings go together."""

import math
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from dbcache.masks import parse_mask
from dbcache.profile import Profile

SECONDARY = "secondary."


class Setting(NamedTuple):
    value: Any
    origin: str  # the key or variable that gave it, and its file
    given: Any  # as it was written


class Settings(dict[str, Setting]):
    """Checked values by field name. The second expert's are under "secondary.<field>"."""


class Kind(NamedTuple):
    parse: Callable[[Any], Any]
    allowed: str

    def read(self, origin: str, given: Any) -> Setting:
        try:
            return Setting(self.parse(unquote(given) if isinstance(given, str) else given), origin, given)
        except (ValueError, TypeError, OSError, ArithmeticError) as error:
            cause = f" ({error})" if self is FIELDS["profile"] else ""
            raise ValueError(f"{origin} is {given!r:.200}, but must be {self.allowed}{cause}") from None


def unquote(text: str) -> str:
    """Compose files and `docker --env-file` pass quotes, spaces and carriage returns on."""
    text = text.strip()
    return unquote(text[1:-1]) if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def suggest(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    nearest = get_close_matches(name.lower(), spellings, n=1, cutoff=0)
    return f"the nearest name is {spellings[nearest[0]]}"


def _number(least: int, *, whole: bool = False) -> Kind:
    def parse(value: Any) -> float:
        number = float(value)
        misread = isinstance(value, bool) or "_" in str(value)  # float() takes True for 1, and "0_1" too
        if misread or not least <= number < math.inf or (whole and not number.is_integer()):
            raise ValueError(value)
        return int(number) if whole else number

    return Kind(parse, f"a {'whole' if whole else 'finite'} number, {least} or more")


def choice(words: dict[str, Any], allowed: str) -> Kind:
    def parse(value: Any) -> Any:
        if str(value).lower() not in words:
            raise ValueError(value)
        return words[str(value).lower()]

    return Kind(parse, allowed)


def _optional(kind: Kind, *more: str) -> Kind:
    def parse(value: Any) -> Any:
        absent = not isinstance(value, Profile) and str(value).lower() in ("none", "null", *more)
        return None if absent else kind.parse(value)

    return Kind(parse, f"{kind.allowed}, or {' or '.join(('none', *more))}")


def _profile(value: Any) -> Profile:
    if isinstance(value, str | PathLike):
        return Profile.load(Path(value).expanduser())
    return Profile.model_validate(value)


SWITCH = choice(
    dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False),
    "true or false (also yes/no, on/off, 1/0)",
)
MASKS = "slow, medium, fast or ultra, a string or list of 0 and 1, bins such as '6,2,2,1/1,3,3'"

# The settings of the threshold rule, which each expert has for itself.
RULE = {
    "fn": _number(0, whole=True),
    "bn": _number(0, whole=True),
    "threshold": _number(0),
    "warmup": _number(0, whole=True),
    "warmup_interval": _number(1, whole=True),
    "max_consecutive": _optional(_number(0, whole=True), "-1"),
    "max_cached": _optional(_number(0, whole=True), "-1"),
    "mask": _optional(Kind(parse_mask, MASKS)),
    "mask_policy": choice({"dynamic": "dynamic", "static": "static"}, "dynamic or static"),
    "forecast": choice({"reuse": "reuse", "taylor": "taylor"}, "reuse or taylor"),
    "taylor_order": _number(1, whole=True),
}
FIELDS = RULE | {
    "enabled": SWITCH,
    "speedup": _optional(_number(1)),
    "profile": _optional(Kind(_profile, "a Profile, the path of a saved one")),
    "payback": SWITCH,
}


def rule_settings(settings: Settings) -> list[str]:
    """The names that ask for the threshold rule. Saying that there is no mask, or no cap, does not."""
    return [
        name
        for name, setting in settings.items()
        if name.removeprefix(SECONDARY) in RULE and not (name in ("mask", "max_cached") and setting.value is None)
    ]


def check_together(settings: Settings) -> None:
    values = {name: setting.value for name, setting in settings.items()}
    if values.get("speedup") is not None and (clashes := rule_settings(settings)):
        raise ValueError(
            f"{settings['speedup'].origin} cannot be combined with "
            f"{', '.join(settings[name].origin for name in clashes)}. Choose one way: a speedup plans the "
            "steps itself, for a known latency; the threshold rule and masks decide as you tune them"
        )
    if values.get("profile") is not None and values.get("speedup") is None:
        raise ValueError(f"{settings['profile'].origin} needs a speedup beside it, such as speedup=3")
    for expert in ("", SECONDARY):
        own = {name: values.get(expert + name, values.get(name)) for name in RULE}
        static = own["mask"] is not None and own["mask_policy"] == "static"
        compares = own["threshold"] is None or 0 < own["threshold"] < 1
        if own["fn"] == 0 and compares and not static:
            raise ValueError(
                f"{(settings.get(expert + 'fn') or settings['fn']).origin} is 0, which leaves no block to "
                "measure the difference on: use 1 or more, a static mask, or a threshold of 0 or 1"
            )
