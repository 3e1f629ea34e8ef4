"""Offloading and device maps. Weights really leave: to the meta device, or to disk, which leaves garbage behind."""

import functools

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from diffusers.hooks.group_offloading import ModuleGroup

from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.adapters.models import find_blocks, find_experts
from subjects import cases
from subjects.builders import flux, wan_t2v
from subjects.weights import noise
from tests.runs import cached_run, each_rule, offload_groups, run
from tests.support import ALWAYS, Toy, slow, timeline


def group_offload(pipe, folder, **grouping):
    for name, model in find_experts(pipe).items():
        offload_groups(model, offload_to_disk_path=str(folder / name), **grouping)


def sequential_offload(pipe, folder=None):
    pipe.enable_sequential_cpu_offload(device="cpu")
    for module in pipe.transformer.modules():  # accelerate fails on the "cpu:0" that diffusers makes of that
        hook = getattr(module, "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook] if hook else []):
            part.execution_device = torch.device("cpu")


OFFLOADS = {
    "model": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": sequential_offload,
    "groups of blocks": functools.partial(group_offload, num_blocks_per_group=2),
    "leaves": functools.partial(group_offload, offload_type="leaf_level"),
}


@pytest.fixture
def on_device(monkeypatch):
    """The groups that are on, and every onloading. What is off holds NaN, so that using it cannot go unseen."""
    present, onloads = set(), []
    onload, offload = ModuleGroup.onload_, ModuleGroup.offload_

    def bring_on(group):
        onload(group)
        for tensor in group.tensor_to_key:
            tensor.data = tensor.data.clone()  # mapped files are unaligned, and round another way
        present.add(group)
        onloads.append(group)

    def put_off(group):
        offload(group)
        present.discard(group)
        for tensor in group.tensor_to_key:
            tensor.data.fill_(float("nan"))

    monkeypatch.setattr(ModuleGroup, "onload_", bring_on)
    monkeypatch.setattr(ModuleGroup, "offload_", put_off)
    return present, onloads


@each_rule
@pytest.mark.parametrize("first", ["cache", slow("offload")])
@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
def test_offloading_before_after_or_again_changes_nothing(offload, first, config, tmp_path, on_device):
    expected, plain = cached_run(flux, config), run(*flux())
    pipe, call = flux()
    if first == "offload":
        offload(pipe, tmp_path)
    enable_cache(pipe, config)
    for _ in range(2):
        offload(pipe, tmp_path)
        assert run(pipe, call) == expected
    disable_cache(pipe)
    assert run(pipe, call) == plain


@each_rule
def test_model_offload_moves_between_two_experts(config):
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    pipe.enable_model_cpu_offload(device="cpu")
    assert run(pipe, call) == run(pipe, call) == cached_run(wan_t2v, config)


@each_rule
def test_sequential_offload_does_not_bring_skipped_blocks_on(config, monkeypatch):
    pipe, call = flux()
    cache = enable_cache(pipe, config)
    sequential_offload(pipe)
    watched, loads = find_blocks(pipe.transformer)[2].attn.to_q, []
    load = watched._hf_hook.pre_forward
    monkeypatch.setattr(watched._hf_hook, "pre_forward", lambda *args: loads.append(1) or load(*args))
    run(pipe, call)
    assert watched.weight.is_meta
    assert len(loads) == timeline(cache.stats).count("1") < 12


@pytest.mark.parametrize(
    ("size", "fn", "bn"), [(1, 1, 1), (2, 1, 0), (2, 2, 2), (2, 1, 1), (3, 2, 1), (4, 1, 3), (8, 1, 1)]
)
def test_a_group_comes_on_only_if_one_of_its_blocks_runs_and_goes_off_again(size, fn, bn, tmp_path, on_device):
    present, onloads = on_device
    build, config = functools.partial(wan_t2v, layers=8), ALWAYS.replace(fn=fn, bn=bn)
    pipe, call = build()
    cache = enable_cache(pipe, config)
    group_offload(pipe, tmp_path, num_blocks_per_group=size)

    def nothing_is_on(pipe, step, timestep, tensors):
        assert not present
        return tensors

    assert run(pipe, call | {"callback_on_step_end": nothing_is_on}) == cached_run(build, config)
    calls = [decision.skipped for decision in cache.stats.decisions if decision.expert == "transformer"]
    for start in range(0, 8, size):
        count = sum(pipe.transformer.blocks[start] in group.modules for group in onloads)
        always_needed = start < fn or start + size > 8 - bn
        assert count == (len(calls) if always_needed else calls.count(False))


@torch.no_grad()
def marked_steps(model, config, call=lambda model: model(noise(1, 5, 8), torch.tensor(500.0))):
    cache = enable_cache(model, config)
    with cache.request(steps=4):
        for step in range(4):
            cache.step(step)
            output = call(model)[0]
    assert timeline(cache.stats) == "1100"
    return output


def test_groups_of_the_layers_between_blocks_are_kept_in_step_too(tmp_path, on_device):
    name = "LatteTransformer3DModel"
    (model, call), (offloaded, offloaded_call) = cases.make(name), cases.make(name)
    latent = noise(*cases.CASES[name].latent)
    offload_groups(offloaded, num_blocks_per_group=2, offload_to_disk_path=str(tmp_path))
    expected = marked_steps(model, ALWAYS, lambda _: call(latent))
    assert torch.equal(marked_steps(offloaded, ALWAYS, lambda _: offloaded_call(latent)), expected)
    assert not on_device[0]


def test_a_block_that_was_offloaded_and_then_compiled_keeps_its_group(tmp_path, on_device):
    model, config = Toy(), ALWAYS.replace(bn=1)
    offload_groups(model, num_blocks_per_group=2, offload_to_disk_path=str(tmp_path))
    model.blocks = torch.nn.ModuleList(torch.compile(block) for block in model.blocks)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(marked_steps(model, config), marked_steps(Toy(), config))
    assert not on_device[0]


@each_rule
def test_a_device_map_with_blocks_on_disk(config, tmp_path):
    pipe, call = flux()
    enable_cache(pipe, config)
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in pipe.transformer.named_children()}
    accelerate.dispatch_model(pipe.transformer, places, main_device="cpu", offload_dir=str(tmp_path))
    assert next(pipe.transformer.single_transformer_blocks.parameters()).is_meta
    assert run(pipe, call) == cached_run(flux, config)


@pytest.mark.parametrize("second", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("border", range(4))
def test_a_block_may_take_its_input_on_one_device_and_answer_on_another(border, second):
    """The meta device has no values, but it refuses to mix with the CPU as a GPU does."""
    if second == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    class Split(Toy):
        def forward(self, x, timestep):
            for block in self.blocks:
                x = block(x, timestep / 1000)
            return (x,)

    model = Split()
    for block in model.blocks[border:]:
        add_hook_to_module(block, AlignDevicesHook(second, place_submodules=True))
    config = DBCacheConfig(mask="1100", mask_policy="static", warmup=1) if second == "meta" else ALWAYS
    output = marked_steps(model, config)
    assert (output.device.type, output.shape) == (second, (1, 5, 8))
    if second == "cuda":
        torch.testing.assert_close(output.cpu(), marked_steps(Split(), config))
