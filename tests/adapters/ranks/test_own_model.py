"""`group=` and `valid_tokens=`, for a stack that shards by itself."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from dbcache import DBCacheConfig
from dbcache.stats import Reason
from subjects.weights import noise
from tests.adapters.ranks.own_model import STEPS, WIDTH, Layout, Model, assembled, drift, serve
from tests.adapters.ranks.runs import assert_alike, assert_as_alone, choices, collectives, differences, mesh
from tests.adapters.ranks.world import on_ranks
from tests.support import slow, timeline

CONFIG = DBCacheConfig(threshold=0.1, warmup=2, max_consecutive=None)
STATIC = DBCacheConfig(mask="110100100101", mask_policy="static")

# With shards of 5 or 8, the last of four ranks holds padding alone.
LAYOUTS = [(12, "split"), (14, "split"), (13, "chunk"), (14, 4), (14, 5), (14, 8)]


def _every_layout(config, whole):
    return [serve(config, tokens, cut, whole) for tokens, cut in LAYOUTS]


@pytest.mark.parametrize(
    ("config", "whole"),
    [slow(CONFIG, False), (CONFIG, True), slow(STATIC.replace(fn=0), True)],
    ids=["takes a shard", "first block cuts", "a skipped block cuts"],
)
def test_even_uneven_and_padded_shards(config, whole):
    for (tokens, _), *runs in zip(LAYOUTS, *on_ranks(4, _every_layout, config, whole), strict=True):
        assert_as_alone(assembled(runs), serve(config, tokens), probed=config is CONFIG)


def test_padding_counts_unless_it_is_left_out():
    runs = on_ranks(2, partial(serve, CONFIG, 14, 12, valid_tokens=None))
    assert_alike(runs)
    assert differences(runs[0])[0] != pytest.approx(differences(serve(CONFIG))[0], rel=0.01)


def _moves_in_the_second_half(step, tokens):
    return torch.where(torch.arange(tokens)[:, None] < tokens // 2, drift(0, tokens), drift(step, tokens))


def _half(rank, step, tokens):
    return _moves_in_the_second_half(step, 2 * tokens).chunk(2, dim=1)[rank]


def test_one_shard_changes_much_and_the_other_hardly():
    runs = on_ranks(2, partial(serve, CONFIG, inputs=_moves_in_the_second_half))
    assert_as_alone(assembled(runs), serve(CONFIG, inputs=_moves_in_the_second_half))
    still, moving = (serve(CONFIG, 7, inputs=partial(_half, rank)) for rank in range(2))
    assert choices(still) != choices(moving)


def _branch(index, step, tokens):
    return drift(step * (1 + index), tokens) + index * noise(1, tokens, WIDTH, seed=2)


def _guidance_by_ulysses():
    grid = mesh(branch=2, tokens=2)
    return serve(CONFIG, group=grid.get_group("tokens"), inputs=partial(_branch, grid.get_local_rank("branch")))


def test_guidance_branches_on_different_ranks_each_follow_their_own():
    runs = on_ranks(4, _guidance_by_ulysses)
    assert_as_alone(assembled(runs[:2]), serve(CONFIG, inputs=partial(_branch, 0)))
    assert_as_alone(assembled(runs[2:]), serve(CONFIG, inputs=partial(_branch, 1)))
    assert choices(runs[0]) != choices(runs[2])


def _two_groups():
    grid = mesh(other=2, tokens=2)
    inputs = partial(_branch, grid.get_local_rank("other"))
    return serve(CONFIG, whole=True, inputs=inputs, group=[grid.get_group("tokens"), grid.get_group("other")])


def test_a_list_of_groups_decides_as_one():
    runs = on_ranks(4, _two_groups)
    assert_alike(runs)
    low, high = sorted(differences(serve(CONFIG, inputs=partial(_branch, index)))[0] for index in range(2))
    assert low < differences(runs[0])[0] < high


def _counted(config):
    with collectives() as seen:
        result = serve(config)
    return result, [each for each in seen if each.name != "alltoall_base"]


@pytest.mark.parametrize("config", [CONFIG, CONFIG.replace(mask="110100100101"), CONFIG.replace(max_cached=2)])
def test_only_a_step_that_needs_the_probe_makes_a_collective(config):
    for result, ours in on_ranks(2, _counted, config):
        assert 0 < result.votes <= STEPS - 2
        assert [each.name for each in ours] == ["allgather"] * 2 + ["allreduce"] * result.votes


def _spoiled_on_rank_1(value):
    model, calls = Model(), iter(range(STEPS))

    def spoil(block, args, output):
        return output * value if next(calls) == 5 and dist.get_rank() == 1 else output

    model.stack[0].register_forward_hook(spoil)
    return serve(CONFIG.replace(threshold=1), model=model)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_on_one_rank_makes_all_compute(value):
    runs = on_ranks(3, _spoiled_on_rank_1, value)
    assert_alike(runs)
    assert timeline(runs[0].stats) == "110001100000"  # step 6 has only the NaN to compare with
    assert runs[0].stats.decisions[5].reason is Reason.NOT_FINITE
    assert all(each.output[6:].isfinite().all() for each in runs)


def _grows_at(step):
    """One more token, which changes the shard of rank 0 alone."""
    return [14] * step + [15] * (STEPS - step)


def _writes_in_place(config, tokens):
    model = Model()
    for block in model.stack[1:]:
        block.in_place = True
    return serve(config, tokens, model=model)


@pytest.mark.parametrize("step", [1, 7], ids=["in the warm-up", "at a vote"])
@pytest.mark.parametrize("function", [serve, _writes_in_place])
def test_a_shape_that_changes_on_one_rank(function, step):
    runs = on_ranks(2, function, CONFIG, _grows_at(step))
    assert_as_alone(assembled(runs), serve(CONFIG, _grows_at(step)))


def _grows_at_a_static_skip():
    model = Model()
    for block in model.stack:  # with no all-to-all, the other rank can finish
        block.register_forward_pre_hook(lambda _, args: (*args[:2], Layout(args[0].shape[1]), False))
    try:
        return serve(STATIC, _grows_at(4), model=model).blocks
    except ValueError as error:
        return str(error)


def test_a_new_shape_at_a_static_skip_is_refused_since_the_other_ranks_cannot_be_told():
    refusal, blocks = on_ranks(2, _grows_at_a_static_skip)
    assert "changed shape at step 4" in refusal
    assert 'mask_policy="dynamic"' in refusal
    assert blocks == serve(STATIC).blocks
