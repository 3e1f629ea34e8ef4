"""`dbcache demo`: a clip from the bundled model and pictures from a pretrained one, without the cache and with it."""

import time
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress
from typer import Option

from dbcache.cli.options import make_folder
from dbcache.config import DBCacheConfig
from dbcache.demo import PRETRAINED, PROMPTS
from dbcache.demo.vocabulary import VOCABULARY, word_ids

STEPS = 40
PICTURES = 2
PICTURE_STEPS = 50
WORDS = " ".join(f"{name.capitalize()}: {', '.join(words)}." for name, words in VOCABULARY.items())


def demo(
    prompt: Annotated[str, Option(help=WORDS)] = PROMPTS[0],
    out: Annotated[Path, Option(help="The folder for demo.gif and pretrained.gif.")] = Path("dbcache-demo"),
) -> None:
    """Generate without and with the cache, on the bundled model and on a small pretrained one, and compare."""
    if not word_ids(prompt):
        raise ValueError(f"--prompt names nothing to draw: try {PROMPTS[0]!r}")
    given = DBCacheConfig.from_env()
    configs = {
        "speedup=3": DBCacheConfig(speedup=3),
        "the default" if given == DBCacheConfig() else "your settings": given,
    }
    clips, pictures = (make_folder(out) / name for name in ("demo.gif", "pretrained.gif"))
    for gif in (clips, pictures):
        if gif.is_dir():
            raise ValueError(f"{gif} is a folder: choose another --out")

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        report = _compare(prompt, configs, clips, progress)
    print(report, flush=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(PRETRAINED, total=None)
        report = _compare_pretrained(pictures)
    print(f"\n{report}")


def _compare(prompt: str, configs: dict[str, DBCacheConfig], gif: Path, progress: Progress) -> str:
    """Run uncached and with each labelled config, write the GIF, and return the text to print."""
    loading = progress.add_task("loading", total=None)
    import torch
    from transformers.utils import logging

    torch.set_num_threads(1)  # the model is too small to gain from more, and on a busy machine they slow it tenfold
    logging.set_verbosity_error()  # silences a warning about image processors, which the demo does not use
    from dbcache import disable_cache, enable_cache
    from dbcache.bench.metrics import psnr
    from dbcache.demo import load_pipeline
    from dbcache.demo.gif import write_gif

    pipe = load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    for config in configs.values():  # settings that don't fit the model fail before any run
        enable_cache(pipe, config)
    enable_cache(pipe, DBCacheConfig(computed_steps=8))
    pipe(prompt, num_inference_steps=STEPS)  # a warm-up, which also measures the scheduler
    disable_cache(pipe)
    progress.remove_task(loading)

    reference, baseline = _generate(pipe, prompt, "uncached", progress)
    lines = [f'"{prompt}", {STEPS} steps on the CPU', "", f"uncached: {baseline:.2f} s"]
    clips = {f"uncached\n{baseline:.2f} s": reference}
    for label, config in configs.items():
        cache = enable_cache(pipe, config)
        clip, seconds = _generate(pipe, prompt, label, progress)
        speed = f"{seconds:.2f} s, {baseline / seconds:.2f}x wall-clock"
        quality = f"PSNR {psnr(reference, clip):.1f} dB"
        timeline = str(cache.stats) if cache.config.enabled else "the settings switch the cache off"
        lines += ["", f"{label}: {speed}, {quality}", timeline]
        clips[f"{label}\n{speed}\n{quality}"] = clip
    write_gif(gif, prompt, clips)
    return "\n".join([*lines, "", f"The clips, side by side: {gif}"])


def _compare_pretrained(gif: Path) -> str:
    """Run uncached, with a speedup and with as few steps, write the GIF, and return the text to print."""
    import diffusers
    import torch
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from dbcache import disable_cache, enable_cache
    from dbcache.bench.metrics import psnr
    from dbcache.demo.gif import write_gif

    disable_progress_bars()
    library: Any = diffusers
    library.logging.disable_progress_bar()
    library.logging.set_verbosity(library.logging.CRITICAL)
    try:
        pipe = library.DDIMPipeline.from_pretrained(PRETRAINED)
    except (OSError, ValueError) as error:
        return f"{PRETRAINED} could not be downloaded, so it is left out: {str(error).splitlines()[0]:.200}"
    pipe.set_progress_bar_config(disable=True)

    def generate(steps: int) -> tuple[Any, float]:
        generator = torch.Generator().manual_seed(0)
        start = time.perf_counter()
        return pipe(PICTURES, generator, num_inference_steps=steps, output_type="np")[0], time.perf_counter() - start

    generate(1)  # a warm-up
    reference, baseline = generate(PICTURE_STEPS)
    enable_cache(pipe, speedup=3)
    runs = {"speedup=3": generate(PICTURE_STEPS)}
    disable_cache(pipe)
    runs[f"{PICTURE_STEPS // 3} steps, uncached"] = generate(PICTURE_STEPS // 3)
    captioned = {f"uncached\n{baseline:.2f} s": reference}
    for label, (images, seconds) in runs.items():
        speed = f"{seconds:.2f} s, {baseline / seconds:.2f}x wall-clock"
        captioned[f"{label}\n{speed}\nPSNR {psnr(reference, images):.1f} dB"] = images
    title = f"{PRETRAINED}, {PICTURE_STEPS} steps of DDIM on the CPU"
    write_gif(gif, title, captioned, milliseconds=2000)
    lines = [caption.replace("\n", ": ", 1).replace("\n", ", ") for caption in captioned]
    return "\n".join([title, "", *lines, "", f"The pictures, side by side: {gif}"])


def _generate(pipe: Any, prompt: str, label: str, progress: Progress) -> tuple[Any, float]:
    import torch

    task = progress.add_task(label, total=STEPS)

    def advance(*_: Any) -> dict[str, Any]:
        progress.advance(task)
        return {}

    generator = torch.Generator().manual_seed(0)
    start = time.perf_counter()
    output = pipe(prompt, num_inference_steps=STEPS, generator=generator, callback_on_step_end=advance)
    return output.frames[0], time.perf_counter() - start
