"""A ControlNet is skipped along with the model: at a skipped step, nothing reads its signal."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dbcache.adapters.tensors import leaves_of, map_tensors, tensors_of
from dbcache.forecast.forecaster import BranchKey
from dbcache.hooks import Method


class ControlNet:
    """It keeps the last signals without copying them, as they are of the hidden states' size."""

    def __init__(self) -> None:
        self._signals: dict[BranchKey, Any] = {}
        self._skipped: dict[BranchKey, Method] = {}  # this step's calls, which can still be run
        # Whether the model gets the signal as it is. If the pipeline works on it, a skip could hide a change.
        self._reaches_model: bool | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for signal in self._signals.values() for tensor in tensors_of(signal)]

    def open_step(self) -> None:
        self._skipped = {}

    def can_skip(self, key: BranchKey) -> bool:
        return bool(self._reaches_model) and key in self._signals

    def skip(self, key: BranchKey, run: Method) -> Any:
        self._skipped[key] = run
        return _in_new_lists(self._signals[key])

    def compute(self, key: BranchKey, run: Method) -> Any:
        self._signals.pop(key, None)
        signal = run()
        if self._reaches_model is not False:
            self._signals[key] = _in_new_lists(signal)
        return signal

    def before_model_computes(self, arguments: Mapping[str, Any]) -> None:
        """Where the model must compute after its ControlNet was skipped, the signal is made up for in place."""
        if self._reaches_model is None and self._signals:
            given = {id(value) for _, value in leaves_of("", dict(arguments))}
            self._reaches_model = all(id(tensor) in given for tensor in self.tensors)
            self._signals = self._signals if self._reaches_model else {}
        for key, run in self._skipped.items():
            for stale, fresh in zip(tensors_of(self._signals[key]), tensors_of(run()), strict=True):
                stale.copy_(fresh)
        self._skipped = {}


def _in_new_lists(signal: Any) -> Any:
    """Some models pop from the list that they are given."""
    return map_tensors(signal, lambda tensor: tensor)
