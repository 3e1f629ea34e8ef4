"""Blocks that return an object which they were given, as a language model's return their K/V cache."""

import torch
from torch import nn

from dbcache import enable_cache


class Prompt:
    pass


class Block(nn.Linear):
    def forward(self, hidden_states, prompt):
        return hidden_states + super().forward(hidden_states), prompt


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(4, 4) for _ in range(4))
        self.returned = []

    def forward(self, x, prompt):
        for block in self.blocks:
            x, prompt = block(x, prompt)
            self.returned.append(prompt)
        return x


@torch.no_grad()
def test_a_skipped_block_returns_the_object_of_the_present_call():
    model = Model()
    cache = enable_cache(model, mask="101", mask_policy="static", warmup=1, bn=1)
    prompts = [Prompt() for _ in range(3)]
    with cache.request(steps=3):
        for step, prompt in enumerate(prompts):
            cache.step(step)
            model(torch.ones(1, 2, 4), prompt)
    assert cache.stats.blocks_run == 10
    assert model.returned == [prompt for prompt in prompts for _ in model.blocks]
