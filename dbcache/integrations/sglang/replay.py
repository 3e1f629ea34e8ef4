"""For a loop that runs several times, in a calibration or an audit: going back to its start, and seeing its result."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from dbcache.integrations.sglang.loops import Loop, LoopCall


def rewinder(loop: Loop) -> Callable[[], None]:
    """Gives a function that puts back what the loop changes, as it is now."""
    saved = [(owner, name, getattr(owner, name)) for owner, names in loop.changes for name in names]

    def rewind() -> None:
        for owner, name, value in saved:
            setattr(owner, name, tree_map_only(Tensor, Tensor.clone, value))

    return rewind


def pictures(call: LoopCall, loop: Loop, decoders: Sequence[Any], result: Any) -> Any:
    """Takes a copy of the request through the stages that follow. With no `decoders`, the latents stand in."""
    batch = copy.copy(call.batch)
    batch.extra = dict(batch.extra)
    batch.sampling_params = copy.copy(batch.sampling_params)
    batch.save_output = False  # or the frames would go to the user's file as they are decoded
    manager = call.stage._component_residency_manager
    with _keeping_active_component(manager):
        loop.publish(result, batch)
        if batch.output is None and not (decoders and loop.makes_whole_result):
            return batch.latents
        for decoder in decoders:
            decoder.set_component_residency_manager(manager)
            batch = decoder.forward(batch, call.stage.server_args)
    return batch.output


@contextmanager
def _keeping_active_component(manager: Any) -> Iterator[None]:
    """SGLang may offload the transformer to make room for the VAE, and the next run needs it again."""
    if manager is None or manager._active_use is None:
        yield
        return
    use = manager._active_use
    module = manager._active_use_module
    try:
        yield
    finally:
        manager.begin_use(use, module=module)
