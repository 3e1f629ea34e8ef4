"""Each setting, declared once: its type, its default, the peers' names for it, and what an error says it must be."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from dbcache.config.profile import Profile
from dbcache.masks import parse_mask

SECONDARY = "secondary."


class Peers(NamedTuple):
    keys: str = ""  # a setting's names in cache-dit, vLLM-Omni and TensorRT-LLM
    sglang: str = ""  # the end of its SGLANG_CACHE_DIT_ variable


def unquote(text: str) -> str:
    """Compose files and `docker --env-file` pass quotes, spaces and carriage returns on."""
    text = text.strip()
    return unquote(text[1:-1]) if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _number(value: Any) -> float | None:
    if isinstance(value, bool) or "_" in str(value):  # float() takes True for 1, and "0_1" too
        raise ValueError(value)
    return None if value is None else float(value)


class _ReadOnly(dict[str, Any]):
    """A dictionary that is as frozen as the config that holds it, and still pickles."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a DBCacheConfig is frozen: use config.replace(secondary=...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReadOnly, (dict(self),)


_NUMBER = BeforeValidator(_number)
_NO_LIMIT = BeforeValidator(lambda value: None if value == -1 else value)
_LOWER = BeforeValidator(lambda value: str(value).lower())
_LOAD = BeforeValidator(lambda value: Profile.load(os.fspath(value)) if isinstance(value, str | os.PathLike) else value)
_MASKS = "slow, medium, fast or ultra, a string or list of 0 and 1, bins such as '6,2,2,1/1,3,3', or none"

Count = Annotated[int, Field(ge=0, description="a whole number, 0 or more"), _NUMBER]
Positive = Annotated[int, Field(ge=1, description="a whole number, 1 or more"), _NUMBER]
Limit = Annotated[int | None, Field(ge=0, description="a whole number, 0 or more, or none or -1"), _NO_LIMIT, _NUMBER]
Threshold = Annotated[float, Field(ge=0, description="a finite number, 0 or more"), _NUMBER]
Speedup = Annotated[float | None, Field(ge=1, description="a finite number, 1 or more, or none"), _NUMBER]
StepCount = Annotated[int | None, Field(ge=1, description="a whole number, 1 or more, or none"), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1, description="a share from 0 to 1, such as 0.02 for 2%"), _NUMBER]
Switch = Annotated[bool, Field(description="true or false (also yes/no, on/off, 1/0)")]
Mask = Annotated[Annotated[str, BeforeValidator(parse_mask)] | None, Field(description=_MASKS)]
Policy = Annotated[Literal["dynamic", "static"], Field(description="dynamic or static"), _LOWER]
Forecast = Annotated[Literal["reuse", "taylor"], Field(description="reuse or taylor"), _LOWER]
Saved = Annotated[Profile | None, Field(description="a Profile, the path of a saved one, or none", repr=False), _LOAD]


class RuleFields(BaseModel):
    """The settings of the threshold rule, which each expert has for itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    fn: Annotated[Count, Peers("Fn_compute_blocks", "FN")] = 1
    bn: Annotated[Count, Peers("Bn_compute_blocks", "BN")] = 0
    threshold: Annotated[Threshold, Peers("residual_diff_threshold", "RDT")] = 0.24
    warmup: Annotated[Count, Peers("max_warmup_steps", "WARMUP")] = 4
    warmup_interval: Positive = 1
    max_consecutive: Annotated[Limit, Peers("max_continuous_cached_steps", "MC")] = 3
    max_cached: Annotated[Limit, Peers("max_cached_steps")] = None
    mask: Annotated[Mask, Peers("steps_computation_mask scm_steps_mask_policy", "SCM_PRESET")] = None
    mask_policy: Annotated[Policy, Peers("steps_computation_policy scm_steps_policy", "SCM_POLICY")] = "dynamic"
    forecast: Annotated[Forecast, Peers("enable_taylorseer", "TAYLORSEER")] = "reuse"
    taylor_order: Annotated[Positive, Peers("taylorseer_order", "TS_ORDER")] = 1

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any) -> Any:
        value = unquote(value) if isinstance(value, str) else value
        return None if isinstance(value, str) and value.lower() in ("none", "null") else value


class Fields(RuleFields):
    """Those, and the settings of the whole request."""

    secondary: Annotated[Mapping[str, Any], AfterValidator(_ReadOnly)] | None = None
    speedup: Speedup = None
    computed_steps: StepCount = None
    min_steps: Count = 0
    plan: Mask = None
    profile: Saved = None
    payback: Switch = False
    audit: Share = 0.0
    enabled: Annotated[Switch, Peers(sglang="ENABLED")] = True


FIELDS = {name: field for name, field in Fields.model_fields.items() if name != "secondary"}
PEERS = {name: each for name, field in FIELDS.items() for each in field.metadata if isinstance(each, Peers)}
RULE = tuple(RuleFields.model_fields)


class Setting(NamedTuple):
    value: Any
    origin: str  # the key or variable that gave it, and its file
    given: Any  # as it was written


class Settings(dict[str, Setting]):
    """Checked values by field name. The second expert's are under "secondary.<field>"."""


def read(name: str, origin: str, given: Any) -> Setting:
    """One field's value. An error names it as the user did."""
    try:
        return Setting(getattr(Fields.model_validate({name: given}), name), origin, given)
    except (ValidationError, TypeError, OSError, ArithmeticError) as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
        allowed = f"{FIELDS[name].description}{f' ({cause})' if name == 'profile' else ''}"
        raise ValueError(f"{origin} is {given!r:.200}, but must be {allowed}") from None


def read_taylorseer(origin: str, given: Any) -> Setting:
    """The peers have a switch where we name the forecast."""
    return Setting("taylor" if read("enabled", origin, given).value else "reuse", origin, given)


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an unknown name. A shared `prefix` does not make two names near."""
    spellings = {each.removeprefix(prefix).lower(): each for each in known if each.startswith(prefix)}
    nearest = get_close_matches(name.removeprefix(prefix).lower()[:80], spellings, n=1, cutoff=0.7)
    return f"the nearest name is {spellings[nearest[0]]}" if nearest else "docs/settings.md lists the names"
