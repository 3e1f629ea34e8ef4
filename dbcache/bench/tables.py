"""The results as rows of text, for the terminal and the report alike."""

import shlex
from collections.abc import Iterable, Sequence

from dbcache.bench.frontier import envelope, lead_over_peers, points
from dbcache.bench.results import DBCACHE, FEWER_STEPS, UNCACHED, Results, Row
from dbcache.config.findings import support_in_words

Table = list[dict[str, str]]

EXPERTS = {"transformer": "first expert", "transformer_2": "second expert"}


def notable(results: Results) -> list[Row]:
    """dbcache's configs, fewer steps, each other peer's best settings, and one row for each kind of failure."""
    rows = results.of(DBCACHE) + results.of(FEWER_STEPS)
    for method in (peer for peer in results.peers if peer != FEWER_STEPS):
        best = [point.row for point in envelope(points(results.of(method)))]
        rows += best + list({row.status: row for row in results.of(method) if row.status != "ok"}.values())
    return rows


def main_table(rows: Iterable[Row], results: Results) -> Table:
    table = []
    for row in rows:
        cells = {"setting": row.title}
        if speed := row.speed:
            cells |= {"loop, wall-clock": str(speed.loop_speedup), "end to end": str(speed.total_speedup)}
        if quality := row.quality:
            cells |= {
                "blocks, counted": f"{quality.counted_speedup:.2f}x",
                "PSNR": f"{quality.psnr:.1f}",
                "SSIM": f"{quality.ssim:.4f}",
                "detail": "-" if quality.detail is None else f"{quality.detail:.2f}",
                "worst prompt": f"{quality.worst_psnr:.1f} / {quality.worst_ssim:.3f}",
            }
            if quality.flicker is not None:
                cells["worst frame"] = f"{quality.worst_frame_psnr:.1f}"
                cells["flicker"] = f"{quality.flicker:.4f}"
            if quality.perceptual is not None:
                cells["DINOv2"] = f"{quality.perceptual:.4f}"
                cells["worst DINOv2"] = f"{quality.worst_perceptual:.4f}"
            if row.method == DBCACHE and (lead := lead_over_peers(results, row)) is not None:
                cells["dB over best peer"] = f"{lead:+.1f}"
            cells["floor"] = "holds" if row.holds(results.floor) else "misses"
        table.append(cells | ({} if row.status == "ok" else {"note": row.status}))
    return table


def stage_table(results: Results) -> Table:
    table = []
    for row in results.of(UNCACHED) + results.of(DBCACHE):
        if (speed := row.speed) and (quality := row.quality):
            seconds = speed.stages | {"a step": speed.seconds_per_step}
            if "transformer_2" in seconds:
                seconds = {EXPERTS.get(name, name): value for name, value in seconds.items()}
            cells = {"setting": row.title} | {name: f"{s:.3f}" for name, s in seconds.items()}
            table.append(cells | {"peak memory": size(speed.peak_bytes), "cache": size(quality.cache_bytes)})
    return table


def columns(table: Sequence[dict[str, str]]) -> list[str]:
    """Every column that some row has, in the order of the fullest row."""
    return list(dict.fromkeys(name for cells in sorted(table, key=len, reverse=True) for name in cells))


def verdict(results: Results) -> str:
    floor = f"{results.floor} on every prompt and seed that ran"
    if row := results.recommendation:
        text = f"Recommended: {row.name} ({_speedup(row)}), the fastest config tried that holds {floor}."
        text += f" It held on {len(row.samples)} samples. {support_in_words(len(row.samples))}."
    else:
        text = f"No config that skips work holds {floor}: try a lower speedup or floor, or run uncached."
    if plain := results.fastest(results.of(FEWER_STEPS)):
        return f"{text} Without a cache, fewer steps hold it up to {_speedup(plain)}."
    return f"{text} No run with fewer steps holds it." if results.of(FEWER_STEPS) else text


def lines_to_copy(row: Row) -> list[str]:
    """A dbcache row's config, in Python and as environment variables."""
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in row.environment.items())
    return [f"enable_cache(pipe, {row.python})", variables or "# the defaults need no variables"]


def _speedup(row: Row) -> str:
    counted = f"{row.quality.counted_speedup:.2f}x counted" if row.quality else ""
    return counted + (f", {row.speed.loop_speedup.median:.2f}x wall-clock" if row.speed else "")


def size(count: float | None) -> str:
    if count is None:
        return ""
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.3g} {unit}"
