"""A pipeline's uncached result, and a measure of closeness that holds for random weights."""

import functools

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from dbcache import disable_cache, enable_cache
from dbcache.adapters.models import find_experts
from subjects.builders import STEPS
from tests.runs import Run
from tests.support import blocks_run


def outcome(pipe, call):
    """All that the call returns, such as video and audio, as one vector."""
    with torch.random.fork_rng(devices=[]), blocks_run(pipe) as ran:
        torch.manual_seed(0)
        parts = [part for part in tree_leaves(pipe(**call)) if isinstance(part, torch.Tensor | np.ndarray)]
    return Run(torch.cat([torch.as_tensor(part).flatten().double() for part in parts]), len(ran))


def distance(run, reference):
    return float((run.output - reference.output).norm() / reference.output.norm())


class Reference:
    def __init__(self, pipe, call):
        self.pipe, self.call, self.uncached = pipe, call, outcome(pipe, call)

    def cached(self, config):
        """The run, and the stats of each of its requests."""
        requests = []
        enable_cache(self.pipe, config, on_request=requests.append)
        try:
            return outcome(self.pipe, self.call), requests
        finally:
            disable_cache(self.pipe)

    def wrong_steps(self, run):
        """The run's error, in units of the harm done by one step that an unrelated model takes.

        A cache that gave a skipped step the wrong branch's output, sign or scale would come to about one for each
        such step. So all of a run's skips together must stay below one.
        """
        return distance(run, self.uncached) / (self._unrelated / STEPS)

    @functools.cached_property
    def _unrelated(self):
        """How far the result moves when every matrix of the model has its rows reversed."""
        models = find_experts(self.pipe).values()
        matrices = {weight for model in models for weight in model.parameters() if weight.ndim > 1}

        def reverse():
            for weight in matrices:
                weight.copy_(weight.flip(0))

        reverse()
        try:
            return distance(outcome(self.pipe, self.call), self.uncached)
        finally:
            reverse()
