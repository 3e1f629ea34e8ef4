"""Where each pipeline keeps a request's sigmas, latents and prediction under step execution."""

import weakref
from typing import Any

from torch import Tensor

from dbcache.adapters.schedulers import Schedule
from dbcache.forecast.path import Path
from dbcache.integrations.vllm_omni.settings import guidance_of
from dbcache.stepcache.loop import Loop


class SchedulerSteps:
    """A request with a diffusers scheduler of its own. `state` is the stack's record of the request."""

    def schedule(self, state: Any) -> Schedule:
        scheduler = weakref.ref(state.scheduler)
        return Schedule(state.total_steps, scheduler, guidance=self.guidance(state), guided=state.do_true_cfg)

    def guidance(self, state: Any) -> dict[str, float]:
        return guidance_of(state.sampling)

    def loop(self, state: Any) -> Loop | None:
        """What is known of the loop, where no scheduler tells it."""
        return None

    def latents(self, state: Any) -> dict[str, Tensor]:
        """One for each stream, with a batch axis."""
        return {"latents": state.latents}

    def take_outputs(self, state: Any, prediction: Tensor) -> list[Tensor]:
        """Each stream's v, in the shape of its latent. `prediction` is the request's part of the batch's."""
        return [prediction]

    def give_outputs(self, state: Any, outputs: list[Tensor]) -> Tensor:
        """The reverse of `take_outputs`."""
        return outputs[0]


class QwenImageSteps(SchedulerSteps):
    def guidance(self, state: Any) -> dict[str, float]:
        return {"true_cfg_scale": state.sampling.true_cfg_scale or 4.0} if state.do_true_cfg else {}


class SigmaSteps(SchedulerSteps):
    """A request that takes Euler steps, on rows of tokens with no batch axis."""

    def schedule(self, state: Any) -> Schedule:
        return Schedule(state.total_steps)


class BagelSteps(SigmaSteps):
    def loop(self, state: Any) -> Loop:
        sigmas = state.timesteps.tolist()
        given = state.extra["bagel_gen_params"]
        scales = {"cfg_text_scale": given.cfg_text_scale, "cfg_img_scale": given.cfg_img_scale}
        low, high = given.cfg_interval
        guided = [state.do_true_cfg and low < sigma <= high for sigma in sigmas]
        jumps = [step for step in range(1, len(guided)) if guided[step] != guided[step - 1]]
        return Loop((Path.euler([*sigmas, 0]),), jumps=jumps, guided=state.do_true_cfg, guidance=scales)

    def latents(self, state: Any) -> dict[str, Tensor]:
        return {"latents": state.latents[None]}

    def take_outputs(self, state: Any, prediction: Tensor) -> list[Tensor]:
        return [prediction[None]]

    def give_outputs(self, state: Any, outputs: list[Tensor]) -> Tensor:
        return outputs[0][0]


class MiniMaxH3Steps(SigmaSteps):
    """Its model predicts -v. The audio's latent and prediction travel in the request's `extra`."""

    def loop(self, state: Any) -> Loop:
        return Loop(tuple(Path.euler(state.extra[f"minimax_h3_sigmas_{name}"]) for name in ("video", "audio")))

    def latents(self, state: Any) -> dict[str, Tensor]:
        return {"latents": state.latents[None], "audio": state.extra["minimax_h3_audio_rows"][None]}

    def take_outputs(self, state: Any, prediction: Tensor) -> list[Tensor]:
        return [prediction[None], state.extra["minimax_h3_audio_noise_pred"][None]]

    def give_outputs(self, state: Any, outputs: list[Tensor]) -> Tensor:
        video, audio = outputs
        state.extra["minimax_h3_audio_noise_pred"] = audio[0]
        return video[0]
