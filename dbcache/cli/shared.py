"""The options that `bench` and `calibrate` share, written once as the fields of a class."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from dbcache.bench.floor import Floor
from dbcache.bench.lora import Lora
from dbcache.cli import options
from dbcache.cli.columns import check_columns
from dbcache.cli.prompts import read_prompts


@dataclass(frozen=True)
class SharedOptions:
    model: options.Model = None
    min_psnr: options.MinPsnr = None
    min_ssim: options.MinSsim = None
    max_perceptual: options.MaxPerceptual = None
    prompts: options.Prompts = None
    image: options.Image = None
    steps: options.Steps = None
    size: options.Size = None
    frames: options.Frames = None
    arguments: options.Arguments = None
    pipeline: options.Pipeline = None
    lora: options.Loras = None
    dtype: options.Dtype = None
    device: options.Device = None
    offload: options.Offload = None
    compile: options.Compile = False
    ulysses: options.Ulysses = 1


class Workload:
    """The model and the requests that the options name. Making it checks all that can be checked without torch."""

    def __init__(self, given: SharedOptions) -> None:
        self.given = given
        self.floor = Floor(psnr=given.min_psnr, ssim=given.min_ssim, perceptual=given.max_perceptual)
        self.rows = read_prompts(given.prompts) if given.prompts else []
        self._arguments = options.read_arguments(given.steps, given.size, given.frames, given.image, given.arguments)
        self._loras = [Lora.parse(text) for text in given.lora or ()]
        if given.image and self.rows and all("image" in row for row in self.rows):
            raise ValueError(f"{given.prompts} gives each prompt an image: leave out --image")

    def load_pipeline(self) -> Any:
        from dbcache.bench.pipelines import load_pipeline

        given = self.given
        return load_pipeline(
            given.model,
            pipeline=given.pipeline,
            dtype=given.dtype,
            device=given.device,
            offload=given.offload,
            compile=given.compile,
            ulysses=given.ulysses,
            loras=self._loras,
        )

    def requests_for(self, pipe: Any) -> list[dict[str, Any]]:
        """Each prompt's arguments, and its `seed` if it has one. A cell of the table comes before an option."""
        from dbcache.bench.pipelines import default_prompts, usual_steps

        rows = check_columns(self.rows, pipe, self.given.prompts) or default_prompts(self.given.model, pipe)
        return [usual_steps(pipe) | self._arguments | row for row in rows]


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """For typer, the shared options take the place of the command's first parameter, which gets their `Workload`."""
    names = [field.name for field in fields(SharedOptions)]
    _, *own = inspect.signature(command).parameters.values()
    model, *shared = inspect.signature(SharedOptions).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = SharedOptions(**{name: values.pop(name) for name in names})
        command(Workload(given), **values)

    run.__signature__ = inspect.Signature([model, *own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | get_type_hints(SharedOptions, include_extras=True)
    return run
