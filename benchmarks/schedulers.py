"""`speedup=` against plain reuse of the same steps, under each kind of scheduler, for the table in docs/speedup.md.

python -m benchmarks.schedulers
"""

from functools import partial
from statistics import mean

import diffusers

from benchmarks.ablation import Reuse
from benchmarks.pages import DOCS, markdown, rewrite
from benchmarks.suite import EVALUATION, FIRST_SEED, SUBJECTS
from dbcache import DBCacheConfig
from dbcache.api import target_of
from dbcache.bench.metrics import psnr
from dbcache.calibration import run_with
from dbcache.engine.steering import Steering

SPEEDUPS = (2, 4)
PROMPTS = EVALUATION[:4]
SWITCH_LEVEL = 0.875  # of the bundled experts

EULER = partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=5.0)
DPM = partial(diffusers.DPMSolverMultistepScheduler, timestep_spacing="trailing")
FLOW_DPM = partial(DPM, prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)
BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
DDIM = partial(diffusers.DDIMScheduler, **BETAS, timestep_spacing="trailing", clip_sample=False)
SCHEDULERS = {
    "Euler, flow": EULER,
    "Heun, flow": partial(diffusers.FlowMatchHeunDiscreteScheduler, shift=5.0),
    "DPM-Solver, flow": FLOW_DPM,
    "DPM-Solver, noise": partial(DPM, **BETAS),
    "DDIM, noise": DDIM,
    "DDIM, v": partial(DDIM, prediction_type="v_prediction"),
    "DDIM, noise, clipping": partial(DDIM, clip_sample=True),
    "DPM-Solver SDE, flow": partial(FLOW_DPM, algorithm_type="sde-dpmsolver++"),
    "DDPM, noise": partial(diffusers.DDPMScheduler, **BETAS, timestep_spacing="trailing", clip_sample=False),
    "Euler, flow, stochastic": partial(EULER, stochastic_sampling=True),
}


def predict_as(pipe, scheduler):
    """Make the flow experts predict noise or v. The change is exact, and lies inside the model's call."""
    signal, noise = scheduler.alphas_cumprod.sqrt(), (1 - scheduler.alphas_cumprod).sqrt()
    level = noise / (signal + noise)
    pipe.register_to_config(boundary_ratio=float((level < SWITCH_LEVEL).float().mean()))

    def converted(forward, hidden_states, timestep, **others):
        t = timestep[0]
        sample = hidden_states / (signal[t] + noise[t])
        flow = forward(sample, timestep=1000 * level[timestep], **others)[0]
        clean, gaussian = sample - level[t] * flow, sample + (1 - level[t]) * flow
        is_v = scheduler.config.prediction_type == "v_prediction"
        return (signal[t] * gaussian - noise[t] * clean if is_v else gaussian,)

    for model in (pipe.transformer, pipe.transformer_2):
        model.forward = partial(converted, model.forward)


def measure(subject, scheduler):
    """For each speedup, the mean PSNR of plain reuse and of `speedup=`."""
    pipe = subject.model.load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    pipe.scheduler = scheduler
    if not hasattr(scheduler, "set_begin_index"):  # Wan's pipeline asks for these two, and DDIM has neither
        scheduler.set_begin_index, scheduler.sigmas = lambda _: None, scheduler.alphas_cumprod
    if scheduler.config.get("prediction_type") in ("epsilon", "v_prediction"):
        predict_as(pipe, scheduler)
    steps = {"num_inference_steps": 20} if scheduler.order == 2 else {}
    calls = [call | steps | {"output_type": "np"} for call in subject.calls(PROMPTS, FIRST_SEED)]

    def clips(speedup, steering):
        config = DBCacheConfig(speedup=speedup)
        return [run_with(target_of(pipe), call, config, steering, seed)[0][0] for seed, call in enumerate(calls)]

    uncached = clips(1, Steering)
    return {s: [mean(map(psnr, uncached, clips(s, steering))) for steering in (Reuse, Steering)] for s in SPEEDUPS}


def main():
    table = []
    for name, make in SCHEDULERS.items():
        table.append({"Scheduler, prediction": name})
        for subject in (SUBJECTS["wan-unguided"], SUBJECTS["wan"]):
            for speedup, (reuse, ours) in measure(subject, make()).items():
                table[-1][f"{subject.title}, {speedup}x"] = f"{reuse:.1f} → {ours:.1f}"
        print(*table[-1].values(), sep=" | ", flush=True)
    rewrite(DOCS / "speedup.md", {"schedulers": markdown(table)})


if __name__ == "__main__":
    main()
