"""report.html: one page that needs no other file, no script and no network."""

import base64
import shlex
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from dbcache.bench import plot, tables
from dbcache.bench.frontier import Axis, Metric
from dbcache.bench.metrics import Array
from dbcache.bench.results import UNCACHED, Results, Row, Work

GAIN = 8  # the difference is too faint to see as it is
PREVIEW_SIDE, PREVIEW_FRAMES = 320, 41


def write(results: Results, out: Path) -> None:
    def preview(row: Row) -> str | None:
        path = preview_file(results, out, row)
        return base64.b64encode(path.read_bytes()).decode() if path.exists() else None

    axes: list[Axis] = ["counted"]
    if any(row.speed for row in results.rows):
        axes.insert(0, "wall-clock")
    metrics: dict[Metric, str] = {"psnr": "PSNR, dB", "ssim": "SSIM"}
    panels = [plot.panel(results, metric, axis, name) for metric, name in metrics.items() for axis in axes]
    notable = tables.notable(results)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dbcache.bench", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["shell"] = shlex.quote
    page = environment.get_template("report.html.j2").render(
        results=results,
        tables=tables,
        figure=plot.figure(panels, results.rows),
        notable=notable,
        rest=[row for row in results.rows if row not in notable and row.method != UNCACHED],
        preview=preview,
        gain=GAIN,
    )
    (out / "report.html").write_text(page, encoding="utf-8")


def timeline(work: Work, uncached: Work) -> str:
    """A peer's steps, by the share of their work that ran."""
    full = uncached.per_step if len(uncached.per_step) >= len(work.per_step) else work.per_step
    shares = [ran / max(whole, 1) for ran, whole in zip(work.per_step, full, strict=False)]
    marks = "".join("#" if share > 0.95 else "." if share < 0.3 else "+" for share in shares)
    return f"{marks}\n# computed   + partly   . skipped"


def preview_file(results: Results, out: Path, row: Row) -> Path:
    return results.frames_file(out, tables.title(row), ".webp")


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
    # Compression would swamp the differences in a small picture.
    lossless = max(height, width) <= 128
    images[0].save(path, save_all=True, append_images=images[1:], duration=120, lossless=lossless, method=0)
