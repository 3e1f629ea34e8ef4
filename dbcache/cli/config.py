"""`dbcache config`: the settings in force."""

import os
from typing import Annotated

import typer

from dbcache.config import DBCacheConfig
from dbcache.config.fields import FIELDS, RULE, SECONDARY
from dbcache.config.files import read_environment
from dbcache.config.model import plain_values
from dbcache.masks import fit_mask


def config(
    steps: Annotated[int | None, typer.Option(min=1, max=10_000, help="Show the mask for this many steps.")] = None,
) -> None:
    """Print the settings that the environment gives, and where each came from."""
    settings = read_environment(os.environ)
    first = DBCacheConfig.from_settings(settings)

    def row(expert: DBCacheConfig, name: str, key: str, otherwise: str) -> tuple[str, str, str]:
        value = getattr(expert, name)
        text = settings[key].given if name == "profile" and value is not None else str(value).lower()
        is_given = key in settings and (settings[key].value is not None or value is None)
        return key, str(text).strip(), settings[key].origin if is_given else otherwise

    rows = [("setting", "value", "from")]
    rows += [row(first, name, name, "default") for name in FIELDS if name in plain_values(first)]
    if first.secondary:
        rows += [row(first.for_expert(1), name, SECONDARY + name, "the first expert") for name in RULE]
    name_width, value_width = (max(len(each[column]) for each in rows) for column in (0, 1))
    for name, value, origin in rows:
        print(f"{name:<{name_width}}  {value:<{value_width}}  {origin}")
    if not first.skips_steps and not first.secondary:
        print("\nA second expert has the same settings.")
    if first.secondary_has_mask:
        print("\nThe second expert has its own mask setting, in place of the request's.")
    if steps is not None:
        print(f"\n{_describe_mask(first, steps)}")


def _describe_mask(config: DBCacheConfig, steps: int) -> str:
    if config.plan is not None:
        digits = "".join("01"[flag] for flag in fit_mask(config.plan, steps, name="plan"))
        return f"Plan for {steps} steps: {digits.count('1')} compute (1), and the others are skipped (0).\n{digits}"
    if config.computed_steps is not None:
        return f"No mask: {min(config.computed_steps, steps)} of {steps} steps compute, planned as a request starts."
    if config.speedup is not None and steps <= config.min_steps:
        return f"All {steps} steps compute, since min_steps is {config.min_steps}. To skip some, set DBCACHE_SPEEDUP."
    if config.speedup is not None:
        return f"No mask: the speedup plans the {steps} steps when a request starts."
    if config.mask is None:
        return f"No mask: after the warm-up, the threshold decides each of the {steps} steps."
    flags = fit_mask(config.mask, steps)
    others = "are skipped" if config.mask_policy == "static" else "may be skipped"
    digits = "".join("01"[flag] for flag in flags)
    return f"Mask for {steps} steps: {sum(flags)} compute (1), and {flags.count(False)} {others} (0).\n{digits}"
