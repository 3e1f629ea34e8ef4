"""torch.compile, by region and whole. A counting backend shows what was compiled, and what then ran."""

import inspect

import diffusers
import pytest
import torch

from dbcache import disable_cache, enable_cache
from subjects.builders import flux, generate, wan_t2v
from tests.runs import cached_run, each_rule
from tests.support import ALWAYS, RULES, Toy, sample, slow, timeline, warnings


class Backend:
    def __init__(self):
        self.graphs = self.attentions = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        attentions = sum("scaled_dot_product_attention" in str(node.target) for node in graph.graph.nodes)

        def compiled(*args):
            self.attentions += attentions
            return graph(*args)

        return compiled


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    limit = "recompile" if hasattr(torch._dynamo.config, "recompile_limit") else "cache"
    with torch._dynamo.config.patch({f"fail_on_{limit}_limit_hit": True}):
        yield


def regions(pipe, **options):
    pipe.transformer.compile_repeated_blocks(fullgraph=True, **options)


def wrapped(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, **options)


def in_place(pipe, **options):
    pipe.transformer.compile(**options)


def compiles_once(pipe, call, cache, backend, expected):
    """FLUX has one attention layer a block. A forecast may be laid out anew, so the first skip may compile."""
    graphs = []

    def count(pipe, step, timestep, tensors):
        graphs.append(backend.graphs)
        return tensors

    for _ in range(2):
        backend.attentions = 0
        assert torch.equal(generate(pipe, call | {"callback_on_step_end": count}), expected.output)
        assert backend.attentions == cache.stats.blocks_run == expected.blocks
    assert set(graphs[timeline(cache.stats).index("0") :]) == {backend.graphs}
    assert backend.graphs <= graphs[0] + 1


@each_rule
@pytest.mark.parametrize(
    ("compile_", "first"),
    [
        (regions, "cache"),
        slow(regions, "compile"),
        slow(wrapped, "cache"),
        (wrapped, "compile"),
        slow(in_place, "cache"),
        slow(in_place, "compile"),
    ],
)
def test_attention_runs_compiled_and_nothing_is_recompiled(compile_, first, config):
    (pipe, call), backend = flux(), Backend()
    if first == "cache":
        cache = enable_cache(pipe, config)
    compile_(pipe, backend=backend)
    if first == "compile":
        cache = enable_cache(pipe, config)
    compiles_once(pipe, call, cache, backend, cached_run(flux, config))


@pytest.mark.slow
@each_rule
@pytest.mark.parametrize("compile_", [regions, wrapped, in_place])
def test_a_model_that_already_ran_compiled_is_cached_and_then_uncached_again(compile_, config):
    (pipe, call), backend = flux(), Backend()
    compile_(pipe, backend=backend)
    plain = generate(pipe, call)
    compiles_once(pipe, call, enable_cache(pipe, config), backend, cached_run(flux, config))
    disable_cache(pipe)
    backend.attentions = 0
    assert torch.equal(generate(pipe, call), plain)
    assert backend.attentions == 12 * 4


@pytest.mark.parametrize("compile_", [regions, slow(wrapped)])
def test_blocks_after_a_forecast_and_other_settings_need_no_new_graph(compile_):
    (pipe, call), backend = flux(), Backend()
    config = ALWAYS.replace(bn=1, forecast="taylor")
    cache = enable_cache(pipe, config)
    compile_(pipe, backend=backend)
    compiles_once(pipe, call, cache, backend, cached_run(flux, config))
    graphs = backend.graphs
    with cache.override(fn=2, threshold=0.5):
        generate(pipe, call | {"num_inference_steps": 7})
    assert backend.graphs == graphs


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 compiles each Wan block anew, without a cache too")
@pytest.mark.slow
@each_rule
def test_two_experts_with_more_blocks_than_the_recompile_limit(config):
    def build():
        return wan_t2v(layers=10)

    (pipe, call), backend = build(), Backend()
    cache = enable_cache(pipe, config)
    for model in (pipe.transformer, pipe.transformer_2):
        model.compile_repeated_blocks(fullgraph=True, backend=backend)
    assert torch.equal(generate(pipe, call), cached_run(build, config).output)
    assert backend.attentions == 2 * cache.stats.blocks_run
    assert backend.graphs <= 2


@pytest.mark.parametrize("compile_", [wrapped, slow(in_place)])
def test_with_speedup_the_whole_model_may_be_one_graph(compile_):
    (pipe, call), backend = flux(), Backend()
    cache = enable_cache(pipe, RULES["speedup"])
    compile_(pipe, backend=backend, fullgraph=True)
    compiles_once(pipe, call, cache, backend, cached_run(flux, RULES["speedup"]))
    assert backend.graphs == 1


@pytest.mark.skipif(
    "reason" not in inspect.signature(torch.compiler.disable).parameters, reason="this torch words the error itself"
)
@pytest.mark.parametrize("compile_", [wrapped, slow(in_place)])
def test_one_graph_under_the_threshold_rule_is_an_error_that_names_the_mend(compile_):
    pipe, call = flux()
    enable_cache(pipe, ALWAYS)
    compile_(pipe, backend=Backend(), fullgraph=True)
    with pytest.raises(Exception, match=r"compile_repeated_blocks.*speedup="):
        generate(pipe, call)


def toy_result(config):
    model, scheduler = Toy(), diffusers.FlowMatchEulerDiscreteScheduler()
    enable_cache(model, config, scheduler=scheduler)
    return sample(model, scheduler)


@each_rule
@pytest.mark.parametrize("order", ["compile the enabled", "enable the compiled", "enable both"])
def test_a_bare_model(order, config):
    model, scheduler, backend = Toy(), diffusers.FlowMatchEulerDiscreteScheduler(), Backend()
    if order != "enable the compiled":
        cache = enable_cache(model, config, scheduler=scheduler)
    model = torch.compile(model, backend=backend)
    if order != "compile the enabled":
        cache = enable_cache(model, config, scheduler=scheduler)
    assert torch.equal(sample(model, scheduler), toy_result(config))
    graphs = backend.graphs
    assert torch.equal(sample(model, scheduler), toy_result(config))
    assert backend.graphs == graphs > 0
    assert "0" in timeline(cache.stats)
    disable_cache(model)
    assert torch.equal(sample(model, scheduler), sample(Toy(), scheduler))


@each_rule
def test_a_loop_that_bypasses_the_enabled_model_is_reported(config, caplog):
    """What torch.compile returns has bound the model's `__call__` as it was then."""
    model, scheduler = Toy(), diffusers.FlowMatchEulerDiscreteScheduler()
    compiled = torch.compile(model, backend=Backend())
    enable_cache(model, config, scheduler=scheduler)
    sample(compiled, scheduler)
    (warning,) = warnings(caplog)
    assert "torch.compile" in warning


@pytest.mark.slow
@each_rule
@pytest.mark.parametrize("compile_", [regions, wrapped])
def test_inductor(compile_, config):
    pipe, call = flux()
    cache = enable_cache(pipe, config)
    compile_(pipe)
    expected = cached_run(flux, config)
    torch.testing.assert_close(generate(pipe, call), expected.output, rtol=0, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        generate(pipe, call)
    assert any("Torch-Compiled Region" in event.name for event in profile.events())
    assert cache.stats.blocks_run == expected.blocks
