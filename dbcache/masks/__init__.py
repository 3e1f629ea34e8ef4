"""Step masks: which steps of a request must compute.

A mask is kept as text: a preset's name ("medium"), one digit a step ("1101"), or bins ("6,2,1/1,3").
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from dbcache.masks import bins, presets

__all__ = ["fit_mask", "parse_mask"]


def parse_mask(value: Any) -> str:
    """The one spelling of a mask given as text, or as a list of 0 and 1."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        digits = {"0": "0", "1": "1", "false": "0", "true": "1"}
        value = "".join(digits.get(str(step).lower(), "?") for step in value)
    if isinstance(value, str):
        text = value.strip().lower()
        if text in presets.BINS:
            return text
        halves = [re.split(r"\s*,\s*|\s+", half.strip("[](), \t\r\n")) for half in text.split("/")]
        if len(halves) == 1 and re.fullmatch("[01]+", "".join(halves[0])) and all(halves[0]):
            return "".join(halves[0])
        if len(halves) == 2 and all(re.fullmatch("[0-9]{1,6}", size) for half in halves for size in half):
            compute, cache = ([int(size) for size in half] for half in halves)
            if any(compute):
                return f"{_commas(compute)}/{_commas(cache)}"
    raise ValueError(f"{value!r} is not a mask")


@lru_cache(maxsize=256)
def fit_mask(mask: str | None, steps: int, order: int = 1, name: str = "mask") -> tuple[bool, ...]:
    """One flag for each step of a request, True where it computes. Empty where there is no mask."""
    if mask is None or steps < 1:
        return ()
    if steps == 1:
        return (True,)
    if order == 2 and mask.isdigit() and 2 * len(mask) - 1 == steps:
        mask = "".join(2 * digit for digit in mask)[:-1]  # Heun calls twice in each step but the last
    if mask in presets.BINS:
        flags = presets.fit(mask, steps)
    elif "/" in mask:
        compute, cache = ([int(size) for size in half.split(",")] for half in mask.split("/"))
        flags = bins.fit(compute, cache, steps)
    elif len(mask) == steps:
        flags = [digit == "1" for digit in mask]
    else:
        raise ValueError(
            f"{name} has {len(mask)} steps, but the request has {steps}: give one digit for each step, "
            "or use a preset or bins, which fit any step count"
        )
    return (True, *flags[1:])


def _commas(sizes: Iterable[int]) -> str:
    return ",".join(map(str, sizes))
