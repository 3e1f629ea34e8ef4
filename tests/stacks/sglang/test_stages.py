"""One small instance of each further loop, in SGLang's own stage: see stage_runs.py. The weights are random."""

import subprocess
import sys

import pytest
import torch

import dbcache
from subjects.weights import noise
from tests.stacks.sglang import launch
from tests.stacks.sglang.stage_runs import STEPS, SUBJECTS, exact_v, shifted

pytestmark = pytest.mark.stack

SPECIAL = ("kandinsky6 pi-flow", "h3 pixels", "h3 exact", "h3 high quality")
FORECAST = [name for name in SUBJECTS if name not in SPECIAL]


def run_stages(folder, variables, *names):
    """Gives a function from a subject's name to its requests' outcomes."""
    command = [sys.executable, "-m", "tests.stacks.sglang.stage_runs", folder / "outcomes.pt", *names]
    finished = subprocess.run(command, env=launch.environment(folder, variables), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    outcomes = torch.load(folder / "outcomes.pt")
    return lambda name: pytest.fail(outcomes[name]) if isinstance(outcomes[name], str) else outcomes[name]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return run_stages(tmp_path_factory.mktemp("ours"), {"DBCACHE_ENABLED": "true"})


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return run_stages(tmp_path_factory.mktemp("theirs"), {"SGLANG_CACHE_DIT_ENABLED": "true"})


@pytest.fixture(scope="module")
def calibrating(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrating")
    return run_stages(folder, {"DBCACHE_CALIBRATE": str(folder / "profile.json")}, *FORECAST)


def are_equal(outcome, other):
    return all(torch.equal(*pair) for pair in zip(outcome["result"], other["result"], strict=True))


def distances(outcome, reference):
    return torch.tensor([launch.distance(*pair) for pair in zip(outcome["result"], reference["result"], strict=True)])


@pytest.mark.parametrize("name", SUBJECTS)
def test_with_nothing_skipped_the_result_is_the_uncached_one(ours, name):
    runs = ours(name)
    assert runs["nothing skipped"]["blocks"] == runs["off"]["blocks"]
    assert are_equal(runs["nothing skipped"], runs["off"])


@pytest.mark.parametrize("name", FORECAST)
def test_speedup_runs_a_third_of_the_blocks_and_each_output_beats_fewer_steps(ours, name):
    """Plain reuse of an output, such as Kandinsky 6's audio, would do no better than fewer steps."""
    runs = ours(name)
    assert 3 * sum(runs["speedup"]["blocks"]) == sum(runs["off"]["blocks"]) > 0
    assert all(line.endswith("MB held") for line in runs["speedup"]["lines"])  # so there is no note
    errors = distances(runs["speedup"], runs["off"])
    with_fewer_steps = distances(runs["fewer steps"], runs["off"])
    print(name, "from the uncached run:", errors, "and with fewer steps:", with_fewer_steps)
    assert (errors > 0).all() and (errors < with_fewer_steps / 3).all()


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name != "kandinsky6 sr"])
def test_the_threshold_rule_gives_cache_dits_blocks_and_latents(ours, theirs, name):
    runs = ours(name)
    assert sum(runs["default"]["blocks"]) < sum(runs["off"]["blocks"])
    assert runs["default"]["blocks"] == theirs(name)["default"]["blocks"]
    assert are_equal(runs["default"], theirs(name)["default"])


def test_the_threshold_rule_serves_super_resolution_where_cache_dit_fails(ours, theirs):
    pytest.raises(pytest.fail.Exception, theirs, "kandinsky6 sr").match("not officially supported by cache-dit")
    runs = ours("kandinsky6 sr")
    assert sum(runs["default"]["blocks"]) < 0.6 * sum(runs["off"]["blocks"])
    assert (distances(runs["default"], runs["off"]) < distances(runs["fewer steps"], runs["off"]) / 3).all()


@pytest.mark.parametrize("name", FORECAST)
def test_a_calibration_reruns_the_loop_from_its_start_and_serves_the_uncached_result(ours, calibrating, name):
    outcome = calibrating(name)["default"]
    assert len(outcome["blocks"]) > len(ours(name)["off"]["blocks"])
    assert are_equal(outcome, ours(name)["off"])
    assert all(line.startswith("dbcache: calibrated on") for line in outcome["lines"]), outcome["lines"]


class ExactFlow(torch.nn.Module):
    def forward(self, x, timestep):
        return exact_v(x, timestep)


@torch.no_grad()
def flow_alone(x, sigmas, told_sigmas, plan):
    model = ExactFlow()
    cache = dbcache.enable_cache(model, plan=plan)
    with cache.request(sigmas=told_sigmas):
        for step in range(STEPS):
            cache.step(step)
            x = x + (sigmas[step + 1] - sigmas[step]) * model(x, sigmas[step])
    return x


@pytest.mark.parametrize(("output", "width", "shift", "other_shift"), [(0, 96, 12, 3), (1, 32, 3, 12)])
def test_h3s_video_and_audio_are_each_forecast_as_they_would_be_alone(ours, output, width, shift, other_shift):
    outcome = ours("h3 exact")["speedup"]
    plan = "".join("1" if blocks else "0" for blocks in outcome["blocks"])
    got = outcome["result"][output].flatten().sort().values  # since the stage has rearranged the rows

    def distance_from_alone(told_shift):
        alone = flow_alone(noise(1, 128, width), shifted(STEPS, shift), shifted(STEPS, told_shift), plan)
        return launch.distance(got, alone.flatten().sort().values)

    print("on its own sigmas:", distance_from_alone(shift), "and on the other's:", distance_from_alone(other_shift))
    assert distance_from_alone(shift) < distance_from_alone(other_shift) / 10


def test_h3s_high_quality_keeps_sglangs_mask_beside_a_speedup(theirs, tmp_path):
    name = "h3 high quality"
    outcome = run_stages(tmp_path, {"DBCACHE_SPEEDUP": "3"}, name)(name)["default"]
    assert outcome["blocks"] == theirs(name)["default"]["blocks"] != theirs("h3")["default"]["blocks"]


def test_a_policy_is_not_forecast_and_the_log_says_so(ours):
    runs = ours("kandinsky6 pi-flow")
    assert runs["speedup"]["blocks"] == runs["off"]["blocks"]
    assert "computes every step, since a pi-Flow model" in runs["speedup"]["lines"][0]


def test_the_call_that_makes_the_pixels_is_never_skipped(ours):
    blocks = ours("h3 pixels")["last step unplanned"]["blocks"]
    assert [step for step, count in enumerate(blocks) if count] == [0, 1, 2, STEPS - 1]
