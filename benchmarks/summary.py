"""The docs' tables and plots, from the results of each subject."""

from statistics import fmean

from benchmarks.pages import DOCS, ROOT, markdown, rewrite
from dbcache.bench import frontier, plot
from dbcache.bench.results import DBCACHE

BUDGETS = (3, 4)
MARGIN, PROFILE_MARGIN, PAYBACK_GAIN, CLOCK_SHARE = 3, 6, 4, 0.9  # the targets


def write(subjects):
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        rewrite(page, sections(subjects))
    (DOCS / "img").mkdir(exist_ok=True)
    rows = [row for results in subjects.values() for row in results.rows]
    for name, metric, shown in (("headline", "psnr", 2), ("psnr", "psnr", None), ("ssim", "ssim", None)):
        unit = {"psnr": "PSNR, dB", "ssim": "SSIM"}[metric]
        panels = [
            plot.panel(results, metric, "counted", f"{title}: {unit}", fastest=6)
            for title, results in list(subjects.items())[:shown]
        ]
        (DOCS / "img" / f"bench-{name}.svg").write_text(plot.figure(panels, rows) + "\n")


def sections(subjects):
    def table(rows_of, *arguments):
        return markdown(
            [{"subject": title} | row for title, each in subjects.items() for row in rows_of(each, *arguments)]
        )

    return {
        "headline": table(headline),
        "margins": table(margins, False),
        "profile-margins": table(margins, True),
        "payback": payback(subjects),
        "peers": table(peers),
        "peer-wins": table(peer_wins),
        "clock": table(clock),
        "gate": table(gate),
        "hardware": hardware(subjects),
    }


def budget_row(results, speedup, profile):
    for row in results.of(DBCACHE):
        asked, has_profile = row.environment.get("DBCACHE_SPEEDUP"), "DBCACHE_PROFILE" in row.environment
        if row.quality and asked and float(asked) == speedup and has_profile == profile:
            return row
    return None


def headline(results):
    for speedup in BUDGETS:
        alone, profiled = (budget_row(results, speedup, profile) for profile in (False, True))
        peer = frontier.best_peer(results, speedup)
        if alone and profiled and peer:
            yield {
                "`speedup=`": str(speedup),
                "loop, wall-clock (range)": str(alone.speed.loop_speedup) if alone.speed else "",
                "PSNR": f"{alone.quality.psnr:.1f}",
                "with a profile": f"{profiled.quality.psnr:.1f}",
                "best peer": f"{peer[1]:.1f} ({peer[0]})",
            }


def margins(results, profile):
    """`speedup=` against the peers at their default warm-up; with a profile, against them at any."""
    for speedup in BUDGETS:
        row = budget_row(results, speedup, profile)
        psnr, ssim = (
            frontier.best_peer(results, speedup, metric, default_warmup=not profile) for metric in ("psnr", "ssim")
        )
        if not (row and psnr):
            continue
        ours = row.quality
        share = row.speed and row.speed.loop_speedup.median / first_call_speedup(row)
        checks = {
            "PSNR": ours.psnr - psnr[1] >= (PROFILE_MARGIN if profile else MARGIN),
            "SSIM": ours.ssim > ssim[1],
            "work": ours.counted_speedup >= speedup - 1e-9,
            "clock": not share or share >= CLOCK_SHARE,
        }
        missed = ", ".join(name for name, held in checks.items() if not held)
        yield {
            "asked (counted)": f"{speedup}x ({ours.counted_speedup:.2f}x)",
            "PSNR": f"{ours.psnr:.1f}",
            "best peer": f"{psnr[1]:.1f} ({psnr[0]})",
            "margin": f"{ours.psnr - psnr[1]:+.1f}",
            "SSIM / best peer's": f"{ours.ssim:.4f} / {ssim[1]:.4f}",
            "wall-clock share": f"{share:.0%}" if share else "not timed",
            "targets": f"**missed: {missed}**" if missed else "met" if share else "met so far",
        }


def first_call_speedup(row):
    """The counted speedup of the one call that is timed."""
    return row.samples[0].uncached_work / row.samples[0].work


def payback(subjects):
    """Each setting's gain in dB, and its counted speedup without and with payback."""
    rows, means = {}, {"setting": "**mean**"}
    for title, results in subjects.items():
        scored, gains = [row for row in results.of(DBCACHE) if row.status == "ok"], []
        for plain in scored:
            for row in scored:
                if row is not plain and row.environment == plain.environment | {"DBCACHE_PAYBACK": "true"}:
                    gains.append(gain := row.quality.psnr - plain.quality.psnr)
                    speeds = dict.fromkeys(f"{each.quality.counted_speedup:.1f}x" for each in (plain, row))
                    cells = rows.setdefault(plain.name, {"setting": f"`{plain.name}`"})
                    cells[title] = f"{gain:+.1f} at {' → '.join(speeds)}"
        if gains:
            met = fmean(gains) >= PAYBACK_GAIN and min(gains) >= 0
            means[title] = f"**{fmean(gains):+.1f}**, {'met' if met else '**missed**'}"
    return markdown([*rows.values(), means] if rows else [])


def peers(results):
    for speedup in BUDGETS:
        best, usual = (frontier.peers_at(results, speedup, default_warmup=only) for only in (False, True))
        cells = {"counted": f"{speedup}x"}
        for method in results.peers:
            scores = (f"{each[method]:.1f}" if method in each else "-" for each in (usual, best))
            cells[method] = " / ".join(dict.fromkeys(scores))
        yield cells


def peer_wins(results):
    """For each kind of config, those that the best peer beats at the same counted speedup."""
    kinds = {}
    for point in frontier.points(results.of(DBCACHE)):
        names = [name for name in ("profile", "speedup", "payback") if f"{name}=" in point.row.name]
        if peer := frontier.best_peer(results, point.speedup):
            kind = f"`{names[0]}=`" if names else "threshold rule"
            kinds.setdefault(kind, []).append((peer[1] - point.value, peer[0], point.speedup))
    cells = {}
    for kind, leads in kinds.items():
        lead, method, speedup = max(leads)
        worst = f", by up to {lead:.1f} dB ({method}, {speedup:.1f}x)" if lead > 0 else ""
        cells[kind] = f"{sum(lead > 0 for lead, *_ in leads)} of {len(leads)}{worst}"
    yield cells


def clock(results):
    """Each method's timed setting nearest to 3x."""
    cells = {}
    for method in (DBCACHE, *results.peers):
        rows = [budget_row(results, 3, False)] if method == DBCACHE else results.of(method)
        if timed := [row for row in rows if row and row.speed]:
            row = min(timed, key=lambda row: abs(first_call_speedup(row) - 3))
            cells[method] = f"{row.speed.loop_speedup} of {first_call_speedup(row):.2f}x"
    if cells:
        yield cells


def gate(results):
    if row := frontier.fastest_at_gate(results):
        name = " ".join("profile=..." if word.startswith("profile=") else word for word in row.name.split())
        yield {
            "config": f"`{name}`",
            "counted": f"{row.quality.counted_speedup:.2f}x",
            "loop, wall-clock": str(row.speed.loop_speedup) if row.speed else "not timed",
            "worst prompt's PSNR": f"{row.quality.worst_psnr:.1f}",
            "worst prompt's SSIM": f"{row.quality.worst_ssim:.3f}",
        }
    else:
        yield {"config": "none passes"}


def hardware(subjects):
    lines = (
        f"{each.hardware['cpu']}, {each.hardware['threads']} thread(s), {each.model['dtype']}; "
        + ", ".join(f"{name} {version}" for name, version in each.packages.items())
        for each in subjects.values()
    )
    return "\n".join(f"{line}." for line in dict.fromkeys(lines))
