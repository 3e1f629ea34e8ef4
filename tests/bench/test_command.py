"""`dbcache bench` from end to end."""

import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from dbcache.bench.metrics import IDENTICAL
from dbcache.bench.results import Results
from dbcache.cli import app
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


def test_a_saved_pipeline_runs_through_every_stage_and_the_floors_gate(command, saved, tmp_path, no_plots):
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
        code, out, err = command("bench", *saved, "--seeds", "3,4", "--out", tmp_path, "--min-psnr", floor)
        assert ("Recommended: threshold=1.0 warmup=1" in out, "No config" in out) == (not status, bool(status))
        assert (code, "misses a floor" in err) == (status, bool(status))


def test_image_to_video_in_bfloat16(command, tmp_path, no_plots):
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


@pytest.mark.slow
def test_two_ranks_with_uneven_shards_score_as_one_does(command, saved, tmp_path):
    options = [*map(str, saved), "--size", "48", "--frames", "1"]  # nine tokens
    command("bench", *options, "--out", tmp_path / "one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    bench = ["-m", "dbcache", "bench", *options, "--ulysses", "2", "--out", tmp_path / "two"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", *bench], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one, two = (Results.load(tmp_path / name / "results.json").of("dbcache")[0] for name in ("one", "two"))
    # Sharding only reorders float32 sums. That moves a pixel by about 1e-7, far less than the cache's error does.
    assert two.quality.psnr == pytest.approx(one.quality.psnr, abs=0.01)
    assert one.quality.psnr < IDENTICAL
    assert two.quality.counted_speedup == pytest.approx(one.quality.counted_speedup)
    assert two.quality.cache_bytes == one.quality.cache_bytes * 5 / 9  # the main rank's share of the tokens


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    out = tmp_path_factory.mktemp("quick")
    (out / "notes.txt").write_text("mine")
    assert CliRunner().invoke(app, ["bench", "--quick", "--out", str(out), "--repeats", "0"]).exit_code == 0
    assert (out / "notes.txt").read_text() == "mine"
    return Results.load(out / "results.json")


@pytest.mark.slow
def test_quick_recommends_a_speedup_on_the_bundled_model(quick):
    assert quick.recommended == "speedup=3.0"
    assert quick.recommendation.quality.counted_speedup >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "speedup=3.0",
        pytest.param("defaults", marks=pytest.mark.xfail(strict=True, reason="plain reuse is worse than fewer steps")),
    ],
)
def test_a_cache_is_closer_than_fewer_steps_at_the_same_cost(quick, name):
    ours = quick.find("dbcache", name).quality
    fewer = [row.quality for row in quick.of("fewer steps")]
    assert ours.psnr > min(fewer, key=lambda each: abs(each.counted_speedup - ours.counted_speedup)).psnr
