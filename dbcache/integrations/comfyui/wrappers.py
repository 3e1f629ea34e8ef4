"""Where the node meets ComfyUI. A model call is taken at the outermost seam beneath guidance that it passes.

Parameters have ComfyUI's own names, since an earlier wrapper may pass them by keyword.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.replay import outside_replay
from dbcache.config import DBCacheConfig
from dbcache.hooks import bound
from dbcache.integrations.comfyui.caches import refuse_other_caches
from dbcache.integrations.comfyui.conds import active_conds, describe_cond, describe_patches
from dbcache.integrations.comfyui.follower import Evaluation
from dbcache.integrations.comfyui.job import Callback, Job
from dbcache.integrations.comfyui.report import Report
from dbcache.integrations.comfyui.run import Run
from dbcache.integrations.comfyui.sampling import Sampling
from dbcache.stepcache.recording import Recording

KEY = "dbcache"

_current = ContextVar[Run | None]("dbcache_comfyui_run", default=None)


def patched(model: Any, on_sampling: Callable[[Sampling], Tensor]) -> Any:
    """A copy of the model whose samplers are run by `on_sampling`."""
    refuse_other_caches(model)

    def around_sampler(
        executor: Any,
        model_wrap: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: Callback | None,
        noise: Tensor,
        latent_image: Tensor | None = None,
        denoise_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        refuse_other_caches(model_wrap.model_patcher, but=KEY)  # one may have been added after this node

        def sample(config: DBCacheConfig, recording: Recording | None) -> tuple[Tensor, Report]:
            options = dict(extra_args["model_options"])
            if options.get("context_handler") is not None:
                options["context_handler"] = _WholeContext(options["context_handler"])
            own_sigmas = sigmas if recording is None else sigmas.clone()  # some samplers write to them
            job = Job(executor.class_obj, model_wrap, own_sigmas, options, noise, latent_image, denoise_mask)
            run = Run(job, config, recording)

            def on_progress(step: int, x0: Tensor, *rest: Any, **more: Any) -> Any:
                shown = run.on_progress(step, x0)
                return None if callback is None else callback(step, shown, *rest, **more)

            extra = extra_args | {"model_options": options}
            try:
                with bound(_current, run), _marking_calls(model_wrap):
                    result = executor(
                        model_wrap, own_sigmas, extra, on_progress, noise, latent_image, denoise_mask, *args, **kwargs
                    )
                run.finish()
            finally:
                run.close()
            return result, run.report

        return on_sampling(Sampling(sample, model_wrap, sigmas))

    wrappers = importlib.import_module("comfy.patcher_extension").WrappersMP
    model = model.clone()
    model.add_wrapper_with_key(wrappers.SAMPLER_SAMPLE, KEY, around_sampler)
    model.add_wrapper_with_key(wrappers.CALC_COND_BATCH, KEY, _around_conds)
    model.add_wrapper_with_key(wrappers.APPLY_MODEL, KEY, _around_model)
    return model


@contextmanager
def _marking_calls(guider: Any) -> Iterator[None]:
    """Not every guider runs ComfyUI's PREDICT_NOISE wrappers, so its class gives way to a subclass for the run."""
    own = type(guider)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = _current.get()  # a class is freed late, so it must not hold the run
        with nullcontext() if run is None else run.guider_call(args[1] if len(args) > 1 else kwargs.get("timestep")):
            return own.__call__(self, *args, **kwargs)

    guider.__class__ = type(own.__name__, (own,), {"__call__": call, "__slots__": ()})
    try:
        yield
    finally:
        guider.__class__ = own


class _WholeContext:
    """Context windows may move from step to step, so their blend is forecast, and not each window."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_handler"), name)

    def execute(self, calc_cond_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return _around_conds(lambda *given: self._handler.execute(calc_cond_batch, *given), *args, **kwargs)


def _around_conds(
    executor: Any, model: Any, conds: Any, x_in: Tensor, timestep: Tensor, model_options: dict[str, Any]
) -> Any:
    run = _current.get()
    if run is None or run.is_in_call:
        return executor(model, conds, x_in, timestep, model_options)
    sigma = timestep.flatten()[0].cpu()
    active = [active_conds(each, sigma) for each in conds]
    places = [place for place, each in enumerate(active) if each]
    if not places:
        return executor(model, conds, x_in, timestep, model_options)
    for cond in (cond for each in active for cond in each if cond.get("hooks") is not None):
        # A hook's keyframes count the steps, so they must see the skipped ones too.
        model.current_patcher.prepare_hook_patches_current_keyframe(timestep, cond["hooks"], model_options)

    results: dict[int, Tensor] = {}

    def compute() -> list[Tensor]:
        results.update(enumerate(executor(model, conds, x_in, timestep, model_options)))
        return [results[place] for place in places]

    patches = describe_patches(model_options.get("transformer_options", {}))
    conditioning = {place: [describe_cond(cond, sigma) for cond in active[place]] for place in places}
    with outside_replay():
        outputs = run.on_model_call(Evaluation(model, x_in, float(sigma), patches, conditioning, compute))
    results.update(zip(places, outputs, strict=True))
    return [results[place] if place in results else torch.zeros_like(x_in) for place in range(len(conds))]


def _around_model(executor: Any, x: Tensor, t: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes the calls of nodes that batch the conds themselves."""
    run = _current.get()
    if run is None:
        return executor(x, t, *args, **kwargs)
    model = executor.class_obj

    def compute() -> list[Tensor]:
        run.watch.on_model_run(model)
        return [executor(x, t, *args, **kwargs)]

    if run.is_in_call:
        return compute()[0]
    given = dict(zip(("c_concat", "c_crossattn", "control", "transformer_options"), args, strict=False)) | kwargs
    patches = describe_patches(given.pop("transformer_options", {}))
    with outside_replay():
        return run.on_model_call(Evaluation(model, x, float(t.flatten()[0]), patches, {0: given}, compute))[0]
