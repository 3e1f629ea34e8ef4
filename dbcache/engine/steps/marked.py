"""A session whose steps the user marks."""

import operator

from dbcache.adapters.timesteps import Position
from dbcache.engine.session import Session
from dbcache.stats import logger

NOT_CALLED = (
    "a whole loop ran, but dbcache saw no call of the model. Call the enabled object itself: after torch.compile, "
    "enable what it returned, and write model(...) rather than model.forward(...). If the steps run in different "
    "threads, wrap the loop in `with cache.request(...)`, and run them in its context"
)


class MarkedSession(Session):
    """The user marks each step with `cache.step(i)`."""

    def mark(self, index: int) -> None:
        if request := self.request:
            step = request.clock.step
            steps = request.schedule.steps
            if not step <= operator.index(index) < steps:
                raise ValueError(f"step is {index}, but must be from {step} to {steps - 1}")
            if index != step:  # marking a step again must not restart its branches
                self.move_to(Position(int(index)))

    def close(self, *, failed: bool = False) -> None:
        if self.request and not (failed or self._model_was_called):
            logger.warning(NOT_CALLED)
        super().close(failed=failed)
