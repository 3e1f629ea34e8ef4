"""examples/wan22_ulysses.py."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

from dbcache import demo, enable_cache
from dbcache.bench.media import read_frames
from tests.adapters.ranks.runs import assert_alike, choices, observe, run, wan
from tests.adapters.ranks.world import on_ranks
from tests.support import ALWAYS

SCRIPT = str(Path(__file__).parents[3] / "examples" / "wan22_ulysses.py")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [(2, "clip.mp4"), (4, "clip.gif")])
def test_torchrun_gives_the_clip_of_one_process(tmp_path, size, name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = [SCRIPT, "--bundled", "--steps=12", f"--out={tmp_path / name}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings = {"DBCACHE_WARMUP": "2", "DBCACHE_THRESHOLD": "0.3"}
    with subprocess.Popen(
        [*torchrun, f"--nproc-per-node={size}", *example],
        env=os.environ | loopback | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            printed, errors = process.communicate(timeout=400)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0, errors

    pipe = demo.load_pipeline()
    cache = enable_cache(pipe, {"warmup": 2, "threshold": 0.3})
    seeded = torch.Generator().manual_seed(0)
    alone = pipe(demo.PROMPTS[0], num_inference_steps=12, generator=seeded, output_type="pil").frames[0]
    assert cache.stats.blocks_run < cache.stats.blocks_total
    assert printed.count(str(cache.stats).split(" less work")[0]) == 1
    runpy.run_path(SCRIPT)["save"](alone, tmp_path / f"alone-{name}")
    ours, theirs = (np.stack(list(read_frames(tmp_path / file))) for file in (name, f"alone-{name}"))
    assert ours.shape == (3, 32, 32, 3)
    assert np.abs(ours - theirs).mean() < 0.01


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    pipe, _ = wan()
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, unk_token="<unk>"))
    text = {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        "text_encoder": UMT5EncoderModel(UMT5Config(vocab_size=2, d_model=16, d_kv=4, d_ff=8, num_layers=1)),
    }
    folder = tmp_path_factory.mktemp("checkpoint")
    diffusers.WanPipeline(**pipe.components | text, boundary_ratio=0.85).save_pretrained(folder)
    return str(folder)


def _from_checkpoint(folder):
    runs = []
    call = {name: value for name, value in wan()[1].items() if "embeds" not in name}
    for offload in ("none", "model", "block"):
        with mock.patch("torch.accelerator.device_count", return_value=1):
            pipe = runpy.run_path(SCRIPT)["load_checkpoint"](folder, torch.device("cpu"), offload)
        assert pipe.vae.dtype == torch.float32
        assert pipe.transformer_2.blocks[0].attn1.to_q.weight.dtype == torch.bfloat16
        cache = enable_cache(pipe, ALWAYS)
        runs.append(observe(pipe, call | {"prompt": "fox", "guidance_scale": 1.0}, cache))
    return runs


def test_the_path_of_the_real_checkpoint_with_each_offload(checkpoint):
    runs = [each for rank in on_ranks(2, _from_checkpoint, checkpoint) for each in rank]
    assert_alike(runs)
    alone = run(wan, ALWAYS)
    assert choices(runs[0]) == [choice for choice in choices(alone) if "cond" in choice]
    assert runs[0].stats.bytes_held * 8 == alone.stats.bytes_held  # two ranks, one branch, bf16
    assert all(torch.equal(each.output, runs[0].output) for each in runs)


@pytest.mark.parametrize(
    ("ranks", "arguments", "words"),
    [
        (1, ["--bundled"], "torchrun --nproc-per-node 4"),
        (2, ["--bundled", "--out=missing/clip.gif"], "in a folder that exists"),
        (999, [], "each rank needs a GPU"),
    ],
)
def test_a_wrong_start_is_refused_before_anything_loads(monkeypatch, capsys, ranks, arguments, words):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, str(ranks))
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(SCRIPT)["main"]()
    assert words in capsys.readouterr().err
