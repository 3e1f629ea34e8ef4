"""`dbcache bench` from end to end."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from dbcache.bench.results import Results
from subjects import builders

PROMPTS = ['<script>document.title="ran"</script> & <img src=x>', "一只红色的狐狸 [/bold] {{ 1 + 1 }}"]
SMALL = ["--steps", 8, "--size", "32x48", "--frames", 5, "--arg", "max_sequence_length=16", "--repeats", 1]


def save(build, folder):
    """A tiny Wan2.2 with a real tokenizer, text encoder and VAE."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "script": 2}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    config = UMT5Config(vocab_size=3, d_model=builders.TEXT, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    pipe, _ = build()
    pipe.register_modules(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=UMT5EncoderModel(config),
    )
    for expert in (pipe.transformer, pipe.transformer_2):
        for weight in expert.blocks.parameters():
            weight.data *= 5  # or a skipped block would not show in the picture
    pipe.save_pretrained(folder)
    (folder / "prompts.txt").write_text("\r\n\r\n".join(PROMPTS), encoding="utf-16")
    return [folder, "--prompts", folder / "prompts.txt", *SMALL, "--config", "threshold=1 warmup=1"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(builders.wan_t2v, tmp_path_factory.mktemp("model"))


def test_a_saved_pipeline_runs_through_every_stage_and_the_floors_gate(command, saved, tmp_path):
    code, out, _ = command("bench", *saved, "--seeds", "3,4", "--out", tmp_path)
    assert code == 0 and "wall-clock" in out and "counted" in out
    results = Results.load(tmp_path / "results.json")
    assert [(call["prompt"], call["generator"]) for call in results.calls] == [
        (prompt, f"seed {seed}") for seed in (3, 4) for prompt in PROMPTS
    ]
    (row,) = results.of("dbcache")
    assert len({sample.psnr for sample in row.samples.values()}) == 4
    assert row.samples[0].frames == 5 and row.quality.flicker > 0
    assert set(row.speed.stages) == {"set-up", "text encoding", "transformer", "transformer_2", "decoding"}
    assert results.packages["torch"] == torch.__version__
    for floor, status in ((row.quality.worst_psnr, 0), (row.quality.psnr, 1)):
        code, _, err = command("bench", *saved, "--seeds", "3,4", "--out", tmp_path, "--min-psnr", floor)
        assert (code, "misses a floor" in err) == (status, bool(status))


def test_image_to_video_in_bfloat16(command, tmp_path):
    saved = save(builders.wan_i2v, tmp_path / "model")
    Image.new("RGBA", (40, 40), "red").save(tmp_path / "first.png")
    code, _, err = command("bench", *saved, "--out", tmp_path)
    assert code == 2 and "missing a required argument: 'image'" in err
    options = ["--image", tmp_path / "first.png", "--dtype", "bfloat16", "--out", tmp_path]
    assert command("bench", *saved, *options)[0] == 0
    results = Results.load(tmp_path / "results.json")
    assert "bfloat16" in results.model["dtype"] and results.of("dbcache")[0].status == "ok"


def test_the_report_stands_alone_and_shows_prompts_as_text(command, saved, tmp_path):
    command("bench", *saved, "--out", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and PROMPTS[1] in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "DBCACHE_THRESHOLD=1.0" in page and "DBCacheConfig(threshold=1.0, warmup=1)" in page
    if not (browser := shutil.which("chromium")):
        pytest.skip("the rest needs Chromium")
    inspect = "document.title += [...document.images].map(image => ' ' + image.naturalWidth)"
    (tmp_path / "alone.html").write_text(f"{page}<script>onload = () => {inspect}</script>", encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    flags += " disable-component-update" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    shown = subprocess.run(
        [browser, *arguments, (tmp_path / "alone.html").as_uri()], capture_output=True, timeout=120
    ).stdout.decode()
    assert f"<title>dbcache bench: {saved[0].name} 96</title>" in shown  # one picture, three clips wide


def test_two_ranks_with_uneven_shards_score_as_one_does(command, saved, tmp_path):
    options = [*map(str, saved), "--size", "48", "--frames", "1"]  # nine tokens
    command("bench", *options, "--out", tmp_path / "one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    bench = ["-m", "dbcache", "bench", *options, "--ulysses", "2", "--out", tmp_path / "two"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", *bench], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one, two = (Results.load(tmp_path / name / "results.json").of("dbcache")[0] for name in ("one", "two"))
    assert pytest.approx(two.quality.psnr, abs=0.01) == one.quality.psnr < 90
    assert two.quality.counted_speedup == pytest.approx(one.quality.counted_speedup)
    assert two.quality.cache_bytes < 0.6 * one.quality.cache_bytes


def test_quick_runs_on_the_bundled_model_into_a_folder_that_exists(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert command("bench", "--quick", "--out", tmp_path, "--repeats", 1)[0] == 0
    rows = Results.load(tmp_path / "results.json").of("dbcache")
    assert len(rows) == 2
    assert all(row.quality.counted_speedup > 1.5 and 20 < row.quality.psnr < 100 for row in rows)
    assert (tmp_path / "notes.txt").read_text() == "mine"
