"""report.html: one page that needs no other file, no script and no network."""

import base64
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from dbcache.bench import plot, tables
from dbcache.bench.floor import LABELS
from dbcache.bench.frontier import Axis, points
from dbcache.bench.metrics import Array
from dbcache.bench.results import DBCACHE, UNCACHED, Results, Row, Work
from dbcache.files import whole

GAIN = 8  # amplifies the difference, which is otherwise too faint to see
PREVIEW_SIDE = 512
PREVIEW_FRAMES = 41


def write(results: Results, out: Path) -> None:
    def preview(row: Row, index: int) -> str | None:
        path = preview_file(results, out, row, index)
        return base64.b64encode(path.read_bytes()).decode() if path.exists() else None

    axes: list[Axis] = ["counted", "wall-clock"] if any(row.speed for row in results.rows) else ["counted"]
    panels = [
        plot.Panel(f"The worst call's {LABELS[metric]}", results.rows, f"worst_{metric}", axis, limit)
        for metric, limit in results.floor.limits.items()
        for axis in axes
    ]
    closest = max(points(results.of(DBCACHE), "worst_psnr"), key=lambda point: point.value, default=None)
    notable = tables.notable(results)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dbcache.bench", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html.j2").render(
        results=results,
        tables=tables,
        lead=results.recommendation or (closest and closest.row),
        figure=base64.b64encode(plot.svg(panels).encode()).decode(),
        notable=notable,
        rest=[row for row in results.rows if row not in notable and row.method != UNCACHED],
        preview=preview,
        gain=GAIN,
    )
    with whole(out / "report.html") as file:
        file.write(page.encode())


def timeline(work: Work, uncached: Work) -> str:
    """A peer's steps, by the share of their work that ran."""
    full = uncached.per_step if len(uncached.per_step) >= len(work.per_step) else work.per_step
    shares = [ran / max(whole, 1) for ran, whole in zip(work.per_step, full, strict=False)]
    marks = "".join("#" if share > 0.95 else "." if share < 0.3 else "+" for share in shares)
    return f"{marks}\n# computed   + partly   . skipped"


def preview_file(results: Results, out: Path, row: Row, index: int) -> Path:
    name = f"{row.title} {index}" if index else row.title  # version 1 stored only the first call's, under this name
    return results.frames_file(out, name, ".webp")


def save_preview(path: Path, reference: Array, frames: Array) -> None:
    """The uncached clip, this one and their difference, side by side."""
    stride = -(-len(frames) // PREVIEW_FRAMES)
    height, width = frames.shape[1:3]
    scale = min(1, PREVIEW_SIDE / max(height, width))
    images = []
    for a, b in zip(reference[::stride], frames[::stride], strict=True):
        strip = np.concatenate([a, b, np.minimum(np.abs(a - b) * GAIN, 1)], axis=1)
        image = Image.fromarray((strip * 255).round().astype(np.uint8).squeeze())
        images.append(image.resize((round(3 * width * scale), round(height * scale))))
    lossless = max(height, width) <= 128  # compression errors would hide the differences in a small picture
    with whole(path) as file:
        images[0].save(file, "WEBP", save_all=True, append_images=images[1:], duration=120, lossless=lossless, method=0)
