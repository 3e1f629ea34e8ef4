"""What stops SGLang at its start, and what needs no running server."""

import json
import subprocess
import sys
from importlib import import_module, metadata
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

import dbcache
from dbcache import demo
from dbcache.adapters.schedulers import Schedule
from dbcache.integrations.sglang import plugin
from dbcache.integrations.sglang.stages import TESTED
from tests.stacks.sglang import launch
from tests.stacks.sglang.model_table import WITHOUT_THRESHOLD_RULE

pytestmark = pytest.mark.stack

FSDP = ("--num-gpus", 2, "--ulysses-degree", 2, "--use-fsdp-inference", "true")
RUNTIME = "sglang.multimodal_gen.runtime."


def test_our_requirements_admit_sglangs_pins():
    assert metadata.version("sglang") in TESTED
    ours = {r.name.lower(): r.specifier for r in map(Requirement, metadata.requires("dbcache-dit")) if not r.marker}
    theirs = [(r.name.lower(), s) for r in map(Requirement, metadata.requires("sglang")) for s in r.specifier]
    limits = [(name, s.version) for name, s in theirs if name in ours and s.operator in ("==", "<", "<=")]
    assert {"diffusers", "torch", "transformers"} <= dict(limits).keys()
    assert [(name, version) for name, version in limits if version not in ours[name]] == []


def test_a_bad_variable_stops_the_command(generate):
    outcome = generate({"DBCACHE_SPEEDUP": "fast"})
    assert outcome.error and outcome.log.splitlines()[-1].startswith("dbcache: DBCACHE_SPEEDUP is 'fast'")


def test_a_pipeline_with_its_own_loop_stops_the_command(generate):
    outcome = generate({"DBCACHE_SPEEDUP": "3"}, "--pipeline-class-name", "WanDMDPipeline")
    assert outcome.error and "dbcache: WanDMDPipeline has a denoising loop that dbcache does not serve" in outcome.log


def test_settings_that_the_model_cannot_take_stop_the_start(serve):
    pytest.raises(RuntimeError, serve, "wan", {"DBCACHE_FN": "12"}, {}).match("leave no block to skip")


def test_the_threshold_rule_beside_fsdp_is_refused_in_our_own_words(generate, serve):
    rule = {"DBCACHE_THRESHOLD": "0.2"}
    outcome = generate(rule, *FSDP)
    assert outcome.error and "Set DBCACHE_SPEEDUP" in outcome.log
    pytest.raises(RuntimeError, serve, "wan", rule, {}, *FSDP).match("Set DBCACHE_SPEEDUP, which is not. SGLang says")


def test_registering_imports_no_runtime_and_moved_internals_give_one_error(tmp_path):
    script = f"""
import sys
from {RUNTIME}platforms import plugins
plugins.load_plugins()
assert "dbcache.integrations.sglang" in sys.modules and "{RUNTIME}pipelines_core" not in sys.modules
from {RUNTIME}pipelines_core.stages.denoising import DenoisingStage
del DenoisingStage._run_denoising_loop
plugins.apply_plugin_hooks()
"""
    variables = launch.environment(tmp_path, {"DBCACHE_SPEEDUP": "3"})
    error = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True).stderr
    assert "_run_denoising_loop" in error.splitlines()[-1] and "tested with sglang 1.0.1" in error.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("enable_breakable_cuda_graph", True), ("cache_dit_config", "a.yaml"), ("comfyui_mode", True), ("pp_size", 2)],
)
def test_arguments_that_are_refused_before_any_model_loads(name, value):
    """Called directly: on a CPU, SGLang turns graph capture off by itself."""
    defaults = import_module(RUNTIME + "server_args").ServerArgs
    arguments = {each: getattr(defaults, each) for each in (*plugin._REFUSED_ARGUMENTS, "pp_size")}
    assert name in arguments
    arguments["is_arg_explicitly_set"] = name.__eq__
    with pytest.raises(ValueError, match="Remove --" + name.replace("_", "-")):
        plugin.Plugin(dbcache.DBCacheConfig()).start(pytest.fail, SimpleNamespace(**arguments | {name: value}))


FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0}
SCHEDULERS = {
    "scheduling_flow_unipc_multistep.FlowUniPCMultistepScheduler": {"shift": 5.0},
    "scheduling_flow_match_euler_discrete.FlowMatchEulerDiscreteScheduler": {"shift": 5.0},
    "scheduling_unipc_multistep.UniPCMultistepScheduler": FLOW,
    "scheduling_dpm_solver_multistep.DPMSolverMultistepScheduler": FLOW,
}


@pytest.mark.parametrize("path", SCHEDULERS)
@torch.inference_mode()
def test_sglangs_schedulers_are_followed_under_autocast(path):
    module, name = path.split(".")
    scheduler = getattr(import_module(f"{RUNTIME}models.schedulers.{module}"), name)(**SCHEDULERS[path])
    pipe = demo.load_pipeline()
    text = pipe.encode_prompt(demo.PROMPTS[0], do_classifier_free_guidance=False, max_sequence_length=8)[0]
    experts = [pipe.transformer, pipe.transformer_2]

    def run(computed=range(30)):
        """In the other steps, the last output is reused."""
        scheduler.set_timesteps(30)
        sample = torch.randn(1, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        with torch.autocast("cpu", torch.bfloat16):
            for index, timestep in enumerate(scheduler.timesteps):
                if index in computed:
                    output = experts[bool(timestep < 875)](sample, timestep[None], text).sample.float()
                sample = scheduler.step(model_output=output, timestep=timestep, sample=sample, return_dict=False)[0]
        return sample

    uncached = run()
    cache = dbcache.enable_cache(experts, {"speedup": 3})
    with cache.request(scheduler=scheduler, boundary=875):
        forecast = run()
    dbcache.disable_cache(experts)
    reused = run([decision.step for decision in cache.stats.decisions if not decision.skipped])
    print(
        "from the uncached run:", launch.distance(forecast, uncached), "and reused:", launch.distance(reused, uncached)
    )
    assert cache.stats.notes == []
    assert Schedule(30, lambda: scheduler).order == 1  # a multistep solver's `order` is no count of calls
    assert launch.distance(forecast, uncached) < launch.distance(reused, uncached) / 2


def test_the_table_of_pipelines_is_current():
    subprocess.run([sys.executable, "-c", "from tests.stacks.model_table import check; check('sglang')"], check=True)


@pytest.mark.parametrize(
    ("variables", "refused"), [({"DBCACHE_SPEEDUP": "3"}, []), ({"DBCACHE_THRESHOLD": "0.2"}, ["LLaDAImage"])]
)
def test_every_served_pipeline_passes_sglangs_validation(variables, refused, tmp_path):
    command = [sys.executable, "-m", "tests.stacks.sglang.validation", tmp_path / "errors.json"]
    subprocess.run(command, env=launch.environment(tmp_path, variables), check=True, capture_output=True)
    errors = json.loads((tmp_path / "errors.json").read_text())
    failed = {name: each for name, each in errors.items() if each}
    assert len(errors) > 50 and list(failed) == refused, failed
    assert {*refused} <= WITHOUT_THRESHOLD_RULE.keys()
