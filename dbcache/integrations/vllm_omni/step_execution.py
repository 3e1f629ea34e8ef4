"""The step cache under step execution, where the worker advances a batch of requests one step at a time.

After a request's computed step, it takes all the skipped steps that follow at once. So it joins the next batch at its
next computed step, and the pipeline's `denoise_step` only ever sees requests that need the model.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from dbcache import DBCacheConfig, hooks
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import plain_expert
from dbcache.engine.calls import ModelCall
from dbcache.engine.installation import check_floor
from dbcache.engine.request import OpenCall, Request
from dbcache.engine.target import Target
from dbcache.integrations.vllm_omni import pipelines, ranks
from dbcache.integrations.vllm_omni.settings import STACK, find, settings_of_request
from dbcache.integrations.vllm_omni.step_loops import SchedulerSteps
from dbcache.stats import Stats

_DENOISER = object()  # stands for the model together with its guidance
_EXPERTS = {id(_DENOISER): plain_expert("model")}


class StepExecution:
    """Wraps the runner's step of a batch, and the two methods of the pipeline that it calls for each request."""

    def __init__(self, runner: Any, row: pipelines.Row, config: DBCacheConfig) -> None:
        assert row.step_loop is not None
        pipeline = runner.pipeline
        self._states: dict[str, Any] = runner.state_cache  # the stack's record of each running request
        self._execute_stepwise = runner.execute_stepwise
        self._prepare_encode = pipeline.prepare_encode
        self._step_scheduler = pipeline.step_scheduler
        self._steps = row.step_loop
        self._config = config
        self._requests: dict[str, SteppedRequest] = {}
        models = pipelines.models_of(row, pipeline)
        self._target = Target(models, pipelines.blocks_of(row, models[0]), group=list(ranks.groups()))
        self._target.describe(config)  # refuses a profile of another model
        # Every rank holds whole latents and the guided prediction here.
        self._ranks = replace(self._target.ranks(), same_input=True)
        ranks.log(f"dbcache gives each request of a batch its own cache, with {config.to_python()}")

    def execute_stepwise(self, scheduled: Any) -> Any:
        # The stack never tells the worker of a cancelled request that was the last to run. If none waits, every
        # request that is left is in this batch.
        if not scheduled.num_waiting_reqs:
            for request_id in sorted(self._states.keys() - set(scheduled.scheduled_request_ids)):
                del self._states[request_id]
        try:
            return self._execute_stepwise(scheduled)
        finally:
            for request_id in sorted(self._requests.keys() - self._states.keys()):  # completed, cancelled or failed
                ranks.log(f"dbcache: request {request_id}: {_summary(self._requests.pop(request_id).close())}")

    def prepare_encode(self, state: Any, **kwargs: Any) -> Any:
        if find(STACK + "request:OmniDiffusionRequest").is_dummy_run_request_id(state.request_id):
            return self._prepare_encode(state, **kwargs)
        config = settings_of_request(self._config, state.sampling)
        require_step_cache(config)
        prepared = self._prepare_encode(state, **kwargs)
        if state.total_steps > 1:
            self._requests[state.request_id] = SteppedRequest(state, self._steps, config, self._target, self._ranks)
        return prepared

    def step_scheduler(self, state: Any, prediction: Tensor, **kwargs: Any) -> None:
        request = self._requests.get(state.request_id)
        if request is None:
            self._step_scheduler(state, prediction, **kwargs)
            return
        self._step_scheduler(state, request.answer(state, prediction), **kwargs)
        while not state.denoise_completed and request.open_step(state):
            self._step_scheduler(state, request.answer(state, None), **kwargs)


class SteppedRequest:
    """One request's cache. A step opens before its batch runs, and is answered after."""

    def __init__(
        self, state: Any, steps: SchedulerSteps, config: DBCacheConfig, target: Target, group: SyncGroup
    ) -> None:
        schedule = steps.schedule(state)
        self._request = Request(config, schedule, _EXPERTS, ranks=group, loop=steps.loop(state))
        check_floor(self._request, config, target)
        self._steps = steps
        self._call: OpenCall | None = None
        if schedule.scheduler is not None:
            hooks.attach(schedule.scheduler, step=_step_scheduler)
            hooks.keep(schedule.scheduler, self._request)
        self.open_step(state)

    def open_step(self, state: Any) -> bool:
        """Begin the step at which `state` stands. Returns whether it is skipped."""
        self._request.move_to(state.step_index)
        self._call = self._request.open_call(ModelCall(_DENOISER, self._steps.latents(state), None, None, _not_run))
        return self._request.skips(self._call)

    def answer(self, state: Any, prediction: Tensor | None) -> Tensor:
        """What the open step is taken with: the model's `prediction` with any payback, or else a forecast."""
        call = self._call
        assert call is not None
        self._call = None
        run = _not_run if prediction is None else lambda: self._steps.take_outputs(state, prediction)
        return self._steps.give_outputs(state, self._request.answer(call, run))

    def close(self) -> Stats:
        self._request.close()
        return self._request.stats


def require_step_cache(config: DBCacheConfig) -> None:
    if config.enabled and not config.skips_steps:
        raise ValueError(
            "dbcache: the threshold rule decides once for a whole batch, so it cannot run under step execution. "
            "Give a speedup or computed_steps in its place"
        )


def _not_run() -> None:
    raise RuntimeError("under step execution, only the stack runs the model")


def _step_scheduler(method: hooks.Method, scheduler: Any, args: hooks.Args, kwargs: hooks.Kwargs) -> Any:
    return hooks.kept(scheduler).on_scheduler_step(method, args, kwargs)


def _summary(stats: Stats) -> str:
    computed = stats.plan.count("1")
    ending = "" if stats.completed else "NOT COMPLETED: "
    return "; ".join([f"{ending}{computed} of {stats.steps} steps computed", *stats.notes])
