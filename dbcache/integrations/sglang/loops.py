"""Reading one run of each of SGLang's denoising loops: its models, its sigmas, and what it changes.

Each reader takes a `LoopCall`, and may replace its arguments. table.py says which stage has which loop.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.engine.entry import Entry
from dbcache.integrations import common
from dbcache.integrations.sglang.stages import find, process_group, valid_tokens

OWN_STAGES = "pipelines_core.stages.model_specific_stages."
H3_TOKENS = OWN_STAGES + "minimax_h3.packed_tokens"
_POLICY = "a pi-Flow model predicts a whole policy for each of its few steps, which cannot be forecast"
_REFINES = "it only refines, in a few distilled steps"


class LoopCall(NamedTuple):
    """A call of the function that holds the loop."""

    stage: Any
    batch: Any
    arguments: dict[str, Any]  # by name
    skips_blocks: bool  # whether the threshold rule is in force


@dataclass(frozen=True)
class Loop:
    """One run of a loop.

    Attributes:
        target: What `enable_cache` takes: a list of models, or a pipeline of diffusers.
        request: The arguments of `cache.request`. A pipeline of diffusers needs none.
        changes: The objects that the loop changes, each with the names of those attributes. They are put back
            before the loop is run again, as for a calibration.
        patches: Attributes to replace while the loop runs, each as its owner, its name and its value.
        publish: Takes the loop's result and a copy of the batch, and leaves that as the stage would at its end.
        makes_whole_result: False if the result is only a part of what the next stages need, such as a tile.
        valid_tokens: How many of this rank's tokens are not padding, if some are.
        computes_every_step: Why no step of this loop should be skipped. Its blocks still may be.
    """

    target: Any
    request: Mapping[str, Any] | None
    changes: Sequence[tuple[Any, Sequence[str]]] = ()
    patches: Sequence[tuple[Any, str, Any]] = ()
    publish: Callable[[Any, Any], None] = lambda result, batch: None
    makes_whole_result: bool = True
    valid_tokens: int | None = None
    computes_every_step: str | None = None


class Predictions:
    """For a loop that does not give its model a plain latent and timestep. It shows the cache those."""

    @property
    def entry(self) -> Entry:
        return Entry(self, ("predict",))

    def predict(self, run: Callable[[], Any], **shown: Any) -> Any:
        """`shown` has the latent of each of `run`'s outputs, the timestep, and the conditioning."""
        return run()


def shared(call: LoopCall) -> Loop:
    """The loop of most pipelines, in `DenoisingStage`."""
    context = call.arguments["ctx"]
    ranks = process_group("sp")
    is_second_stage = call.batch.extra.get("ltx2_phase") == "stage2"
    # Unless it is marked as cached, MOSS-Image gets both guidance branches from one call, as two outputs for one
    # latent. That path needs a GPU, and has not run with the step cache.
    pairs_branches = type(call.stage).__name__ == "MOSSImageDenoisingStage"

    def publish(_: Any, batch: Any) -> None:
        finished = copy.copy(context)
        finished.latents = context.latents.clone()
        finished.is_warmup = True  # so that SGLang neither logs it nor frees the model
        call.stage._finalize_denoising_loop(finished, batch, call.stage.server_args)

    return Loop(
        target=common.experts_of(call.stage),
        request={"scheduler": context.scheduler, "boundary": context.boundary_timestep, "guidance": _guidance(call)},
        changes=[(context, list(context.to_kwargs()))],
        patches=[(call.stage, "_cache_dit_enabled", True)] if pairs_branches else [],
        publish=publish,
        valid_tokens=valid_tokens(call.stage.transformer, call.batch, ranks.rank(), ranks.size()),
        computes_every_step=_REFINES if is_second_stage else None,
    )


def minimax_h3(call: LoopCall) -> Loop:
    """The video's rows and the audio's lie among others in two buffers, and each has sigmas of its own."""
    arguments = call.arguments
    sigmas = [arguments[name] for name in ("sigmas_video", "sigmas_audio", "sigmas") if name in arguments]
    steps = len(sigmas[0]) - 1
    reference_rows = getattr(arguments["positive"], "audio_target_start", 0)
    forward = arguments["model_forward"]
    predictions = Predictions()

    def run(model: Any, given: dict[str, Any], step: int) -> tuple[Tensor, Tensor]:
        video, audio = forward(model, given, step)
        audio[:reference_rows] = 0  # the loop leaves these rows where they are
        return video[None], audio[None]

    def predict(model: Any, given: dict[str, Any], step: int) -> tuple[Tensor, Tensor]:
        video, audio = predictions.predict(
            functools.partial(run, model, given, step),
            x=given["x"][:, given["img_pos_for_infer_output_info"]["position_ids"]],
            audio_x=given["audio_x"][:, given["audio_pos_info"]["position_ids"]],
            timestep=float(sigmas[0][step]),
            # pi-H3 makes its pixels within the last call. A call of another kind is never skipped.
            makes_pixels=call.stage.dwd_output and step == steps - 1 and not call.skips_blocks,
        )
        return video[0], audio[0]

    arguments["model_forward"] = predict
    return Loop([arguments["model"]], {"sigmas": sigmas, "entry": predictions.entry}, publish=_publish_h3)


def _publish_h3(result: Any, batch: Any) -> None:
    """The generated rows come after those of the keyframes and the references."""
    tokens = find(H3_TOKENS)
    video, audio = result if isinstance(result, tuple) else (result, None)
    _, channels, frames, height, width = batch.raw_latent_shape
    grid = (frames, height // 2, width // 2)
    batch.latents = tokens.minimax_h3_unpatchify_video_tokens(
        video[-math.prod(grid) :], latent_shape=(*grid, channels), patch_size=(1, 2, 2)
    )
    if audio is not None:
        rows = 2 * batch.raw_audio_latent_shape[-1]
        batch.audio_latents = tokens.minimax_h3_unpack_audio_tokens(audio[-rows:], audio_t=rows, audio_channel=2)


def flux3(call: LoopCall) -> Loop:
    """The rows of all samples lie in one matrix. If both guidance branches are in it, each has one half."""
    arguments = call.arguments
    sigmas = arguments["schedule"].tolist()
    guidance = arguments.get("guidance")
    branches = 1 if guidance is None or arguments.get("sequential_cfg") else 2
    model = arguments["dit"]
    predictions = Predictions()

    def predict(packed: Any) -> dict[str, Tensor]:
        step = find("managers.forward_context:get_forward_context")().current_timestep
        v = predictions.predict(
            lambda: model(packed=packed)["image"].unflatten(0, (branches, -1)),
            x=packed.data["image"].unflatten(0, (branches, -1)),
            timestep=sigmas[step],
            conditioning={mode: rows for mode, rows in packed.data.items() if mode != "image"},
        )
        return {"image": v.flatten(0, 1)}

    arguments["dit"] = predict
    return Loop(
        target=[call.stage.transformer],
        request={"sigmas": sigmas, "guidance": guidance, "entry": predictions.entry},
        changes=[(arguments["packed"], ["data"])],
        publish=_publish_flux3,
    )


def _publish_flux3(rows: Tensor, batch: Any) -> None:
    """Only the first picture."""
    flux3 = find(OWN_STAGES + "flux3_image")
    batch.latent_ids = flux3.latent_ids(*flux3.latent_shape(batch.height, batch.width), rows.device)
    batch.latents = rows[: len(batch.latent_ids)]


def kandinsky6(call: LoopCall) -> Loop:
    """A scheduler steps the video, and the audio takes Euler's steps over the same sigmas."""
    scheduler = call.batch.scheduler
    return Loop(
        target=[call.stage.transformer],
        request={"scheduler": scheduler, "guidance": _guidance(call)},
        changes=[(call.batch, ["latents", "audio_latents"]), (scheduler, ["_step_index"])],
        computes_every_step=_POLICY if getattr(scheduler, "is_piflow", False) else None,
    )


def kandinsky6_tiles(call: LoopCall) -> Loop:
    """Super-resolution runs this loop once for each batch of tiles."""
    return Loop(
        target=[call.arguments["dit"]],
        request={"scheduler": call.arguments["scheduler"]},
        publish=lambda tiles, batch: setattr(batch, "latents", tiles),
        makes_whole_result=False,
        computes_every_step=_POLICY if call.arguments["spec"].is_piflow else None,
    )


def hunyuan_image3(call: LoopCall) -> Loop:
    stage = call.stage
    request = {"scheduler": stage._scheduler, "guidance": call.batch.guidance_scale}
    if call.skips_blocks:  # through the list of blocks that SGLang makes for cache-dit
        blocks = find("models.dits.hunyuan_image3:Hi3CacheBlockAdapter")(stage.ar_model.model)
        return Loop([blocks], request, patches=[(stage, "_cache_dit_adapter", blocks)])
    step = _DeferredBackbone(stage)
    return Loop([stage.ar_model.model], request | {"entry": step.predictions.entry}, patches=step.patches())


class _DeferredBackbone:
    """HunyuanImage 3's loop embeds the latent, calls the backbone for each branch, and projects the results to v.

    Only the three together are a call of a flow model. So the backbone's calls wait until the projection is due.
    """

    def __init__(self, stage: Any) -> None:
        self.predictions = Predictions()
        self._stage = stage
        self._embed = stage._instantiate_vae_tokens_first_step
        self._backbone = stage._backbone_forward
        self._project = stage._extract_diffusion_pred
        self._latent: Tensor | None = None
        self._waiting: list[Callable[[], Tensor]] = []

    def patches(self) -> list[tuple[Any, str, Any]]:
        return [
            (self._stage, "_instantiate_vae_tokens_first_step", self._note_latent),
            (self._stage, "_backbone_forward", self._defer),
            (self._stage, "_extract_diffusion_pred", self._predict),
        ]

    def _note_latent(self, tokens: Tensor, latent: Tensor, *args: Any) -> Any:
        self._latent = latent
        self._waiting = []
        return self._embed(tokens, latent, *args)

    def _defer(self, image_tokens: int, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._waiting.append(functools.partial(self._backbone, image_tokens, tokens, *args, **kwargs))
        return tokens[:, :0]  # the loop only joins the results, and hands them to `_predict`

    def _predict(self, _: Tensor, timestep: Tensor, *args: Any) -> Any:
        def run() -> Any:
            return self._project(torch.cat([backbone() for backbone in self._waiting]), timestep, *args)

        return self.predictions.predict(run, x=self._latent, timestep=timestep)


def diffusers(call: LoopCall) -> Loop:
    """With `--backend diffusers`, a pipeline of that library runs."""
    return Loop(target=call.stage.diffusers_pipe, request=None)


def _guidance(call: LoopCall) -> dict[str, float]:
    """Under diffusers' names, so that a profile made there fits."""
    batch = call.batch
    config = call.arguments["server_args"].pipeline_config
    is_guided = batch.do_classifier_free_guidance
    scale = config.get_classifier_free_guidance_scale(batch, batch.guidance_scale) if is_guided else 1.0
    if config.should_use_guidance and getattr(config.dit_config.arch_config, "guidance_embeds", False):
        return {"guidance_scale": config.embedded_cfg_scale, "true_cfg_scale": scale}
    if is_guided and batch.guidance_scale_2 not in (None, batch.guidance_scale):
        return {"guidance_scale": scale, "guidance_scale_2": batch.guidance_scale_2}
    return {"guidance_scale": scale}
