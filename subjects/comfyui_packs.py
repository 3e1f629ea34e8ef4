"""What other people's samplers and guiders do in ComfyUI, written anew from their behaviour."""

from itertools import pairwise

import torch

from subjects.comfyui import comfy
from subjects.weights import noise


def evaluate(model, x, sigma, extra_args):
    """x0, and the slope of x."""
    x0 = model(x, sigma * x.new_ones(len(x)), **extra_args)
    return x0, (x - x0) / sigma


def runge_kutta(calls=lambda step: 1, told=lambda step: 1.0, reports="last", stop=None, **options):
    """Makes `calls(step)` calls in a step, each at `told(step)` times its sigma, and ends before the step `stop`.

    It reports its progress after a step's "first" call or its "last", or never. It drops the zeros that pad its sigmas.
    """

    def sample_runge_kutta(model, x, sigmas, extra_args, callback, disable, steps_to_run=None, start=0, **_):
        sigmas = sigmas[1:-1] if sigmas[0] == 0 else sigmas
        steps = list(enumerate(pairwise(sigmas)))[start:stop][:steps_to_run]
        for step, (sigma, after) in steps:
            count = calls(step) if after > 0 else 1
            for stage in range(count):
                # Each stage goes on with the slope of the one before, and the last lies in the step's middle.
                level = sigma + (after - sigma) / (count - stage + 1) if stage else sigma
                guess = x + (level - sigma) * slope if stage else x  # noqa: F821 (the stage before has set it)
                x0 = model(guess, told(step) * level * x.new_ones(len(x)), **extra_args)
                slope = (guess - x0) / level
                if stage == 0:
                    progress = {"i": step, "x": x, "denoised": x0}
                if (reports, stage) in (("first", 0), ("last", count - 1)):
                    callback(progress)
            x = x + (after - sigma) * slope
        return x

    return comfy.samplers.KSAMPLER(sample_runge_kutta, options)


def multistep(**options):
    """Adams and Bashforth's second order. Its first four steps take three calls each, to start it off."""

    def sample_multistep(model, x, sigmas, extra_args, callback, disable, **_):
        before = None
        for step, (sigma, after) in enumerate(pairwise(sigmas)):
            x0, slope = evaluate(model, x, sigma, extra_args)
            length = after - sigma
            if step < 4:
                _, middle = evaluate(model, x + length / 2 * slope, sigma + length / 2, extra_args)
                _, end = evaluate(model, x + length * (2 * middle - slope), after, extra_args)
                mean = (slope + 4 * middle + end) / 6
            else:
                mean = slope + (slope - before) * length / (2 * (sigma - sigmas[step - 1]))
            callback({"i": step, "x": x, "denoised": x0})
            x = x + length * mean
            before = slope
        return x

    return comfy.samplers.KSAMPLER(sample_multistep, options)


def misreporting(name, factor):
    """One of ComfyUI's samplers, whose model is told `factor(sigma)` times each sigma."""

    def sample_misreporting(model, x, sigmas, inner, **more):
        def told(x, sigma, **extra):
            return model(x, sigma * factor(float(sigma[0])), **extra)

        told.inner_model = model.inner_model
        return inner.sampler_function(told, x, sigmas, **more)

    return comfy.samplers.KSAMPLER(sample_misreporting, {"inner": comfy.samplers.ksampler(name)})


def resampling():
    """Euler's method, after noising x anew at each sigma from a first guess of x0."""

    def sample_resampling(model, x, sigmas, extra_args, callback, disable):
        for step, (sigma, after) in enumerate(pairwise(sigmas)):
            x = evaluate(model, x, sigma, extra_args)[0].lerp(noise(*x.shape, seed=100 + step), sigma)
            x = x + (after - sigma) * evaluate(model, x, sigma, extra_args)[1]
        return x

    return comfy.samplers.KSAMPLER(sample_resampling)


def tiling():
    """Euler's method, with a call for each half of the latent."""

    def sample_tiles(model, x, sigmas, extra_args, callback, disable):
        for sigma, after in pairwise(sigmas):
            x = x + (after - sigma) * torch.cat(
                [evaluate(model, tile, sigma, extra_args)[1] for tile in x.chunk(2, 3)], 3
            )
        return x

    return comfy.samplers.KSAMPLER(sample_tiles)


class DirectGuider(comfy.samplers.CFGGuider):
    """Passes by ComfyUI's PREDICT_NOISE wrappers."""

    def __call__(self, *args, **kwargs):
        return self.predict_noise(*args, **kwargs)


class PairGuider(comfy.samplers.CFGGuider):
    """Gives two predictions, for `of_pairs`."""

    def predict_noise(self, x, timestep, model_options, seed=None):
        conds = [self.conds["positive"], self.conds["negative"]]
        positive, negative = comfy.samplers.calc_cond_batch(self.inner_model, conds, x, timestep, model_options)
        return negative.lerp(positive, self.cfg), negative.lerp(positive, self.cfg + 2)


def of_pairs():
    """Euler's method on the mean of a guider's two predictions."""

    def sample_pairs(model, x, sigmas, **more):
        def mean(x, sigma, **extra):
            return sum(model(x, sigma, **extra)) / 2

        return comfy.k_diffusion.sampling.sample_euler(mean, x, sigmas, **more)

    return comfy.samplers.KSAMPLER(sample_pairs)


class SerialGuider(comfy.samplers.CFGGuider):
    """A call for each cond, with the negative one first."""

    def predict_noise(self, x, timestep, model_options, seed=None):
        negative, positive = (
            comfy.samplers.calc_cond_batch(self.inner_model, [self.conds[name]], x, timestep, model_options)[0]
            for name in ("negative", "positive")
        )
        return negative.lerp(positive, self.cfg)


class BatchingGuider(comfy.samplers.CFGGuider):
    """Calls the model itself, with both conds in one batch."""

    def predict_noise(self, x, timestep, model_options, seed=None):
        texts = [self.conds[name][0]["cross_attn"].expand(len(x), -1, -1) for name in ("positive", "negative")]
        positive, negative = self.inner_model.apply_model(
            torch.cat([x, x]),
            torch.cat([timestep, timestep]),
            c_crossattn=torch.cat(texts),
            transformer_options=model_options["transformer_options"] | {"sigmas": timestep},
        ).chunk(2)
        return negative.lerp(positive, self.cfg)


def with_tiles(model):
    """The model runs on two overlapping tiles, within one call."""

    def on_tiles(apply_model, call):
        x = call["input"]
        total = torch.zeros_like(x)
        counts = torch.zeros_like(x)
        width = 3 * x.shape[-1] // 4
        for columns in (slice(None, width), slice(-width, None)):
            total[..., columns] += apply_model(x[..., columns], call["timestep"], **call["c"])
            counts[..., columns] += 1
        return total / counts

    model = model.clone()
    model.set_model_unet_function_wrapper(on_tiles)
    return model


def with_reuse(model, seam):
    """A cache with no name, which repeats every other result at one of ComfyUI's wrappers."""
    results = []

    def reuse(executor, *args, **kwargs):
        results.append(results[-1] if len(results) % 2 else executor(*args, **kwargs))
        return results[-1]

    model = model.clone()
    model.add_wrapper(seam, reuse)
    return model
