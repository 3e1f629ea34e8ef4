"""The step cache behind cache-dit's interface, as TensorRT-LLM reaches it. The DBCACHE_ variables ask for it."""

import weakref
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import nn

import dbcache
from dbcache.adapters.distributed import is_main
from dbcache.integrations import common
from dbcache.integrations.cache_dit.options import Context, DBCacheConfig
from dbcache.stats import Stats, logger


def step_cache_config() -> dbcache.DBCacheConfig | None:
    """None unless the variables choose a speedup, computed steps, a plan or a floor."""
    config = common.own_config()
    return config if config.rule not in (None, "threshold") else None


class CountedExperts:
    """Bare models that share one request. Their steps are known only as each is refreshed."""

    def __init__(self, config: dbcache.DBCacheConfig, contexts: Mapping[nn.Module, Sequence[Context]]) -> None:
        if len(contexts) > 2:
            raise ValueError(f"{config.to_python()} serves one transformer or two experts, not {len(contexts)}")
        self._config = config
        self._settings = weakref.WeakKeyDictionary({model: own[0].config for model, own in contexts.items()})
        # By name, since a stack may replace the blocks by compiled ones.
        names = {block: name for model in contexts for name, block in model.named_modules()}
        blocks = [[names[block] for context in own for block in context.blocks] for own in contexts.values()]
        self._blocks = blocks[0] if blocks[0] == blocks[-1] else None
        self.cache = self._enable()

    def refresh(self, model: nn.Module, changes: DBCacheConfig) -> None:
        self._settings[model] = Context([], self._settings[model]).modified(changes, None).config
        self.cache = self._enable()

    def _enable(self) -> dbcache.Cache:
        models = list(self._settings)
        counts = [each.num_inference_steps or 0 for each in self._settings.values()]
        is_guided = any(each.enable_separate_cfg for each in self._settings.values())
        # Nothing tells whether the ranks split the tokens or the guidance branches. The first step shows which.
        world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        return dbcache.enable_cache(
            models,
            self._config,
            steps=None if not any(counts) else counts if len(counts) == 2 else counts[0],
            calls_per_step=2 if is_guided and any(counts) else 1,
            blocks=self._blocks,
            group=world,
            guidance_group=world,
            on_request=_log,
        )


def _log(stats: Stats) -> None:
    if is_main():
        logger.info("%s", stats.summary)
