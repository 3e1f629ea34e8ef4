"""Each setting, declared once: its type, its default, how it is parsed, and the peers' names for it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from dbcache.config.profile import Profile
from dbcache.config.values import (
    COUNT,
    LIMIT,
    MASK,
    POSITIVE,
    PROFILE,
    SWITCH,
    Kind,
    Setting,
    number,
    one_of,
    optional,
)

SECONDARY = "secondary."


class Spec(NamedTuple):
    kind: Kind
    keys: str = ""  # its names in cache-dit, vLLM-Omni and TensorRT-LLM
    sglang: str = ""  # the end of its SGLANG_CACHE_DIT_ variable


class RuleFields(BaseModel):
    """The settings of the threshold rule, which each expert has for itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    fn: Annotated[int, Spec(COUNT, "Fn_compute_blocks", "FN")] = 1
    bn: Annotated[int, Spec(COUNT, "Bn_compute_blocks", "BN")] = 0
    threshold: Annotated[float, Spec(number(0), "residual_diff_threshold", "RDT")] = 0.24
    warmup: Annotated[int, Spec(COUNT, "max_warmup_steps", "WARMUP")] = 4
    warmup_interval: Annotated[int, Spec(POSITIVE)] = 1
    max_consecutive: Annotated[int | None, Spec(LIMIT, "max_continuous_cached_steps", "MC")] = 3
    max_cached: Annotated[int | None, Spec(LIMIT, "max_cached_steps")] = None
    mask: Annotated[str | None, Spec(MASK, "steps_computation_mask scm_steps_mask_policy", "SCM_PRESET")] = None
    mask_policy: Annotated[
        Literal["dynamic", "static"],
        Spec(one_of("dynamic", "static"), "steps_computation_policy scm_steps_policy", "SCM_POLICY"),
    ] = "dynamic"
    forecast: Annotated[
        Literal["reuse", "taylor"], Spec(one_of("reuse", "taylor"), "enable_taylorseer", "TAYLORSEER")
    ] = "reuse"
    taylor_order: Annotated[int, Spec(POSITIVE, "taylorseer_order", "TS_ORDER")] = 1


class Fields(RuleFields):
    """Those, and the settings of the whole request."""

    secondary: Mapping[str, Any] | None = None
    speedup: Annotated[float | None, Spec(optional(number(1)))] = None
    min_steps: Annotated[int, Spec(COUNT)] = 0
    plan: Annotated[str | None, Spec(MASK)] = None
    profile: Annotated[Profile | None, Spec(PROFILE), Field(repr=False)] = None
    payback: Annotated[bool, Spec(SWITCH)] = False
    enabled: Annotated[bool, Spec(SWITCH, sglang="ENABLED")] = True


FIELDS: dict[str, Spec] = {name: spec for name, field in Fields.model_fields.items() for spec in field.metadata}
RULE = tuple(RuleFields.model_fields)
STEP_CACHE = ("speedup", "plan")  # either asks for whole steps to be skipped, in place of the threshold rule
MILD = {"speedup": 2.0, "min_steps": 12}  # where no rule is chosen. Distilled models take fewer steps, and run in full
# Among the settings, it says that they are meant for the threshold rule, though they may name none of its fields.
FOR_THRESHOLD = "cache_type"


class Settings(dict[str, Setting]):
    """Checked values by field name. The second expert's are under "secondary.<field>"."""


def rule_settings(settings: Settings) -> list[str]:
    """The names that ask for the threshold rule. Saying that there is no mask, or no cap, does not."""
    return [
        name
        for name, setting in settings.items()
        if name.removeprefix(SECONDARY) in RULE and not (name in ("mask", "max_cached") and setting.value is None)
    ]


def chooses_a_rule(settings: Settings) -> bool:
    steps = any(settings[name].value is not None for name in settings.keys() & STEP_CACHE)
    return steps or _for_threshold(settings) or floor_speedup(settings) is not None


def floor_speedup(settings: Settings) -> float | None:
    """The speedup at which the profile held its floor, if nothing else chooses a rule."""
    profile, *steps = (settings[name].value if name in settings else None for name in ("profile", *STEP_CACHE))
    return None if not (profile and profile.floor) or any(steps) or _for_threshold(settings) else profile.floor.speedup


def _for_threshold(settings: Settings) -> bool:
    return any(name.removeprefix(SECONDARY) in (*RULE, "payback", FOR_THRESHOLD) for name in settings)


def check_together(settings: Settings) -> None:
    values = {name: setting.value for name, setting in settings.items()}
    step_settings = [name for name in STEP_CACHE if values.get(name) is not None]
    clashes = [name for name in rule_settings(settings) if (name, step_settings) != ("warmup", ["speedup"])]
    if step_settings and (clashes := step_settings[1:] + clashes):
        raise ValueError(
            f"{settings[step_settings[0]].origin} cannot be combined with "
            f"{', '.join(settings[name].origin for name in clashes)}. Choose one way: a speedup plans the steps "
            "itself, for a known latency; a plan pins them; the threshold rule and masks decide as you tune them"
        )
    if values.get("profile") is not None and not step_settings and floor_speedup(settings) is None:
        raise ValueError(
            f"{settings['profile'].origin} needs a speedup beside it, such as speedup=3. Only a profile that was "
            "calibrated with a floor stands alone, and the threshold rule takes none"
        )
    if values.get("min_steps") and values.get("speedup") is None and (step_settings or _for_threshold(settings)):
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
