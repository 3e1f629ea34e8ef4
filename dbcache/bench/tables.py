"""The results as rows of text, for the terminal and the report alike."""

from collections.abc import Iterable, Sequence

from dbcache.bench.frontier import envelope, fastest_at_gate, lead_over_peers, points
from dbcache.bench.results import DBCACHE, GATE_PSNR, GATE_SSIM, UNCACHED, Results, Row

Table = list[dict[str, str]]

EXPERTS = {"transformer": "first expert", "transformer_2": "second expert"}


def title(row: Row) -> str:
    return f"{row.method} {row.name}".strip()


def notable(results: Results) -> list[Row]:
    """Each dbcache config, and each peer's best settings; for a peer without any, the reason."""
    rows = results.of(DBCACHE)
    for method in results.peers:
        best = [point.row for point in envelope(points(results.of(method)))]
        rows += best + list({row.status: row for row in results.of(method) if row.status != "ok"}.values())
    return rows


def main_table(rows: Iterable[Row], results: Results) -> Table:
    table = []
    for row in rows:
        cells = {"setting": title(row)}
        if speed := row.speed:
            cells |= {"loop, wall-clock": str(speed.loop_speedup), "end to end": str(speed.total_speedup)}
        if quality := row.quality:
            cells |= {
                "blocks, counted": f"{quality.counted_speedup:.2f}x",
                "PSNR": f"{quality.psnr:.1f}",
                "SSIM": f"{quality.ssim:.4f}",
                "worst prompt": f"{quality.worst_psnr:.1f} / {quality.worst_ssim:.3f}",
            }
            if quality.flicker is not None:
                cells["worst frame"] = f"{quality.worst_frame_psnr:.1f}"
                cells["flicker"] = f"{quality.flicker:.4f}"
            if quality.perceptual is not None:
                cells["DINOv2"] = f"{quality.perceptual:.4f}"
            if row.method == DBCACHE and (lead := lead_over_peers(results, row)) is not None:
                cells["dB over best peer"] = f"{lead:+.1f}"
            cells["gate"] = "passes" if row.passes() else "misses"
        table.append(cells | ({} if row.status == "ok" else {"note": row.status}))
    return table


def stage_table(results: Results) -> Table:
    table = []
    for row in results.of(UNCACHED) + results.of(DBCACHE):
        if (speed := row.speed) and (quality := row.quality):
            seconds = speed.stages | {"a step": speed.seconds_per_step}
            if "transformer_2" in seconds:
                seconds = {EXPERTS.get(name, name): value for name, value in seconds.items()}
            cells = {"setting": title(row)} | {name: f"{s:.3f}" for name, s in seconds.items()}
            table.append(cells | {"peak memory": size(speed.peak_bytes), "cache": size(quality.cache_bytes)})
    return table


def columns(table: Sequence[dict[str, str]]) -> list[str]:
    """Every column that some row has, in the order of the fullest row."""
    return list(dict.fromkeys(name for cells in sorted(table, key=len, reverse=True) for name in cells))


def verdict(results: Results) -> str:
    gate = f"the gate (PSNR {GATE_PSNR:g} dB and SSIM {GATE_SSIM} on every prompt)"
    if (row := fastest_at_gate(results)) is None or row.quality is None:
        return f"No config that skips work passes {gate}."
    clock = f", {row.speed.loop_speedup.median:.2f}x wall-clock" if row.speed else ""
    counted = f"{row.quality.counted_speedup:.2f}x counted"
    return f"The fastest config that passes {gate}: {row.name} ({counted}{clock})."


def size(count: float | None) -> str:
    if count is None:
        return ""
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.3g} {unit}"
