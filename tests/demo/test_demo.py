"""The two trained models, their training script, and `dbcache demo`."""

import inspect
import os
import re
import subprocess
import sys

import accelerate
import numpy as np
import pytest
import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from PIL import Image

from dbcache import demo
from dbcache.demo.parts import load_transformer
from dbcache.demo.pipeline import WEIGHTS
from dbcache.demo.vocabulary import VOCABULARY
from subjects import flux_model
from tests.support import slow
from training import scenes, train
from training.differences import first_block_differences

COLOURS = dict(zip(VOCABULARY["colours"], np.array(scenes.COLOURS), strict=True))
BACKDROPS = dict(zip(VOCABULARY["backdrops"], np.add(scenes.DARK, scenes.LIGHT) / 2, strict=True))
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # rows, columns


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="module")
def wan():
    return quiet(demo.load_pipeline())


@pytest.fixture(scope="module")
def flux():
    return quiet(flux_model.load_pipeline())


def read_picture(frame):
    """The commonest paint, the centre of its pixels, and the nearest backdrop."""
    painted = {name: np.linalg.norm(frame - rgb, axis=-1) < 0.25 for name, rgb in COLOURS.items()}
    colour = max(painted, key=lambda name: painted[name].sum())
    assert 30 < painted[colour].sum() < 300
    rest = np.median(frame[~painted[colour]], axis=0)
    backdrop = min(BACKDROPS, key=lambda name: np.linalg.norm(rest - BACKDROPS[name]))
    return colour, np.argwhere(painted[colour]).mean(0), backdrop


@pytest.mark.parametrize("prompt", [*demo.PROMPTS[:2], *map(slow, demo.PROMPTS[2:6])])
def test_a_clip_shows_the_prompts_colour_motion_and_backdrop(wan, prompt):
    _, colour, _, _, motion, _, backdrop = prompt.split()
    clip = wan(prompt, num_inference_steps=12, generator=seeded()).frames[0]
    colours, centres, backdrops = zip(*map(read_picture, clip), strict=True)
    assert (set(colours), set(backdrops)) == ({colour}, {backdrop})
    assert (np.diff(centres, axis=0) @ DIRECTIONS[motion] > 3).all()


@pytest.mark.parametrize(
    "guidance",
    [
        pytest.param({}, marks=pytest.mark.xfail(strict=True, reason="briefly trained: unguided shapes can be specks")),
        {"true_cfg_scale": 3.0, "negative_prompt": ""},
    ],
)
def test_a_flux_image_shows_the_prompts_colour_and_backdrop(flux, guidance):
    prompts = list(flux_model.PROMPTS[:4])
    if guidance:
        guidance = guidance | {"negative_prompt": [""] * len(prompts)}
    images = flux(prompts, generator=seeded(), output_type="np", **guidance).images
    seen = [(colour, backdrop) for colour, _, backdrop in map(read_picture, images)]
    assert seen == [(prompt.split()[1], prompt.split()[-1]) for prompt in prompts]


def test_the_weights_are_small_and_the_experts_differ(wan):
    assert 0 < sum(path.stat().st_size for path in WEIGHTS.iterdir()) <= 8_000_000
    assert flux_model.WEIGHTS.stat().st_size <= 6_000_000
    assert len(wan.transformer.blocks) == len(wan.transformer_2.blocks) >= 12
    assert not torch.equal(wan.transformer.proj_out.weight, wan.transformer_2.proj_out.weight)


def test_the_first_block_changes_about_as_slowly_as_wan22s(wan):
    for differences in first_block_differences(wan, demo.PROMPTS[:1], branches=2).values():
        assert differences.size >= 15  # each expert has a good part of the steps
        assert 0.02 < np.median(differences) < 0.1
        assert differences.max() < 0.3


def test_the_signature_shows_the_defaults_that_apply(wan):
    defaults = {name: each.default for name, each in inspect.signature(wan.__call__).parameters.items()}
    frames = wan(demo.PROMPTS[0], num_inference_steps=1).frames
    assert frames.shape == (1, defaults["num_frames"], defaults["height"], defaults["width"], 3)
    assert defaults["num_inference_steps"] == 40


def test_batches_latents_and_output_types_agree(wan):
    latents = torch.randn(2, 3, 5, 32, 48, generator=seeded())
    call = {"num_inference_steps": 2, "num_frames": 5, "width": 48, "negative_prompt": "blue"}
    batch = wan(list(demo.PROMPTS[:2]), generator=seeded(), output_type="latent", **call).frames
    alone = wan(demo.PROMPTS[1], latents=latents[1:], output_type="pt", **call).frames
    torch.testing.assert_close(alone[0], (batch[1].transpose(0, 1) / 2 + 0.5).clamp(0, 1), atol=1e-3, rtol=0)


def test_the_pipeline_runs_in_bfloat16():
    pipe = quiet(demo.load_pipeline()).to(torch.bfloat16)
    frames = pipe(demo.PROMPTS[0], num_inference_steps=2, output_type="pt").frames
    assert frames.dtype == pipe.text_encoder.dtype == torch.bfloat16
    assert frames.isfinite().all()


@pytest.mark.parametrize("model", [demo, flux_model])
def test_offloading_changes_nothing(model):
    pipe = quiet(model.load_pipeline())
    call = {"num_inference_steps": 2, "output_type": "pt"}
    expected = pipe(model.PROMPTS[0], generator=seeded(), **call)[0]
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            accelerate.cpu_offload(part, torch.device("cpu"))
    torch.testing.assert_close(pipe(model.PROMPTS[0], generator=seeded(), **call)[0], expected)


def test_an_unknown_word_lists_the_vocabulary(wan, flux):
    with pytest.raises(ValueError, match=r"'cat'.*red, yellow.*circle.*left.*grass"):
        wan("A red cat.")
    with pytest.raises(ValueError, match="'blurry'"):
        wan(demo.PROMPTS[0], negative_prompt="blurry")
    with pytest.raises(ValueError, match="'left'"):
        flux(demo.PROMPTS[0])


@pytest.mark.parametrize(
    ("model", "model_class", "files"),
    [("wan", WanTransformer3DModel, 2), ("flux", FluxTransformer2DModel, 1)],
)
def test_training_writes_weights_with_no_fast_sinusoids(model, model_class, files, tmp_path, monkeypatch):
    options = ["--minutes=0.01", "--batch=1", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", ["train", model, str(tmp_path), *options])
    train.main()
    paths = list(tmp_path.iterdir())
    assert len(paths) == files
    weights = load_transformer(model_class, paths[0]).state_dict()
    assert weights["proj_out.weight"].any()  # it starts at zero
    (sinusoids,) = (w for name, w in weights.items() if re.search(r"time\w*_embedder.linear_1.weight", name))
    fast, slow = sinusoids.unflatten(1, (2, 2, -1)).unbind(2)
    assert not fast.any()
    assert slow.any()


def run_demo(folder, *arguments, **variables):
    command = [sys.executable, "-m", "dbcache", "demo", *arguments]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "empty")} | variables
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)


def test_the_demo_skips_most_blocks_and_writes_both_clips(tmp_path):
    done = run_demo(tmp_path, "--prompt", "A blue ring moving up on sand.", "--out", "new/folder")
    assert (done.returncode, done.stderr) == (0, "")
    run, total = map(int, re.search(r"(\d+) of (\d+) blocks", done.stdout).groups())
    assert total == 40 * 2 * 12
    assert f"{demo.PRETRAINED} could not be downloaded" in done.stdout
    assert run < total / 2
    assert 20 < float(re.search(r"PSNR ([\d.]+) dB", done.stdout)[1]) < 100
    with Image.open(tmp_path / "new/folder/demo.gif") as gif:
        assert gif.n_frames == 3
        page = np.asarray(gif.convert("RGB")) / 255
    for part in np.array_split(page, 2, axis=1):
        assert (np.linalg.norm(part - COLOURS["blue"], axis=-1) < 0.25).sum() > 2000


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--prompt", "a cat"], {}, "unknown word 'cat'"),
        (["--prompt", " "], {}, "nothing to draw"),
        (["--prompt", "red " * 9], {}, "at most 8"),
        (["--out", "file/folder"], {}, "--out"),
        ([], {"DBCACHE_THRESHOLD": "much"}, "DBCACHE_THRESHOLD"),
    ],
)
def test_bad_input_is_one_line_before_any_work(tmp_path, arguments, variables, message):
    (tmp_path / "file").touch()
    done = run_demo(tmp_path, *arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
