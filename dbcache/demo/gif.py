"""Clips side by side, enlarged and labelled, as one GIF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SIDE = 256
GAP = 12
LINE = 22


def write_gif(path: Path, title: str, clips: Mapping[str, NDArray[Any]], milliseconds: int = 350) -> None:
    """`clips` maps each caption to its frames [frame, height, width, 3], from 0 to 1."""
    font = ImageFont.load_default(16)
    top = LINE + 2 * GAP
    bottom = LINE * max(len(caption.splitlines()) for caption in clips) + 2 * GAP
    pages = []
    for frames in zip(*clips.values(), strict=True):
        page = Image.new("RGB", (GAP + len(clips) * (SIDE + GAP), top + SIDE + bottom), "white")
        draw = ImageDraw.Draw(page)
        draw.text((page.width / 2, GAP), title, "black", font, anchor="ma")
        for column, (caption, frame) in enumerate(zip(clips, frames, strict=True)):
            left = GAP + column * (SIDE + GAP)
            picture = Image.fromarray((frame * 255).round().astype(np.uint8))
            page.paste(picture.resize((SIDE, SIDE), Image.Resampling.NEAREST), (left, top))
            draw.text((left + SIDE / 2, top + SIDE + GAP), caption, "black", font, anchor="ma", align="center")
        pages.append(page)
    pages[0].save(path, save_all=True, append_images=pages[1:], duration=milliseconds, loop=0)
