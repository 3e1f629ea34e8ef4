"""The block cache over one request: masks, warm-up, and what each guidance branch has stored."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dbcache import hooks
from dbcache.adapters import private
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, Record, Stack
from dbcache.adapters.offload import OffloadGroups
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import tensors_of
from dbcache.blockcache.forward import Branch, CachedForward
from dbcache.blockcache.policy import decide_by_schedule, warmup_steps
from dbcache.config import DBCacheConfig
from dbcache.hooks import Args, Kwargs, Method
from dbcache.masks import fit_mask
from dbcache.stats import Reason, Verdict

_calling = ContextVar["BlockCache | None"]("dbcache_block_cache", default=None)  # during a model call


@dataclass
class StackState:
    """One stack of blocks, from its expert's first step on."""

    config: DBCacheConfig
    first_step: int
    mask: tuple[bool, ...]  # over the whole request; empty if there is none
    warmup: range
    branches: dict[str, Branch] = field(default_factory=dict)


class BlockCache:
    def __init__(
        self,
        config: DBCacheConfig,
        experts: Iterable[Expert],
        schedule: Schedule,
        ranks: SyncGroup,
        valid_tokens: Callable[[], int] | None,
        record: Record,
    ) -> None:
        self._config = config
        self._schedule = schedule
        self._ranks = ranks
        self._valid_tokens = valid_tokens
        self._record = record
        self._states: dict[str, StackState] = {}
        self._unhooked = [block for expert in experts for block in expert.hooked]
        self._hooks = ExitStack()
        self._mask = self._fit(config, 0)
        if config.secondary_has_mask and (switch := schedule.switch()) is not None:
            self._fit(config.for_expert(1), switch)  # a wrong length fails now, not at the switch
        self._step_skips: bool | None = None  # as the step's latest call decided
        # Within a model call:
        self._call: Call
        self._offload: OffloadGroups
        self._forward: CachedForward | None = None

    @property
    def nbytes(self) -> int:
        return sum(branch.nbytes for state in self._states.values() for branch in state.branches.values())

    def on_model_call(self, call: Call, run: Method) -> Any:
        """The model's own `forward` runs, and each of its blocks arrives at `on_block`."""
        self._call = call
        self._offload = OffloadGroups(call.expert.offloads_groups)
        if call.opens_stage:
            self._step_skips = None
        while self._unhooked:  # only now, so that a request that is refused leaves no hook behind
            block = self._unhooked.pop()()
            plain_class = type(block)
            self._hooks.callback(hooks.attach(block, __call__=_call_block))
            private.register_like(type(block), plain_class)
        try:
            with hooks.bound(_calling, self):
                output = run()
            tensors_of(output)  # refuses types that the rest of the cache could not handle
            self._finish_stack(self._forward)
        finally:
            self._forward = None
        return output

    def on_block(self, method: Method, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        expert = self._call.expert
        forward = self._forward
        stack = next((stack for stack in expert.stacks if id(block) in stack.positions), None)
        if stack is not None:
            if forward is None or forward.stack is not stack:
                if forward is not None:
                    self._finish_stack(forward)
                forward = self._forward = self._begin_stack(stack)
            return forward.on_block(method, block, args, kwargs)
        if id(block) in expert.between:
            if forward is not None and forward.within_a_skip:
                self._offload.skip(block)
                return args[0]
            self._offload.run(block)
        return method(*args, **kwargs)

    def on_bypass(self, call: Call, reason: Reason) -> None:
        self._step_skips = False

    def hand_over(self, old: Expert, new: Expert) -> None:
        for stack in old.stacks:
            self._states.pop(stack.name, None)

    def close(self, *, completed: bool) -> None:
        self._states.clear()
        self._hooks.close()

    def _begin_stack(self, stack: Stack) -> CachedForward:
        call = self._call
        state = self._state_of(stack)
        # Taken out while the blocks run, so that a call that fails leaves no half-written state.
        branch = state.branches.pop(call.branch, None)
        verdict = self._decide(state, branch)
        if branch is None or branch.signature != call.signature:
            verdict = self._with_nothing_stored(verdict)
            branch = Branch(call.signature, skipped=branch.skipped if branch else 0)
        return CachedForward(
            stack=stack,
            config=state.config,
            branch=branch,
            step=call.step - state.first_step,
            verdict=verdict,
            keeps_reference=not (state.mask and state.config.mask_policy == "static"),
            ranks=self._ranks,
            valid_tokens=self._valid_tokens,
            offload=self._offload,
        )

    def _finish_stack(self, forward: CachedForward | None) -> None:
        verdict = None if forward is None else forward.finish()
        if forward is None or verdict is None or not forward.branch.spans:
            raise RuntimeError(
                f"{self._call.expert.name} did not call the blocks that dbcache watches, so nothing can be skipped. "
                "Name the ones that it calls as `block(...)` with blocks=, or use DBCacheConfig(speedup=...)"
            )
        self._step_skips = verdict.skip
        branch = forward.branch
        branch.watch.conclude()
        branch.skipped += verdict.skip
        branch.in_a_row = branch.in_a_row + 1 if verdict.skip else 0
        self._states[forward.stack.name].branches[self._call.branch] = branch
        self._record(self._call, forward.stack.name, verdict, forward.blocks_run, forward.blocks_called)

    def _decide(self, state: StackState, branch: Branch | None) -> Verdict | None:
        """None if the probe must decide."""
        if branch is None:
            return Verdict(False, Reason.FIRST)
        if self._config.payback and self._step_skips is not None:
            return Verdict(self._step_skips, Reason.FOLLOWS)  # payback needs whole steps
        return decide_by_schedule(
            state.config,
            warming_up=self._call.step in state.warmup,
            masked=state.mask[self._call.step] if state.mask else None,
            skipped=branch.skipped,
            in_a_row=branch.in_a_row,
        )

    def _with_nothing_stored(self, verdict: Verdict | None) -> Verdict | None:
        """A rank may be the only one to see a new shape, so it must still make the collectives that the others do."""
        if verdict is not None and not verdict.skip:
            return verdict
        if self._ranks.same_input or not self._ranks.groups:
            return Verdict(False, Reason.NEW_INPUT)
        if verdict is None:
            return None  # its vote in the probe makes all of them compute
        raise ValueError(
            f"the model's input changed shape at step {self._call.step}, which the ranks skip without "
            'asking each other. Use mask_policy="dynamic" and fn above 0, or a request for each shape'
        )

    def _state_of(self, stack: Stack) -> StackState:
        if stack.name not in self._states:
            step = self._call.step
            own = self._config.for_expert(int(stack.secondary))
            mask = self._fit(own, step) if stack.secondary and self._config.secondary_has_mask else self._mask
            self._states[stack.name] = StackState(own, step, mask, warmup_steps(own, step, mask))
        return self._states[stack.name]

    def _fit(self, config: DBCacheConfig, first_step: int) -> tuple[bool, ...]:
        """The config's mask, over the steps from `first_step` on."""
        steps = self._schedule.steps - first_step
        mask = fit_mask(config.mask, steps, self._schedule.order)
        return (True,) * first_step + mask if mask else ()


def _call_block(method: Method, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    cache = _calling.get()
    return method(*args, **kwargs) if cache is None else cache.on_block(method, block, args, kwargs)
