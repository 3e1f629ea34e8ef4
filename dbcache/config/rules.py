"""Which rule some settings choose, and whether they fit together."""

from typing import Final, Literal

from dbcache.config.fields import RULE, SECONDARY, Settings

StepRule = Literal["speedup", "computed_steps", "plan"]
# "floor" is for a profile that holds one, with no speedup beside it. None is the mild default.
Rule = StepRule | Literal["threshold", "floor"] | None

BUDGETS: Final = ("speedup", "computed_steps")  # under either, dbcache plans the steps
STEP_CACHE: Final[tuple[StepRule, ...]] = ("speedup", "computed_steps", "plan")  # each skips whole steps
MILD = {"speedup": 2.0, "min_steps": 12}  # where no rule is chosen. Distilled models take fewer steps, and run in full
# Among the settings, it says that they are meant for the threshold rule, though they may name none of its fields.
FOR_THRESHOLD = "cache_type"


def rule_of(settings: Settings) -> Rule:
    values = {name: setting.value for name, setting in settings.items()}
    for rule in STEP_CACHE:
        if values.get(rule):
            return rule
    if has_floor(settings) and not threshold_settings(settings):
        return "floor"
    if any(name.removeprefix(SECONDARY) in (*RULE, "payback", FOR_THRESHOLD) for name in values):
        return "threshold"
    return None


def has_floor(settings: Settings) -> bool:
    profile = settings["profile"].value if "profile" in settings else None
    return profile is not None and profile.floor is not None


def threshold_settings(settings: Settings) -> list[str]:
    """The names that tune the threshold rule. Saying that there is no mask, or no cap, does not."""
    return [
        name
        for name, setting in settings.items()
        if name.removeprefix(SECONDARY) in RULE and not (name in ("mask", "max_cached") and setting.value is None)
    ]


def check_together(settings: Settings) -> None:
    values = {name: setting.value for name, setting in settings.items()}
    rule = rule_of(settings)
    clashes: list[str] = [name for name in STEP_CACHE if values.get(name) and name != rule]
    clashes += [name for name in threshold_settings(settings) if not (name == "warmup" and rule in BUDGETS)]
    if rule in STEP_CACHE and clashes:
        raise ValueError(
            f"{settings[rule].origin} cannot be combined with "
            f"{', '.join(settings[name].origin for name in clashes)}. Choose one way: a speedup or computed_steps "
            "plans the steps, for a known latency; a plan pins them; the threshold rule and masks decide as "
            "you tune them"
        )
    if has_floor(settings) and rule == "threshold":
        raise ValueError(
            f"{settings['profile'].origin} holds a floor, which decides the steps: remove "
            f"{', '.join(settings[name].origin for name in clashes)}, or the profile"
        )
    if values.get("profile") and rule in ("threshold", None):
        raise ValueError(
            f"{settings['profile'].origin} needs a speedup beside it, such as speedup=3. Only a profile that was "
            "calibrated with a floor stands alone, and the threshold rule takes none"
        )
    if values.get("min_steps") and rule in ("computed_steps", "plan", "threshold"):
        raise ValueError(f"{settings['min_steps'].origin} limits a speedup: give one beside it, or remove it")
    for expert in ("", SECONDARY):
        own = {name: values.get(expert + name, values.get(name)) for name in RULE}
        static = own["mask"] is not None and own["mask_policy"] == "static"
        compares = own["threshold"] is None or 0 < own["threshold"] < 1
        if own["fn"] == 0 and compares and not static:
            raise ValueError(
                f"{(settings.get(expert + 'fn') or settings['fn']).origin} is 0, which leaves no block to "
                "measure the difference on: use 1 or more, a static mask, or a threshold of 0 or 1"
            )
