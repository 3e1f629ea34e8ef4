"""Group offloading brings a group on at its first block, and off at its last. A skip can miss either."""

from typing import Any

from torch import nn

from dbcache.adapters import private


class OffloadGroups:
    """Keeps the groups right through one call of a model. A group comes on only if one of its blocks runs."""

    def __init__(self, in_use: bool) -> None:
        self._in_use = in_use
        self._missed: list[Any] = []  # the groups that a skipped block would have brought on
        self._skipping = False

    def skip(self, block: nn.Module) -> None:
        if not self._in_use:
            return
        after_a_skip = self._skipping
        self._skipping = True
        group, first, last = private.offload_group(block)
        # With a stream, each group is brought on by the one before it, if that one runs.
        if first and (group.onload_self or after_a_skip):
            self._missed.append(group)
        if last and group not in self._missed:
            _wait_for(group)
            group.offload_()

    def run(self, block: nn.Module) -> None:
        """Call before a block runs. diffusers itself makes up for a missed prefetch."""
        self._skipping = False
        if self._missed and (group := private.offload_group(block)[0]) in self._missed:
            self._missed.remove(group)
            group.onload_()
            _wait_for(group)


def _wait_for(group: Any) -> None:
    if group.stream is not None:
        group.stream.synchronize()
