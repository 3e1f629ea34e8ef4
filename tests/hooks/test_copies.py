"""Shared transformers, copies, pickles and saved files."""

import copy
import pickle

import diffusers
import pytest
import torch

from dbcache import disable_cache, enable_cache
from subjects.builders import flux, flux_img2img, generate, wan_t2v
from tests.runs import cached_run, each_rule, run
from tests.support import Toy, blocks_run, sample

Euler = diffusers.FlowMatchEulerDiscreteScheduler
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda obj: pickle.loads(pickle.dumps(obj))}
each_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
each_moment = pytest.mark.parametrize("moment", ["between requests", "during a request"])


def at(moment, action, pipe, call):
    """What `action` gives at that moment, and the request's run."""
    given = []

    def midway(pipe, step, timestep, tensors):
        if step == 4 and moment == "during a request":
            given.append(action())
        return tensors

    output = generate(pipe, call | {"callback_on_step_end": midway})
    return given[0] if given else action(), output


def classes(pipe):
    return [id(type(obj)) for obj in (pipe, pipe.scheduler, *pipe.transformer.modules())]


@each_rule
def test_pipelines_that_share_a_transformer_each_give_their_own_result(config):
    (pipe, call), (_, edit_call) = flux(), flux_img2img()
    enable_cache(pipe, config)
    edit = diffusers.FluxImg2ImgPipeline.from_pipe(pipe)
    assert edit.transformer is pipe.transformer
    assert run(edit, edit_call) == run(*flux_img2img())
    enable_cache(edit, config)
    for _ in range(2):
        assert run(pipe, call) == cached_run(flux, config)
        assert run(edit, edit_call) == cached_run(flux_img2img, config)
    disable_cache(pipe)
    assert run(pipe, call) == run(*flux())
    assert run(edit, edit_call) == cached_run(flux_img2img, config)


@each_rule
def test_from_pipe_during_a_request_keeps_the_transformers(config):
    """It compares their classes, and leaves out a model that differs."""
    pipe, call = wan_t2v()
    enable_cache(pipe, config)
    other, _ = at("during a request", lambda: diffusers.WanPipeline.from_pipe(pipe), pipe, call)
    assert (other.transformer, other.transformer_2) == (pipe.transformer, pipe.transformer_2)


@each_rule
@each_copy
@each_moment
def test_a_copy_is_a_plain_pipeline_that_runs_its_own_weights(duplicate, moment, config):
    (pipe, call), (plain, _) = flux(), flux()
    enable_cache(pipe, config)
    twin, output = at(moment, lambda: duplicate(pipe), pipe, call)
    assert torch.equal(output, cached_run(flux, config).output)
    assert classes(twin) == classes(plain)
    for changed in (twin, plain):
        changed.transformer.single_transformer_blocks[0].proj_out.weight.mul_(2)
    assert run(twin, call) == run(plain, call)
    assert run(pipe, call) == cached_run(flux, config)
    enable_cache(twin, config)
    assert run(twin, call) == cached_run(lambda: (plain, call), config)


@each_rule
@each_copy
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["eager", "compiled"])
def test_a_copy_of_a_bare_model_and_its_scheduler_is_plain(duplicate, wrap, config):
    model, scheduler = wrap(Toy()), Euler()
    enable_cache(model, config, scheduler=scheduler)
    twin, own = duplicate((model, scheduler))
    assert type(twin) is type(wrap(Toy()))
    assert type(own) is Euler
    with torch.compiler.set_stance("force_eager"), blocks_run(twin) as ran:
        assert torch.equal(sample(twin, own), sample(Toy(), Euler()))
    assert len(ran) == 12 * 4


@each_rule
@each_moment
def test_saved_files_hold_no_trace_of_the_cache(moment, config, tmp_path):
    def save(pipe, name):
        pipe.save_pretrained(tmp_path / name)
        files = (path for path in (tmp_path / name).rglob("*") if path.is_file())
        return {path.relative_to(tmp_path / name): path.read_bytes() for path in files}

    pipe, call = flux()
    plain = save(pipe, "plain")
    enable_cache(pipe, config)
    (saved, pickled), _ = at(moment, lambda: (save(pipe, "cached"), pickle.dumps(pipe)), pipe, call)
    assert saved == plain
    assert any(path.suffix == ".safetensors" for path in saved)
    assert b"dbcache" not in pickled
