"""A serving stack in small: a model that is no diffusers class, and does its own all-to-all."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from dbcache import enable_cache
from subjects.weights import noise
from tests.adapters.ranks.runs import Run
from tests.support import blocks_run

HEADS, WIDTH, STEPS = 12, 24, 12


class Layout:
    """How the tokens are cut. `cut` is "split" (tensor_split), "chunk", or the length that shards are padded to."""

    def __init__(self, tokens, group=None, cut="split"):
        self.group = group
        self.rank, size = (0, 1) if group is None else (group.rank(), group.size())
        indices = torch.arange(tokens)
        self.padded = isinstance(cut, int)
        if cut == "split":
            self.parts = indices.tensor_split(size)
        else:
            length = cut if self.padded else -(-tokens // size)
            self.parts = [indices[rank * length : (rank + 1) * length] for rank in range(size)]
        self.lengths = [cut if self.padded else len(part) for part in self.parts]
        self.real = torch.cat([torch.arange(n) < len(p) for n, p in zip(self.lengths, self.parts, strict=True)])
        self.valid = len(self.parts[self.rank])

    def shard(self, whole):
        return F.pad(whole[:, self.parts[self.rank]], (0, 0, 0, self.lengths[self.rank] - self.valid))

    def attend(self, qkv):
        """Ulysses: trade tokens for heads, attend, and trade back. `qkv` is [tokens, heads, 3 * size]."""
        size, own = len(self.lengths), [len(qkv)] * len(self.lengths)
        qkv = self._trade(torch.cat(qkv.chunk(size, dim=1)), own, self.lengths)
        output = F.scaled_dot_product_attention(*qkv.transpose(0, 1).chunk(3, -1), attn_mask=self.real[None])
        return torch.cat(self._trade(output.transpose(0, 1), self.lengths, own).split(own), dim=1)

    def _trade(self, rows, sent, received):
        if self.group is None:
            return rows
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self.group)
        return result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.in_place = False

    def forward(self, x, time, layout, whole=False):
        x = layout.shard(x) if whole else x
        mixed = layout.attend(self.qkv(x[0]).unflatten(1, (HEADS, -1))).flatten(1)
        change = 0.3 * torch.tanh(self.out(mixed) + x * time + time)
        return x.add_(change) if self.in_place else x + change


class Model(nn.Module):
    """Takes and gives this rank's shard. With `whole`, it takes all tokens, and its first block cuts them."""

    def __init__(self, whole=False):
        super().__init__()
        self.whole = whole
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.stack = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, time, layout):
        x = x.clone()
        for i, block in enumerate(self.stack):
            x = block(x, time, layout, self.whole and i == 0)
        return x


def drift(step, tokens):
    """An input that moves ever more slowly, and more in the later tokens."""
    return noise(1, tokens, WIDTH) + 0.8**step * torch.linspace(0, 2, tokens)[:, None] * noise(1, tokens, WIDTH, seed=1)


@torch.no_grad()
def serve(config, tokens=14, cut="split", whole=False, inputs=drift, steps=STEPS, model=None, **options):
    """One request, on the world if there is one. `tokens` may be a list, with a count for each step.

    The output has every step's result side by side, with this rank's tokens in their places and zeros elsewhere.
    """
    group = options.pop("group", dist.group.WORLD if dist.is_initialized() else None)
    counts = tokens if isinstance(tokens, list) else [tokens] * steps
    layouts = [Layout(count, group[0] if isinstance(group, list) else group, cut) for count in counts]
    model = model or Model(whole)
    if layouts[0].padded:
        options.setdefault("valid_tokens", lambda: layout.valid)
    cache = enable_cache(model, config, blocks=model.stack, group=group, **options)
    output = torch.zeros(steps, max(counts), WIDTH)
    with blocks_run(model, model.stack) as ran, cache.request(steps=steps):
        for step, layout in enumerate(layouts):
            cache.step(step)
            x = inputs(step, counts[step])
            result = model(x if whole else layout.shard(x), torch.tensor(1 - step / 40), layout)
            output[step, layout.parts[layout.rank]] = result[0, : layout.valid]
    return Run(output, cache.stats, len(ran))


def assembled(runs):
    """The same runs, each with the output of all."""
    return [Run(sum(run.output for run in runs), run.stats, run.blocks) for run in runs]
