"""The rows of the compatibility table. Each docstring is a row's title, and each raises if the cache fails it."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch

from subjects import builders
from subjects.weights import noise

MASK = "110100100101"


class Fault(Exception):
    """What went wrong, as the table says it."""


def wan(method=None, **options):
    """Wan with one expert, and guidance in a second call: every cache here supports it."""
    pipe, call = builders.wan_t2v()
    pipe = type(pipe)(**pipe.components | {"transformer_2": None})
    pipe.set_progress_bar_config(disable=True)
    if method:
        method.enable(pipe, **options)
    return pipe, call


def run(pipe, call, **changes):
    """The result, and how many attention layers ran."""
    ran = []
    layers = [layer for name, layer in pipe.transformer.named_modules() if name.endswith("to_q")]
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: ran.append(1)))
        return builders.generate(pipe, call | changes), len(ran)


@functools.cache
def plain():
    """Taken before any cache is on, since cache-dit patches the class."""
    return run(*wan())


def baseline(method, guided=True, **changes):
    """What the cache gives when nothing is in its way."""
    pipe, call = wan(method, guided=guided)
    result = run(pipe, call, **changes)
    method.disable(pipe)
    if result[1] >= plain()[1] / (1 if guided else 2):
        raise Fault("skips nothing")
    return result


def same(result, expected):
    if not torch.allclose(result[0], expected[0], rtol=0, atol=1e-5):
        raise Fault("skips nothing" if torch.equal(result[0], plain()[0]) else "another result")


def other_request(method, reset):
    """A request of another size and step count in between"""
    expected, (pipe, call) = baseline(method), wan(method)
    run(pipe, call, latents=noise(1, 16, 2, 4, 8), num_inference_steps=7)
    reset(pipe)
    same(run(pipe, call), expected)


def dead_request(method, reset):
    """After a request that raised"""

    def die(pipe, step, timestep, tensors):
        if step == 4:
            raise InterruptedError
        return tensors

    expected, (pipe, call) = baseline(method), wan(method)
    with suppress(InterruptedError):
        run(pipe, call, latents=noise(1, 16, 2, 4, 4, seed=8), callback_on_step_end=die)
    reset(pipe)
    same(run(pipe, call), expected)


def guidance_off(method, reset):
    """Guidance off for one request"""
    expected, (pipe, call) = baseline(method, guided=False, guidance_scale=1.0), wan(method)
    run(pipe, call)
    reset(pipe, guided=False)
    same(run(pipe, call, guidance_scale=1.0), expected)


@torch.no_grad()
def bare_call(method, reset):
    """After a bare transformer call"""
    expected, (pipe, call) = baseline(method), wan(method)
    with pipe.transformer.cache_context("cond"):
        pipe.transformer(noise(1, 16, 2, 4, 4, seed=8), torch.tensor([999]), call["prompt_embeds"])
    reset(pipe)
    same(run(pipe, call), expected)


def controlnet(method, reset):
    """ControlNet on skipped steps"""
    pipe, call = builders.flux_controlnet(layers=6)
    inputs, outputs = [], []
    with pipe.transformer.register_forward_hook(lambda model, args, output: outputs.append(output[0])):
        full = run(pipe, call)[1]
    del outputs[1:]
    method.enable(pipe, guided=False)
    forward = pipe.transformer.forward

    def on_the_first_input(**kwargs):  # so that a skip must give what computing gives
        inputs.append(kwargs)
        with pipe.transformer.cache_context("cond"):  # this pipeline opens none
            outputs.append(forward(**inputs[0])[0])
        return (outputs[-1],)

    pipe.transformer.forward = on_the_first_input
    if run(pipe, call)[1] == full:
        raise Fault("skips nothing")
    if not all(torch.allclose(output, outputs[0], rtol=0, atol=1e-4) for output in outputs):
        raise Fault("wrong result")


def image_to_image(method, reset):
    """A literal mask covers the steps that image-to-image runs"""
    pipe, call = builders.flux_img2img()
    method.enable(pipe, guided=False, mask=MASK)
    ran, counts = [], [0]
    pipe.transformer.transformer_blocks[1].attn.register_forward_pre_hook(lambda *_: ran.append(1))
    run(pipe, call, callback_on_step_end=lambda pipe, step, timestep, tensors: counts.append(len(ran)) or tensors)
    if "".join(str(counts[i + 1] - counts[i]) for i in range(len(MASK))) != MASK:
        raise Fault("other steps")


def model_offload(method, reset):
    """Model offload, then the cache"""
    expected, (pipe, call) = baseline(method), wan()
    pipe.enable_model_cpu_offload(device="cpu")
    method.enable(pipe)
    run(pipe, call)
    reset(pipe)
    same(run(pipe, call), expected)


def offload_after(method, reset):
    """The cache, then model offload"""
    expected, (pipe, call) = baseline(method), wan(method)
    pipe.enable_model_cpu_offload(device="cpu")
    run(pipe, call)
    reset(pipe)
    same(run(pipe, call), expected)


def regional_compile(method, reset, fullgraph=False):
    """`compile_repeated_blocks()`"""
    expected, (pipe, call) = baseline(method), wan(method)
    pipe.transformer.compile_repeated_blocks(fullgraph=fullgraph, backend="eager")
    same(pipe(**call), expected)


def one_graph_a_block(method, reset):
    """`compile_repeated_blocks(fullgraph=True)`"""
    regional_compile(method, reset, fullgraph=True)


def sibling(method, reset):
    """`from_pipe` inherits the cache"""
    expected, (pipe, call) = baseline(method), wan(method)
    other = type(pipe).from_pipe(pipe)
    other.set_progress_bar_config(disable=True)
    same(run(other, call), expected)


def two_pipelines(method, reset):
    """Disabling one of two pipelines"""
    expected, (one, call), (other, _) = baseline(method), wan(method), wan(method)
    method.disable(one)
    reset(other)
    same(run(other, call), expected)
    same(run(one, call), plain())


def threads(method, reset):
    """Two threads, one transformer"""
    changes = [{"latents": noise(1, 16, 2, 4, 4, seed=seed)} for seed in range(2)]
    expected, (pipe, call) = [baseline(method, **own) for own in changes], wan(method)
    other = copy.copy(pipe)
    other.scheduler = copy.deepcopy(pipe.scheduler)
    if method.each_pipeline:
        method.enable(other)
    barrier = threading.Barrier(2, timeout=60)

    def in_lockstep(pipe, own):
        try:
            return pipe(**call | own, callback_on_step_end=lambda *args: (barrier.wait(), args[-1])[1])
        except Exception as error:
            barrier.abort()
            return error

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(in_lockstep, (pipe, other), changes))
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, threading.BrokenBarrierError):
            raise result
    for result, own in zip(results, expected, strict=True):
        same(result, own)


def _runs_its_own_weights(method, duplicate):
    """The copy may be cached or not."""

    def changed(pipe):
        pipe.transformer.blocks[0].ffn.net[2].weight.mul_(2)
        return pipe

    pipe, call = wan()
    expected = [run(changed(pipe), call)[0]]
    method.enable(pipe)
    expected.append(run(pipe, call)[0])
    method.disable(pipe)
    result = run(changed(duplicate(wan(method)[0])), call)[0]
    if not any(torch.equal(result, own) for own in expected):
        raise Fault("wrong result")


def deep_copy(method, reset):
    """`deepcopy`"""
    _runs_its_own_weights(method, copy.deepcopy)


def pickled(method, reset):
    """Pickling"""
    _runs_its_own_weights(method, lambda pipe: pickle.loads(pickle.dumps(pipe)))


def disabled(method, reset):
    """After disabling, the plain result"""
    expected, (pipe, call) = plain(), wan(method)
    run(pipe, call)
    method.disable(pipe)
    same(run(pipe, call), expected)


ALL = [
    *(other_request, dead_request, guidance_off, bare_call, disabled, two_pipelines, sibling, threads),
    *(
        controlnet,
        image_to_image,
        model_offload,
        offload_after,
        regional_compile,
        one_graph_a_block,
        deep_copy,
        pickled,
    ),
]
