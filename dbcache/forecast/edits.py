"""Noticing that a pipeline changed a model's conditioning in mid-request, as a callback that swaps the prompt does."""

import weakref
from collections.abc import Hashable, Mapping

from torch import Tensor


class EditWatch:
    """Tells by identity, which needs no wait for the device. An input that is made anew at each step goes unseen."""

    def __init__(self) -> None:
        self._last: dict[Hashable, weakref.ref[Tensor]] = {}
        self._steady: set[Hashable] = set()

    def sees_edit(self, branch: Hashable, inputs: Mapping[str, Tensor]) -> bool:
        """Whether an input that was one and the same tensor in the branch's last two calls is now another."""
        now = {(branch, name): tensor for name, tensor in inputs.items()}
        same = {key for key, tensor in now.items() if key in self._last and self._last[key]() is tensor}
        replaced = (self._steady & now.keys()) - same
        self._steady = (self._steady - replaced) | same
        self._last |= {key: weakref.ref(tensor) for key, tensor in now.items()}
        return bool(replaced)
