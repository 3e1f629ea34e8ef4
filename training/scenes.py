"""Procedural clips: a coloured shape that moves over a textured backdrop."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from dbcache.demo.vocabulary import VOCABULARY, WORDS

# Each table follows its group in the vocabulary.
COLOURS = [
    (0.92, 0.1, 0.1), (1.0, 0.92, 0.1), (0.1, 0.2, 0.98),
    (0.98, 0.98, 0.98), (0.68, 0.15, 0.85), (1.0, 0.52, 0.05),
]  # fmt: skip
DIRECTIONS = [(-1.0, 0.0), (1.0, 0.0), (0.0, -1.0), (0.0, 1.0)]
DARK = [(0.06, 0.26, 0.07), (0.55, 0.42, 0.24), (0.03, 0.26, 0.36), (0.2, 0.17, 0.16)]
LIGHT = [(0.36, 0.66, 0.22), (0.86, 0.76, 0.54), (0.3, 0.66, 0.7), (0.62, 0.42, 0.34)]


class Scenes(nn.Module):
    """Draws batches on its own device with no host sync, so that a CUDA graph can hold it.

    `clutter` adds that many shapes that the prompt doesn't mention, and a fine grain.
    """

    def __init__(self, batch: int, frames: int, size: int, clutter: int = 0) -> None:
        super().__init__()
        self.batch, self.size, self.clutter = batch, size, clutter
        self.colours, self.directions, self.dark, self.light = (
            nn.Buffer(torch.tensor(table)) for table in (COLOURS, DIRECTIONS, DARK, LIGHT)
        )
        self.first_ids = nn.Buffer(torch.tensor([WORDS.index(group[0]) for group in VOCABULARY.values()]))
        self.rows = nn.Buffer(torch.arange(batch))
        # Everything broadcasts over [batch, frame, y, x]; the picture spans -1 to 1.
        axis = (torch.arange(size) + 0.5) / size * 2 - 1
        self.x, self.y = nn.Buffer(axis.view(1, 1, 1, -1).clone()), nn.Buffer(axis.view(1, 1, -1, 1).clone())
        self.time = nn.Buffer(torch.linspace(-1, 1, frames).view(1, -1, 1, 1))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Clips [batch, 3, frames, size, size] in -1 to 1, and the ids [batch, 4] of their words."""
        colour, shape, motion, backdrop = choices = [self.choose(group) for group in VOCABULARY]
        clips = self.backdrop(backdrop)
        for _ in range(self.clutter):
            others = (self.choose(group) for group in ("colours", "shapes", "motions"))
            clips = self.draw(clips, *others, spread=0.8, radius=self.uniform(0.2, 0.4))
        spread = 0.6 if self.clutter else 0.4
        clips = self.draw(clips, colour, shape, motion, spread, radius=self.uniform(0.36, 0.48))
        return clips.clamp(0, 1).permute(0, 4, 1, 2, 3) * 2 - 1, torch.stack(choices, 1) + self.first_ids

    def choose(self, group: str) -> Tensor:
        return torch.randint(len(VOCABULARY[group]), (self.batch,), device=self.x.device)

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.rand(self.batch, 1, 1, 1, device=self.x.device) * (high - low) + low

    def noise(self, rows: int, columns: int) -> Tensor:
        grid = torch.randn(self.batch, 1, rows, columns, device=self.x.device)
        return interpolate(grid, size=(self.size, self.size), mode="bicubic")

    def pick(self, options: list[Tensor], index: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*options))[index, self.rows]

    def backdrop(self, kind: Tensor) -> Tensor:
        x, y = self.x + self.uniform(0, 2), self.y + self.uniform(0, 2)
        grass = 0.5 + 0.2 * self.noise(5, 18)
        sand = 0.55 + 0.3 * torch.sin(11 * (y + self.uniform(-0.8, 0.8) * x) + 0.9 * self.noise(3, 3))
        water = 0.45 + 0.3 * torch.sin(14 * y + 1.3 * torch.sin(6 * x + 0.8 * self.time))
        course = y * 2.5
        along = x * 1.4 + 0.5 * course.floor()
        bricks = 0.8 * torch.minimum(
            2 * torch.sin(math.pi * course).abs(), 3.5 * torch.sin(math.pi * along).abs()
        ).clamp(max=1)
        shade = self.pick([grass, sand, water, bricks], kind) + 0.1 * self.noise(4, 4)
        if self.clutter:
            waves = torch.sin(self.uniform(-30, 30) * x + self.uniform(-30, 30) * y)
            shade = shade + 0.2 * waves + 0.15 * self.noise(24, 24)
        dark, light = (table[kind].view(-1, 1, 1, 1, 3) for table in (self.dark, self.light))
        return dark + (light - dark) * shade.unsqueeze(-1)

    def draw(
        self, clips: Tensor, colour: Tensor, shape: Tensor, motion: Tensor, spread: float, radius: Tensor
    ) -> Tensor:
        travel = self.uniform(0.3, 0.42) * self.time
        x, y = (
            (axis - self.uniform(-spread, spread) * (1 - 0.6 * heading.abs()) - heading * travel) / radius
            for axis, heading in zip((self.x, self.y), self.directions[motion].T.reshape(2, -1, 1, 1, 1), strict=True)
        )
        centre = torch.hypot(x, y)
        far, near = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
        distances = [  # signed, to the edge of each shape
            centre - 1,
            far - 0.85,
            torch.maximum(0.866 * x.abs() - 0.5 * y - 0.55, y - 0.75),
            torch.maximum(far - 1.05, near - 0.34),
            (centre - 0.8).abs() - 0.27,
        ]
        pixels = (self.pick(distances, shape) * radius * self.size / 2).unsqueeze(-1)
        shadowed = clips * (1 - 0.55 * (1.7 - pixels).clamp(0, 1))
        paint = self.colours[colour].view(-1, 1, 1, 1, 3) * (0.93 - 0.05 * (x + y).unsqueeze(-1))
        return shadowed + (paint - shadowed) * (0.5 - pixels).clamp(0, 1)
