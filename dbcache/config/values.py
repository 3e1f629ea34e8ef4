"""Parsing the value of one setting, as people write it in code, in a shell or in a file."""

import math
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from dbcache.config.profile import Profile
from dbcache.masks import parse_mask


class Setting(NamedTuple):
    value: Any
    origin: str  # the key or variable that gave it, and its file
    given: Any  # as it was written


class Kind(NamedTuple):
    parse: Callable[[Any], Any]
    allowed: str

    def read(self, origin: str, given: Any) -> Setting:
        try:
            return Setting(self.parse(unquote(given) if isinstance(given, str) else given), origin, given)
        except (ValueError, TypeError, OSError, ArithmeticError) as error:
            cause = f" ({error})" if self is PROFILE else ""
            raise ValueError(f"{origin} is {given!r:.200}, but must be {self.allowed}{cause}") from None


def unquote(text: str) -> str:
    """Compose files and `docker --env-file` pass quotes, spaces and carriage returns on."""
    text = text.strip()
    return unquote(text[1:-1]) if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an unknown name. A shared `prefix` does not make two names near."""
    spellings = {each.removeprefix(prefix).lower(): each for each in known if each.startswith(prefix)}
    nearest = get_close_matches(name.removeprefix(prefix).lower()[:80], spellings, n=1, cutoff=0.7)
    return f"the nearest name is {spellings[nearest[0]]}" if nearest else "docs/settings.md lists the names"


def number(least: int, *, whole: bool = False) -> Kind:
    def parse(value: Any) -> float:
        parsed = float(value)
        misread = isinstance(value, bool) or "_" in str(value)  # float() takes True for 1, and "0_1" too
        if misread or not least <= parsed < math.inf or (whole and not parsed.is_integer()):
            raise ValueError(value)
        return int(parsed) if whole else parsed

    return Kind(parse, f"a {'whole' if whole else 'finite'} number, {least} or more")


def choice(words: dict[str, Any], allowed: str) -> Kind:
    def parse(value: Any) -> Any:
        if str(value).lower() not in words:
            raise ValueError(value)
        return words[str(value).lower()]

    return Kind(parse, allowed)


def one_of(*words: str) -> Kind:
    return choice({word: word for word in words}, " or ".join(words))


def optional(kind: Kind, *more: str) -> Kind:
    def parse(value: Any) -> Any:
        return None if str(value).lower() in ("none", "null", *more) else kind.parse(value)

    return Kind(parse, f"{kind.allowed}, or {' or '.join(('none', *more))}")


def _profile(value: Any) -> Profile:
    return Profile.load(Path(value)) if isinstance(value, str | PathLike) else Profile.model_validate(value)


SWITCH = choice(
    dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False),
    "true or false (also yes/no, on/off, 1/0)",
)
TAYLORSEER = Kind(lambda value: "taylor" if SWITCH.parse(value) else "reuse", SWITCH.allowed)
COUNT, POSITIVE = number(0, whole=True), number(1, whole=True)
LIMIT = optional(COUNT, "-1")
MASK = optional(
    Kind(parse_mask, "slow, medium, fast or ultra, a string or list of 0 and 1, bins such as '6,2,2,1/1,3,3'")
)
PROFILE = optional(Kind(_profile, "a Profile, the path of a saved one"))
