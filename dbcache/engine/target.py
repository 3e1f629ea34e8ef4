"""What a user enabled the cache on. It is looked at anew for each request, so replaced parts are followed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Expert, describe, identify
from dbcache.adapters.models import block_paths, find_blocks, find_experts, find_stacks
from dbcache.adapters.parallel import find_ranks
from dbcache.adapters.weights import describe_weights
from dbcache.config import DBCacheConfig
from dbcache.config.findings import Weights
from dbcache.config.profile import Identity


class Target:
    """A pipeline, or bare models, held weakly."""

    def __init__(
        self,
        target: Any,
        blocks: Any = None,
        each_list: bool = False,
        group: Any = None,
        valid_tokens: int | Callable[[], int] | None = None,
        guidance_group: Any = None,
    ) -> None:
        experts = find_experts(target)
        self._is_pipeline = not isinstance(target, nn.Module | list | tuple)
        if self._is_pipeline and not callable(target):
            raise TypeError(
                f"{type(target).__name__} cannot be called, so dbcache cannot see its requests. Pass its models "
                "instead: enable_cache(model, config, scheduler=...)"
            )
        keys = {"pipeline": target} if self._is_pipeline else experts
        self._keys = {name: weakref.ref(key) for name, key in keys.items()}
        self._paths = {} if blocks is None else block_paths(experts, blocks)
        self._each_list = each_list
        self._groups = tuple(group) if isinstance(group, list | tuple) else () if group is None else (group,)
        self._guidance_groups = () if guidance_group is None else (guidance_group,)
        for name, groups in {"group": self._groups, "guidance_group": self._guidance_groups}.items():
            if wrong := [each for each in groups if not isinstance(each, dist.ProcessGroup)]:
                raise TypeError(
                    f"{name} has {wrong[0]!r}, but takes a torch.distributed process group that this rank is in. "
                    "From a device mesh, take mesh.get_group(name)"
                )
        if not (valid_tokens is None or callable(valid_tokens) or (type(valid_tokens) is int and valid_tokens >= 0)):
            raise ValueError(f"valid_tokens is {valid_tokens!r}, but must be a count or a function that gives one")
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # type: ignore[no-untyped-call]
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

    def called_models(self) -> tuple[nn.Module, ...]:
        """The experts, and then a pipeline's ControlNet."""
        controlnet = getattr(self.pipe, "__dict__", {}).get("controlnet")
        return (*self.models().values(), *([controlnet] if isinstance(controlnet, nn.Module) else []))

    def identities(self) -> dict[str, Identity]:
        models = self.models().items()
        return {name: identify(model, find_blocks(model, self._paths.get(name))) for name, model in models}

    def weights(self) -> Weights:
        """As the first rank has them."""
        experts = [(model, find_blocks(model, self._paths.get(name))) for name, model in self.models().items()]
        return self.ranks().of_first(describe_weights(experts))

    def ranks(self, config: DBCacheConfig | None = None) -> SyncGroup:
        """Ranks with other guidance branches must agree only where the cache corrects their shared latent."""
        changes_outputs = config is None or config.skips_steps or config.payback
        guidance_groups = self._guidance_groups if changes_outputs else ()
        return find_ranks(list(self.models().values()), self._groups, guidance_groups, self._gpu)

    def valid_tokens(self, config: DBCacheConfig) -> Callable[[], int] | None:
        """Under payback the first guidance branch decides for all, as on one rank, so no token of the others counts."""
        follows = config.payback and any(each.rank() and each not in self._groups for each in self._guidance_groups)
        return (lambda: 0) if follows else self._valid_tokens

    def describe(self, config: DBCacheConfig) -> dict[int, Expert]:
        """The experts, by the id of their model. Raises if a request with these settings could not run."""
        experts: dict[int, Expert] = {}
        for name, model in self.models().items():
            paths = self._paths.get(name)
            stacks = (find_stacks(model, paths) if self._each_list else []) or [find_blocks(model, paths)]
            experts.setdefault(id(model), describe(name, model, stacks, config))
        if config.enabled and config.profile is not None:
            for name, identity in self.identities().items():
                config.profile.require_model(name, identity)
        return experts

    def describe_on_all_ranks(self, config: DBCacheConfig) -> dict[int, Expert]:
        """As a request opens, the other ranks will wait for this one, so they must hear of its error."""
        try:
            return self.describe(config)
        except (ValueError, TypeError) as error:
            self.ranks(config).require_same({"an error": str(error)})
            raise
