"""Group offloading brings a group on at its first block, and off at its last. A skip can miss either."""

from torch import nn

from dbcache.adapters import private


def stop_before(block: nn.Module) -> None:
    """`block` is the first to be skipped: put back what was brought on for it."""
    group = private.offload_group(block)
    if group is not None and _comes_on_earlier(group, block):
        if group.stream is not None:
            group.stream.synchronize()
        group.offload_()


def resume_at(block: nn.Module) -> None:
    """`block` is the first to run after a skip: bring on what a skipped block would have."""
    group = private.offload_group(block)
    if group is not None and _comes_on_earlier(group, block):
        group.onload_()
        if group.stream is not None:
            group.stream.synchronize()


def _comes_on_earlier(group: object, block: nn.Module) -> bool:
    return vars(group)["onload_leader"] is not block or not vars(group)["onload_self"]
