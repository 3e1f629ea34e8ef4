"""A session is one caller's use of the models: a pipeline call, a `cache.request` block, or a bare model's loop."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from dbcache.adapters.schedulers import Schedule
from dbcache.engine import caller
from dbcache.engine.request import Request
from dbcache.engine.steps import Clock, SchedulerSteps, StepSource
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Stats, logger
from dbcache.stepcache.corrector import Corrector

if TYPE_CHECKING:
    from dbcache.engine.installation import Installation

_NO_STEPS = (
    "the model computes in full, because nothing tells dbcache its steps. Pass the scheduler that the loop uses to "
    "enable_cache or cache.request as scheduler=, or use `with cache.request(steps=n):` and `cache.step(i)`"
)


class Session:
    """Holds one request at a time.

    A scoped session lasts for a block of code, and takes all its caller's calls of `models`. A standing one belongs
    to a bare model, and lasts until its scheduler is set anew.
    """

    def __init__(self, installation: "Installation", source: StepSource, models: tuple[nn.Module, ...] = ()) -> None:
        self.installation, self.source, self.models = installation, source, models
        self.is_open = True
        self.request: Request | None = None
        self.stats: Stats | None = None  # of the latest request
        self.model_was_called = False
        self.stray_calls = 0
        self.hooks = ExitStack()  # those that last no longer than the session
        self.watched: list[Any] = []  # the schedulers among them
        self.followers: dict[Any, Corrector | None] = {}  # by scheduler; they may step after the request's end
        self._unreported: Stats | None = None
        caller.enter(self)

    @property
    def is_scoped(self) -> bool:
        return bool(self.models)

    def begin(self, schedule: Schedule | None) -> None:
        self.end()
        if schedule is None:
            return
        self._report()
        try:
            self.request = self.installation.open_request(schedule, standing=not self.is_scoped)
        except Exception:
            self._publish(self.installation.blank_stats())
            self.end()
            raise
        if self.request is not None:
            self._publish(self.request.stats)

    def move_to(self, step: int) -> None:
        if self.request is not None:
            self.request.clock = Clock(step)
            if step >= self.request.schedule.steps:
                self.end()

    def end(self) -> None:
        """End the request. A scoped session reports it later, since the rest of its block may still fail."""
        request, self.request = self.request, None
        if request is not None:
            request.close()
        if not self.is_scoped:
            self._report()

    def close(self, *, failed: bool = False) -> None:
        if not failed:
            self.source.on_close(self)
        self.end()
        if failed:
            self._publish(self._unreported or self.installation.blank_stats()).completed = False
        self._report()
        # The caller keeps a closed session for its stats, so it must let go of all else.
        self.hooks.close()
        self.is_open, self.source, self.models, self.watched, self.followers = False, StepSource(), (), [], {}

    def on_model_call(
        self, method: Method, model: nn.Module, args: Args, kwargs: Kwargs, timestep: Tensor | None
    ) -> Any:
        self.model_was_called, branch = True, caller.current().branch
        self.source.before_call(self, timestep, branch)
        if self.request is None:
            self.count_stray_call()
            return method(*args, **kwargs)
        self.stray_calls = 0
        output = self.request.on_model_call(method, model, args, kwargs, branch)
        self.source.after_call(self)
        return output

    def on_scheduler_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        source = cast(SchedulerSteps, self.source)
        result = self.request.on_scheduler_step(method, args, kwargs) if self.request else method(*args, **kwargs)
        source.after_step(self, args[1] if len(args) > 1 else kwargs.get("timestep"))
        return result

    def on_follower_step(self, method: Method, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
        follower, leader = self.followers[scheduler], self.request.corrector if self.request else None
        if leader is not None and (follower is None or follower.leader is not leader):
            follower = self.followers[scheduler] = leader.follower(scheduler)
        return follower.step(method, args, kwargs) if follower else method(*args, **kwargs)

    def count_stray_call(self) -> None:
        """A few calls outside any request are a server's warm-up. More are a loop that we fail to see."""
        self.stray_calls += 1
        if self.stray_calls == (3 if self.source.scheduler is None else 10):
            logger.warning(_NO_STEPS)

    def _publish(self, stats: Stats) -> Stats:
        self.stats = self._unreported = self.installation.latest_stats = stats
        caller.enter(self)
        return stats

    def _report(self) -> None:
        stats, self._unreported = self._unreported, None
        if stats is not None and (on_request := self.installation.find_callback()) is not None:
            try:
                on_request(stats)
            except Exception:
                logger.exception("the on_request callback failed; the request is not affected")
