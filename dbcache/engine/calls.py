"""Turning a call as the host made it into a `Call`, which knows its step, its branch, and whether it has changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.experts import Call, Expert
from dbcache.adapters.tensors import signature_of
from dbcache.engine.branches import Branches
from dbcache.engine.clock import Clock
from dbcache.hooks import Method


class ModelCall(NamedTuple):
    model: object  # an expert, or else a ControlNet
    arguments: Mapping[str, Any]  # by name
    timestep: Tensor | None
    branch: str | None  # the pipeline's name for it
    run: Method


class CallNamer:
    def __init__(self, *, watches_for_changes: bool) -> None:
        self._branches = Branches(watches_for_changes)
        self._has_changed = False  # whether the branches or their conditioning have, since the last step opened

    def name(self, given: ModelCall, expert: Expert, clock: Clock, ignored: Sequence[Tensor]) -> Call:
        """The `ignored` inputs are no conditioning."""
        opens_stage = clock.open()
        if opens_stage:
            self._has_changed |= self._branches.next_step()
        signature = signature_of(given.arguments), torch.is_inference_mode_enabled()
        branch, is_new = self._branches.identify(expert.name, given.branch, given.arguments, signature, ignored)
        call = Call(
            expert=expert,
            step=clock.step,
            stage=clock.stage,
            part=clock.part,
            branch=branch,
            arguments=given.arguments,
            signature=signature,
            opens_stage=opens_stage,
            is_new=is_new,
            after_change=self._has_changed,
        )
        if call.opens_step:
            self._has_changed = False
        return call

    def repeats_first(self, given: ModelCall) -> bool:
        """Whether a call has the conditioning of the step's first."""
        return self._branches.repeats_first(given.branch, given.arguments)


def uncached_call(given: ModelCall, expert: Expert, clock: Clock, place: int) -> Call:
    """For a call that no cache will store. The stats name it by its `place` in the step."""
    return Call(expert, clock.step, clock.stage, clock.part, given.branch or str(place), given.arguments)
