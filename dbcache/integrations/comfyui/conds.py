"""What a model call is conditioned on, as plain values that the step cache can compare from step to step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Cond = Mapping[str, Any]


def active_conds(conds: Sequence[Cond] | None, sigma: Tensor) -> list[Cond]:
    """`sigma` is a scalar on the host, in the dtype in which ComfyUI compares it."""
    return [cond for cond in conds or () if _within(sigma, _range_of(cond))]


def describe_cond(cond: Cond, sigma: Tensor) -> dict[str, Any]:
    controls = [control for control in _controls(cond) if _within(sigma, _control_range(control))]
    return {
        "inputs": {name: getattr(value, "cond", None) for name, value in cond.get("model_conds", {}).items()},
        "region": {name: cond.get(name) for name in ("area", "mask", "mask_strength", "strength")},
        "controls": [str(id(control)) for control in controls],
        "hooks": [float(hook.strength) for hook in getattr(cond.get("hooks"), "hooks", ())],
    }


def describe_patches(options: Mapping[str, Any]) -> list[str]:
    """Of a call's transformer_options. Guidance adds patches and sets switches for its own calls."""
    found = [f"{name}={value}" for name, value in options.items() if isinstance(value, bool | str)]
    found += [f"{name} {len(patches)}" for name, patches in options.get("patches", {}).items()]
    return found + [f"{name} {list(patches)}" for name, patches in options.get("patches_replace", {}).items()]


def cond_changes(conds: Sequence[Cond], sigmas: Tensor) -> list[int]:
    """The steps at which a cond or a ControlNet comes or goes. `sigmas` has one for each step."""
    ranges = [*map(_range_of, conds), *(_control_range(control) for cond in conds for control in _controls(cond))]
    active = [_within(sigmas, each) for each in ranges]
    return (torch.stack(active).diff().any(0).nonzero().flatten() + 1).tolist() if active else []


def _within(sigma: Tensor, limits: tuple[float, float]) -> Tensor:
    start, end = limits
    return (sigma <= start) & (sigma >= end)


def _range_of(cond: Cond) -> tuple[float, float]:
    return float(cond.get("timestep_start", "inf")), float(cond.get("timestep_end", 0))


def _control_range(control: Any) -> tuple[float, float]:
    start, end = getattr(control, "timestep_range", None) or ("inf", 0)
    return float(start), float(end)


def _controls(cond: Cond) -> Iterator[Any]:
    control = cond.get("control")
    while control is not None:
        yield control
        control = getattr(control, "previous_controlnet", None)
