"""The threshold rule over one request: masks, warm-up, and the state of each expert's branches."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dbcache import hooks
from dbcache.adapters import private
from dbcache.adapters.offload import OffloadGroups
from dbcache.config import DBCacheConfig
from dbcache.engine.blocks import Memory, Pass, call_block, current_pass
from dbcache.engine.request import Call, Request
from dbcache.hooks import Handling
from dbcache.masks import fit_mask
from dbcache.policy import Reason, Verdict, decide_by_schedule, warmup_steps
from dbcache.streams import tensors_of


@dataclass
class Branch:
    form: object
    memory: Memory = field(default_factory=Memory)
    skipped: int = 0
    in_a_row: int = 0


@dataclass
class Turn:
    """An expert's part of the request."""

    config: DBCacheConfig
    first_step: int
    mask: tuple[bool, ...]  # over the whole request; empty if there is none
    warmup: range
    branches: dict[str, Branch] = field(default_factory=dict)


class ThresholdRule:
    def __init__(self, request: Request, blocks: Iterable[nn.Module], valid_tokens: Callable[[], int] | None) -> None:
        self._request, self._valid_tokens = request, valid_tokens
        self._turns: dict[str, Turn] = {}
        self._mask = self._fit(request.config, 0)
        if request.config.secondary_has_mask and (switch := request.schedule.switch()) is not None:
            self._fit(request.config.for_expert(1), switch)  # a wrong length fails now, not at the switch
        self._hooks = ExitStack()
        self._unhooked = [weakref.ref(block) for block in blocks]

    @property
    def nbytes(self) -> int:
        return sum(branch.memory.nbytes for turn in self._turns.values() for branch in turn.branches.values())

    def facts(self) -> dict[str, Any]:
        return {}

    def call(self, call: Call) -> Handling:
        while self._unhooked:  # here, so that a request that is refused leaves no hook behind
            block = self._unhooked.pop()()
            plain = type(block)
            self._hooks.callback(hooks.attach(block, __call__=call_block))
            private.register_like(type(block), plain)
        request, turn = self._request, self._turn(call)
        # Taken out while the blocks run, so that a call that fails leaves no half-written state.
        branch = turn.branches.pop(call.branch, None)
        verdict = self._decide_by_schedule(turn, branch)
        lead = request.stats.decisions[-1] if request.config.payback and not call.opens_step else None
        if lead is not None and branch is not None:
            verdict = Verdict(lead.skipped, Reason.FOLLOWS)  # payback needs whole steps
        if branch is None or branch.form != call.form:
            verdict = self._with_nothing_stored(verdict)
            branch = Branch(call.form, skipped=branch.skipped if branch else 0)
        static = bool(turn.mask) and turn.config.mask_policy == "static"
        current = Pass(
            expert=call.expert,
            config=turn.config,
            memory=branch.memory,
            ranks=request.ranks,
            step=request.clock.step - turn.first_step,
            verdict=verdict,
            keeps_reference=not static,
            valid_tokens=self._valid_tokens,
            offload=OffloadGroups(call.expert.offloads_groups),
        )
        tokens = current_pass.set(current), hooks.prepared.set(current.prepared)
        try:
            output = yield
        finally:
            current_pass.reset(tokens[0])
            hooks.prepared.reset(tokens[1])
        tensors_of(output)  # refuses types that the rest of the cache could not handle
        current.finish()
        assert current.verdict is not None
        if not branch.memory.spans:
            raise RuntimeError(
                f"{call.expert.name} did not call the blocks that dbcache watches, so nothing can be skipped. Name "
                "the ones that it calls as `block(...)` with blocks=, or use DBCacheConfig(speedup=...)"
            )
        branch.memory.watch.conclude()
        branch.skipped += current.verdict.skip
        branch.in_a_row = branch.in_a_row + 1 if current.verdict.skip else 0
        turn.branches[call.branch] = branch
        request.record(call, current.verdict, current.blocks_run, current.blocks_called)
        return output

    def forget(self, expert: str) -> None:
        self._turns.pop(expert, None)

    def close(self, *, completed: bool) -> None:
        self._turns.clear()
        self._hooks.close()

    def _turn(self, call: Call) -> Turn:
        if call.expert.name not in self._turns:
            config, step = self._request.config, self._request.clock.step
            own = config.for_expert(call.expert.rank)
            mask = self._fit(own, step) if call.expert.rank and config.secondary_has_mask else self._mask
            self._turns[call.expert.name] = Turn(own, step, mask, warmup_steps(own, step, mask))
        return self._turns[call.expert.name]

    def _fit(self, config: DBCacheConfig, first_step: int) -> tuple[bool, ...]:
        """The config's mask, over the steps from `first_step` on."""
        text, steps = config.mask or "", self._request.schedule.steps - first_step
        if text.isdigit() and getattr(self._request.schedule.scheduler, "order", 1) == 2 and 2 * len(text) - 1 == steps:
            text = "".join(2 * digit for digit in text)[:-1]  # Heun calls twice in each step but the last
        mask = fit_mask(text or None, steps)
        return (True,) * first_step + mask if mask else ()

    def _with_nothing_stored(self, verdict: Verdict | None) -> Verdict | None:
        """A rank may be the only one to see a new shape, so it may not leave the path that the others take."""
        ranks = self._request.ranks
        if verdict is not None and not verdict.skip:
            return verdict
        if ranks.same_input or not ranks.groups:
            return Verdict(False, Reason.NEW_INPUT)
        if verdict is None:
            return None  # its vote makes all of them compute
        raise ValueError(
            f"the model's input changed shape at step {self._request.clock.step}, which the ranks skip without "
            'asking each other. Use mask_policy="dynamic" and fn above 0, or a request for each shape'
        )

    def _decide_by_schedule(self, turn: Turn, branch: Branch | None) -> Verdict | None:
        if branch is None:
            return Verdict(False, Reason.FIRST)
        step = self._request.clock.step
        return decide_by_schedule(
            turn.config,
            warming_up=step in turn.warmup,
            masked=turn.mask[step] if turn.mask else None,
            skipped=branch.skipped,
            in_a_row=branch.in_a_row,
        )
