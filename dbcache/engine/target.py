"""What a user enabled the cache on. It is looked at anew for each request, so replaced parts are followed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from dbcache.adapters.models import Expert, block_paths, describe, find_between, find_blocks, find_experts, identify
from dbcache.adapters.parallel import find_ranks
from dbcache.adapters.schedulers import Schedule
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Identity
from dbcache.distributed import Ranks
from dbcache.engine import routing
from dbcache.engine.budget import BudgetRule
from dbcache.engine.request import Request, Rule
from dbcache.engine.session import Session
from dbcache.engine.steering import Steering
from dbcache.engine.threshold import ThresholdRule


class Target:
    """A pipeline, or bare models, held weakly."""

    def __init__(self, target: Any, blocks: Any, group: Any, valid_tokens: int | Callable[[], int] | None) -> None:
        experts = find_experts(target)
        self._is_pipeline = not isinstance(target, nn.Module | list | tuple)
        if self._is_pipeline and not callable(target):
            raise TypeError(
                f"{type(target).__name__} cannot be called, so dbcache cannot see its requests. Pass its models "
                "instead: enable_cache(model, config, scheduler=..., blocks=...)"
            )
        keys = {"pipeline": target} if self._is_pipeline else experts
        self._keys = {name: weakref.ref(key) for name, key in keys.items()}
        self._paths = {} if blocks is None else block_paths(experts, blocks)
        self._groups = list(group) if isinstance(group, list | tuple) else [] if group is None else [group]
        if not all(isinstance(group, dist.ProcessGroup) for group in self._groups):
            raise TypeError(
                f"group is {group!r}, but must be a torch.distributed process group that this rank is in, or a "
                "list of them. From a device mesh, take mesh.get_group(name)"
            )
        if not (valid_tokens is None or callable(valid_tokens) or (type(valid_tokens) is int and valid_tokens >= 0)):
            raise ValueError(f"valid_tokens is {valid_tokens!r}, but must be a count or a function that gives one")
        self._valid_tokens = (lambda: valid_tokens) if isinstance(valid_tokens, int) else valid_tokens

    @property
    def keys(self) -> list[Any]:
        """The objects that carry the cache's lasting hooks."""
        return [key for reference in self._keys.values() if (key := reference()) is not None]

    @property
    def pipe(self) -> Any:
        return self._keys["pipeline"]() if self._is_pipeline else None

    def models(self) -> dict[str, nn.Module]:
        if self._is_pipeline:
            return find_experts(self.pipe)
        return {name: model for name, reference in self._keys.items() if (model := reference()) is not None}

    def identities(self) -> dict[str, Identity]:
        models = self.models().items()
        return {name: identify(model, find_blocks(model, self._paths.get(name))) for name, model in models}

    def ranks(self) -> Ranks:
        return find_ranks(self.models().values(), self._groups)

    def check(self, config: DBCacheConfig) -> None:
        """Raise if a request with these settings could not run."""
        self._describe(config)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Before a request opens: the other ranks will wait for this one, so they must hear of its error."""
        try:
            yield
        except (ValueError, TypeError) as error:
            self.ranks().require_same({"an error": str(error)})
            raise

    def open_request(
        self, config: DBCacheConfig, schedule: Schedule, steering: Callable[..., Steering] = Steering
    ) -> Request | None:
        """One step alone is a server's warm-up, and leaves no trace."""
        with self.sharing_errors():
            experts, blocks = self._describe(config)
        ranks = self.ranks()
        if schedule.steps <= 1:
            ranks.require_same({"the number of steps": schedule.steps, "an error": None})
            return None

        def make_rule(request: Request) -> Rule:
            if config.speedup is not None and request.steering is not None:
                return BudgetRule(request, request.steering)
            return ThresholdRule(request, blocks, self._valid_tokens)

        return Request(config, schedule, experts, ranks, make_rule, steering)

    @contextmanager
    def pipeline_call(self, open_request: Callable[[Schedule], Request | None]) -> Iterator[None]:
        """Route the model calls that this thread makes to the requests that `open_request` opens."""
        pipe = self.pipe
        session = Session(open_request, lambda: getattr(pipe, "scheduler", None), pipe)
        session.ignore_present_timesteps()
        with routing.scope(session, self.models().values()):
            yield

    def _describe(self, config: DBCacheConfig) -> tuple[dict[int, Expert], list[nn.Module]]:
        experts: dict[int, Expert] = {}
        all_blocks: list[nn.Module] = []
        for name, model in self.models().items():
            blocks = find_blocks(model, self._paths.get(name))
            experts.setdefault(id(model), describe(name, model, blocks, config))
            all_blocks += blocks + find_between(model)
        if config.enabled and config.profile is not None:
            for name, identity in self.identities().items():
                config.profile.require_model(name, identity)
        return experts, all_blocks
