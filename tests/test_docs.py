"""The docs' Python snippets run as printed, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dbcache.demo import PROMPTS
from dbcache.demo.parts import with_defaults
from dbcache.demo.pipeline import WanDemoPipeline
from subjects.weights import noise
from tests.adapters.ranks.world import on_ranks
from tests.support import Euler, Toy, blocks_run, warnings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
ON_RANKS = ROOT / "docs" / "parallelism.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def snippets(page):
    """Each block is padded to its place in the page, so that a traceback shows the right line."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, each.start(2)) + each[2] for each in FENCE.finditer(text) if each[1] == "python"]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class SmallPipeline(WanDemoPipeline):
    __call__ = with_defaults(WanDemoPipeline.__call__, height=16, width=16, num_frames=1, num_inference_steps=12)


def run_page(page, **more):
    """A page's blocks share one namespace. It has the reader's own objects, and no imports."""
    pipe = SmallPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    for expert in (pipe.transformer, pipe.transformer_2):
        del expert.blocks[2:]
    names = {"pipe": pipe, "prompt": PROMPTS[0], "prompts": PROMPTS[:2]}
    names |= {"model": Toy(), "scheduler": Euler(), "x": noise(1, 5, 8), **more}
    for source in snippets(page):
        exec(compile(source, page, "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page) and page != ON_RANKS], ids=lambda p: p.name)
def test_a_pages_snippets_run_without_a_warning(page, tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    assert warnings(caplog) == []


def _sharded():
    torch.accelerator.device_count = lambda: 1  # diffusers takes the rank modulo this, which is 0 on a CPU
    names = run_page(ON_RANKS, sequence_group=dist.group.WORLD, real_tokens=5)
    with blocks_run(names["pipe"]) as ran:
        names["pipe"](PROMPTS[0], num_inference_steps=8)
    return len(ran)


def test_the_parallelism_page_runs_on_two_ranks():
    assert on_ranks(2, _sharded) == [16, 16]  # half of 8 steps x 2 branches x 2 blocks


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
