"""Finding another cache on the model: by its name before a run, and during one by the blocks that fail to run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dbcache.adapters.models import find_blocks

_NAMES = re.compile("(db|easy|lazy|tea|mag|fb|first_?block|deep)_?cache|cache_?dit|taylorseer", re.I)


def refuse_other_caches(model: Any, but: str | None = None) -> None:
    options = model.model_options
    names = [key for wrappers in model.wrappers.values() for key in wrappers]
    names += [*options, *options.get("transformer_options", {})]
    names += [getattr(options.get("model_function_wrapper"), "__qualname__", "")]
    if found := next(filter(None, (_NAMES.search(str(name)) for name in names if name != but)), None):
        raise ValueError(f"dbcache: this model has another cache node ({found[0]}). Remove or bypass one of the two")


class BlockWatch:
    """Notices a computed call that runs at most half of the blocks that such a call has run before."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.saw_cache = False
        self._is_compiled = "torch_compile_kwargs" in options
        self._blocks: dict[nn.Module, list[nn.Module]] = {}  # by network
        self._most: dict[object, int] = {}  # by the kind of call
        self._ran: set[nn.Module] = set()

    def on_model_run(self, model: nn.Module) -> None:
        """The model counts as a block too, since a compiled network's are not watched."""
        self._ran.add(model)

    @contextmanager
    def watching(self, model: Any, kind: object) -> Iterator[None]:
        self._ran = set()
        blocks = self._blocks_of(model.diffusion_model)
        hooks = [block.register_forward_pre_hook(lambda block, _: self._ran.add(block)) for block in blocks]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        most = self._most[kind] = max(self._most.get(kind, 0), len(self._ran))
        self.saw_cache |= most > 0 and 2 * len(self._ran) <= most

    def _blocks_of(self, network: nn.Module) -> list[nn.Module]:
        """Empty for a compiled network, which new hooks would have compiled anew."""
        if network not in self._blocks:
            is_compiled = self._is_compiled or any(map(_is_compiled, network.modules()))
            self._blocks[network] = [] if is_compiled else find_blocks(network)
        return self._blocks[network]


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None) is not None
