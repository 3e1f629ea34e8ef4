"""`dbcache bench` and `dbcache calibrate` from end to end."""

import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import diffusers
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from dbcache.bench.lora import Lora
from dbcache.bench.metrics import IDENTICAL
from dbcache.bench.pipelines import load_pipeline
from dbcache.bench.results import Results
from dbcache.bench.store import describe_model
from dbcache.cli import app
from subjects import builders

PROMPTS = ['<script>document.title="ran"</script> & <img src=x>', "一只红色的狐狸 [/bold] {{ 1 + 1 }}"]
SMALL = ["--steps", 8, "--size", "32x48", "--frames", 5, "--arg", "max_sequence_length=16", "--repeats", 1]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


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


def test_a_unet_that_takes_no_prompt_is_benched_on_its_seeds(command, tmp_path, no_plots):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=16, layers_per_block=1, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(tmp_path / "model")
    code, *_ = command("bench", tmp_path / "model", "--steps", 12, "--seeds", "3,4", "--repeats", 1, "--out", tmp_path)
    results = Results.load(tmp_path / "results.json")
    assert code == 0 and len(results.calls) == 2 and not any(row.error for row in results.rows)
    assert results.find("dbcache", "speedup=3.0").quality.counted_speedup == pytest.approx(3)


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
    assert results.packages["torch"].split("+")[0] == torch.__version__.split("+")[0]  # PyPI omits the build
    for floor, status in ((row.quality.worst_psnr, 0), (row.quality.psnr, 1)):
        code, out, err = command("bench", *saved, "--seeds", "3,4", "--out", tmp_path, "--min-psnr", floor)
        assert ("Recommended: threshold=1.0 warmup=1" in out, "No config" in out) == (not status, bool(status))
        assert ("on 4 samples. At 90% confidence, it holds for at least 56% of new" in out) == (not status)
        assert (code, "misses a floor" in err) == (status, bool(status))


def test_a_tables_columns_reach_its_requests_and_come_before_the_options(command, saved, tmp_path, no_plots):
    (tmp_path / "mix.csv").write_text("prompt,num_inference_steps,guidance_scale,seed\nfox,5,1,77\nhen,,2.5,\n")
    assert command("bench", *saved, "--prompts", tmp_path / "mix.csv", "--repeats", 0, "--out", tmp_path)[0] == 0
    results = Results.load(tmp_path / "results.json")
    assert [call["generator"] for call in results.calls] == ["seed 77", "seed 0"]
    assert [loop.passes for loop in results.loops.values()] == [5, 2 * 8]


def test_image_to_video_in_bfloat16_with_one_image_or_one_for_each_prompt(command, tmp_path, no_plots):
    saved = [*save(builders.wan_i2v, tmp_path / "model"), "--repeats", 0, "--steps", 4, "--out", tmp_path]
    for colour in ("red", "blue"):
        Image.new("RGBA", (40, 40), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "table.csv").write_text("prompt,image\na fox,red.png\na fox,blue.png\n")
    code, _, err = command("bench", *saved)
    assert code == 2 and "missing a required argument: 'image'" in err
    for images, options in ((1, ["--image", tmp_path / "red.png"]), (2, ["--prompts", tmp_path / "table.csv"])):
        assert command("bench", *saved, *options, "--dtype", "bfloat16")[0] == 0
        results = Results.load(tmp_path / "results.json")
        assert len({call["image"] for call in results.calls}) == images
        assert "bfloat16" in results.model["dtype"] and results.of("dbcache")[0].status == "ok"


@pytest.fixture
def lora(tmp_path):
    model = builders.wan_t2v()[0].transformer
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q"], init_lora_weights=False))
    weights = {f"transformer.{name}": weight for name, weight in peft.get_peft_model_state_dict(model).items()}
    save_file(weights, tmp_path / "my style.safetensors")
    save_file({f"unet.{name}": weight for name, weight in weights.items()}, tmp_path / "other.safetensors")
    return tmp_path / "my style.safetensors"


def test_a_lora_reaches_the_experts_that_it_names_at_its_scale(saved, lora):
    def load(*texts):
        return load_pipeline(str(saved[0]), loras=[Lora.parse(text) for text in texts])

    def scales(pipe):
        layers = [expert.blocks[0].attn1.to_q for expert in (pipe.transformer, pipe.transformer_2)]
        return [[each.scaling[name] for name in each.active_adapters if name in each.scaling] for each in layers]

    pipe = load(str(lora), f"{lora} expert=2, scale=0.5")
    assert scales(pipe) == [[1], [1, 0.5]]
    before = describe_model(pipe)
    pipe.set_adapters(["lora_0", "lora_1"], [1, 0.25])
    assert describe_model(pipe) != before  # so a run at another scale does not resume from this one
    with pytest.raises(ValueError, match=r"other\.safetensors does not fit"):
        load(str(lora.with_name("other.safetensors")))


def test_calibrate_reports_on_unseen_calls_without_the_profile_and_with_it(command, saved, lora, tmp_path, no_plots):
    model = [*saved[: saved.index("--repeats")], "--frames", 1, "--seeds", "3,4", "--lora", lora, "--min-psnr", 5]
    path = tmp_path / "my profile.json"
    code, out, _ = command("calibrate", *model, "--steps", 7, "--speedups", 2, "--out", path, "--report", tmp_path)
    results = Results.load(tmp_path / "results.json")
    assert code == 0 and "lora" in results.model and (tmp_path / "report.html").exists()
    assert [call["generator"] for call in results.calls] == [f"seed {n}" for n in (503, 504, 1503, 1504)]
    assert [row.environment.get("DBCACHE_PROFILE") for row in results.of("dbcache")] == [None, str(path)]
    assert f"enable_cache(pipe, DBCacheConfig(profile={str(path)!r}))" in out and results.of("fewer steps")


@pytest.mark.slow
def test_a_perceptual_floor_decides_alone(command, saved, tmp_path, no_plots):
    assert command("bench", *saved, "--out", tmp_path, "--max-perceptual", 0)[0] == 1
    worst = Results.load(tmp_path / "results.json").of("dbcache")[0].quality.worst_perceptual
    code, out, _ = command("bench", *saved, "--out", tmp_path, "--max-perceptual", worst)
    assert code == 0 and re.search(r"Recommended: .* holds DINOv2 distance at most \S+ on every", out)


def test_the_report_stands_alone_and_shows_prompts_as_text(command, saved, tmp_path, no_plots):
    command("bench", *saved, "--repeats", 0, "--out", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and PROMPTS[1] in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "DBCACHE_THRESHOLD=1.0" in page and "DBCacheConfig(threshold=1.0, warmup=1)" in page


PICK_EACH = """<script>onload = () => {
  const shown = () => [...document.querySelectorAll(".picker figure")].filter(figure => figure.checkVisibility())
    .map(figure => [figure.querySelector("p").textContent, figure.querySelector("img").naturalWidth]);
  const seen = [shown(), ...[...document.querySelectorAll(".picker label")].map(label => (label.click(), shown()))];
  document.title = encodeURIComponent(JSON.stringify(seen));
}</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_worst_call_first_and_any_other_on_a_click(command, saved, tmp_path):
    command("bench", *saved, "--seeds", "3,4", "--out", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    (tmp_path / "picked.html").write_text(page + PICK_EACH, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    flags += " disable-component-update" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    browser = ["chromium", *arguments, (tmp_path / "picked.html").as_uri()]
    shown = subprocess.run(browser, capture_output=True, timeout=120).stdout.decode()
    results = Results.load(tmp_path / "results.json")
    samples = results.of("dbcache")[0].samples
    order = sorted(samples, key=lambda index: samples[index].psnr)
    expected = [[[results.label(index), 3 * 32]] for index in (order[0], *order)]  # each picture is three clips wide
    assert json.loads(unquote(re.search("<title>(.*?)</title>", shown)[1])) == expected


@pytest.mark.slow
def test_two_ranks_with_uneven_shards_score_as_one_does(command, saved, tmp_path):
    options = [*map(str, saved), "--size", "48", "--frames", "1"]  # nine tokens
    command("bench", *options, "--out", tmp_path / "one")
    bench = ["-m", "dbcache", "bench", *options, "--ulysses", "2", "--out", tmp_path / "two"]
    done = subprocess.run([*TORCHRUN, *bench], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one, two = (Results.load(tmp_path / name / "results.json").of("dbcache")[0] for name in ("one", "two"))
    # Sharding only reorders float32 sums. That moves a pixel by about 1e-7, far less than the cache's error does.
    assert two.quality.psnr == pytest.approx(one.quality.psnr, abs=0.01)
    assert one.quality.psnr < IDENTICAL
    assert two.quality.counted_speedup == pytest.approx(one.quality.counted_speedup)
    assert two.quality.cache_bytes == one.quality.cache_bytes * 5 / 9  # the main rank's share of the tokens


@pytest.mark.slow
def test_two_ranks_calibrate_and_recommend_once(saved, tmp_path):
    model = [*map(str, saved[: saved.index("--repeats")]), "--frames", "1", "--ulysses", "2"]
    calibrate = ["-m", "dbcache", "calibrate", *model, "--min-psnr", "5", "--out", tmp_path / "profile.json"]
    done = subprocess.run([*TORCHRUN, *calibrate], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("3 computed steps are the fewest") == 1 and "failed" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["profile.json"]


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
        pytest.param(
            "threshold=0.24",
            marks=pytest.mark.xfail(strict=True, raises=AssertionError, reason="plain reuse is worse than fewer steps"),
        ),
    ],
)
def test_a_cache_is_closer_than_fewer_steps_at_the_same_cost(quick, name):
    ours = quick.find("dbcache", name).quality
    fewer = [row.quality for row in quick.of("fewer steps")]
    assert ours.psnr > min(fewer, key=lambda each: abs(each.counted_speedup - ours.counted_speedup)).psnr
