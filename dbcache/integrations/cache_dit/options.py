"""cache-dit's classes of options, and what they mean in dbcache's settings."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from enum import Enum
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn
from typing_extensions import Self

import dbcache
from dbcache.integrations.common import for_any_steps


class ForwardPattern(Enum):
    """Accepted and not read: dbcache observes what the blocks take and return."""

    Pattern_0 = 0
    Pattern_1 = 1
    Pattern_2 = 2
    Pattern_3 = 3
    Pattern_4 = 4
    Pattern_5 = 5


class _Options:
    """None means "leave as it is" in a modifier or a refresh."""

    def update(self, **changes: Any) -> Self:
        refuse(type(self).__name__, {name: value for name, value in changes.items() if name not in vars(self)})
        vars(self).update({name: value for name, value in changes.items() if value is not None})
        return self

    def reset(self, **changes: Any) -> Self:
        """Keep only the named fields."""
        vars(self).update(dict.fromkeys(vars(self)))
        return self.update(**changes)


@dataclass(kw_only=True)
class DBCacheConfig(_Options):
    """cache-dit's fields and defaults. Those that dbcache lacks are refused unless they keep their default."""

    cache_type: Any = "DBCache"
    Fn_compute_blocks: int = 8
    Bn_compute_blocks: int = 0
    residual_diff_threshold: float = 0.08
    max_accumulated_residual_diff_threshold: float | None = None
    max_warmup_steps: int = 8
    warmup_interval: int = 1
    max_cached_steps: int = -1
    max_continuous_cached_steps: int = -1
    enable_separate_cfg: bool | None = None
    cfg_compute_first: bool = False
    cfg_diff_compute_separate: bool = True
    num_inference_steps: int | None = None
    steps_computation_mask: Sequence[int] | None = None
    steps_computation_policy: str = "dynamic"
    force_refresh_step_hint: int | None = None
    force_refresh_step_policy: str = "once"


BasicCacheConfig = DBCacheConfig


@dataclass(kw_only=True)
class TaylorSeerCalibratorConfig(_Options):
    enable_calibrator: bool = True
    enable_encoder_calibrator: bool = True
    calibrator_cache_type: str = "residual"
    taylorseer_order: int = 1


@dataclass
class ParamsModifier:
    """The settings that differ for one list of blocks. As in cache-dit, its calibrator needs a `cache_config`."""

    cache_config: DBCacheConfig | None = None
    calibrator_config: TaylorSeerCalibratorConfig | None = None


@dataclass
class BlockAdapter:
    """Names the transformers and their lists of blocks. Without a `pipe`, steps are counted by calls."""

    pipe: Any = None
    transformer: Any = None
    blocks: Any = None
    _: KW_ONLY
    params_modifiers: Any = None
    has_separate_cfg: bool = False
    # cache-dit needs these to swap the blocks for its own. dbcache leaves them in place.
    blocks_name: Any = None
    dummy_blocks_names: Any = None
    forward_pattern: Any = None
    check_forward_pattern: bool | None = None
    check_num_outputs: bool = False
    patch_functor: InitVar[Any] = None
    auto: InitVar[bool] = False

    def __post_init__(self, patch_functor: Any, auto: bool) -> None:
        refuse("BlockAdapter", {"patch_functor": patch_functor, "auto": auto or None})


class Context(NamedTuple):
    """cache-dit's unit: a list of blocks, with settings of its own."""

    blocks: list[nn.Module]
    config: DBCacheConfig
    calibrator: TaylorSeerCalibratorConfig | None = None

    def modified(self, config: Any, calibrator: Any) -> "Context":
        return Context(
            self.blocks,
            _laid_over(self.config, config, DBCacheConfig),
            _laid_over(self.calibrator, calibrator, TaylorSeerCalibratorConfig),
        )


def settings_of(context: Context) -> dict[str, Any]:
    """A context's settings, under dbcache's names."""
    keys = vars(context.config) | _forecast(context.calibrator)
    keys = {key: value for key, value in keys.items() if not key.startswith("force_refresh")}  # they set the clock
    if (mask := context.config.steps_computation_mask) is not None:
        if any(flag not in (0, 1) for flag in mask):
            raise ValueError(f"steps_computation_mask is {mask!r:.80}, but must be 0s and 1s, as from steps_mask")
        keys["steps_computation_mask"] = for_any_steps(mask)
    own = dbcache.DBCacheConfig(**keys)
    if mask is not None:
        own = own.replace(warmup=min(own.warmup, len(list(takewhile(bool, mask)))))
    return {name: value for name, value in own if name in own.model_fields_set} | {"mask": own.mask}


def _forecast(calibrator: TaylorSeerCalibratorConfig | None) -> dict[str, Any]:
    if calibrator is not None and bool(calibrator.enable_calibrator) != bool(calibrator.enable_encoder_calibrator):
        raise ValueError("enable_calibrator and enable_encoder_calibrator must be equal: one forecast serves both")
    if calibrator is None or not calibrator.enable_calibrator or calibrator.taylorseer_order == 0:
        return {"forecast": "reuse", "taylor_order": 1}
    keys = ("taylorseer_order", "calibrator_cache_type")
    return {"forecast": "taylor"} | {key: getattr(calibrator, key) for key in keys}


def _laid_over(below: Any, above: Any, kind: Any) -> Any:
    if above is None:
        return below
    if type(above) is not kind:
        given = f"{type(above).__module__}.{type(above).__name__}"
        raise TypeError(f"{given} is not supported: give a {kind.__name__} of {__name__}")
    return replace(above if below is None else below).update(**vars(above))


def refuse(owner: str, arguments: dict[str, Any]) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise TypeError(f"dbcache's {owner} does not support {', '.join(names)}: see docs/migrating.md")
