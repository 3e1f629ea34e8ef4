"""diffusers' own context parallelism."""

import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist

from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.bench import ulysses
from subjects import builders
from subjects.weights import noise
from tests.adapters.ranks.runs import (
    assert_as_alone,
    check,
    collectives,
    even,
    mesh,
    observe,
    refusal,
    ring,
    run,
    telling_config,
    uneven,
    wan,
)
from tests.adapters.ranks.world import on_ranks
from tests.support import ALWAYS, live_tensors, slow


@pytest.mark.parametrize("size", [2, slow(4)])
@pytest.mark.parametrize("build", [wan, builders.flux])
def test_even_shards_give_the_result_of_one_process_and_hold_their_share(build, size):
    runs, alone = check(size, build, even)
    assert [each.stats.bytes_held * size for each in runs] == [alone.stats.bytes_held] * size


@pytest.mark.parametrize("build", [slow(builders.wan_t2v), builders.wan_ti2v, slow(builders.flux)])
def test_uneven_shards(build):
    runs, alone = check(3, partial(build, layers=3, heads=3), uneven)
    held = [each.stats.bytes_held for each in runs]
    assert sum(held) == alone.stats.bytes_held
    assert held[0] > held[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (wan, {"forecast": "taylor"}),
        (builders.wan_ti2v, {"fn": 2, "bn": 1}),
        (builders.flux, {"forecast": "taylor", "taylor_order": 2, "bn": 1}),
    ],
)
def test_other_settings(build, changes):
    check(2, build, even, **changes)


@pytest.mark.slow
def test_the_block_that_cuts_the_sequence_can_be_skipped_too():
    config = DBCacheConfig(fn=0, mask="110101101001", mask_policy="static")
    assert_as_alone(on_ranks(2, run, wan, config, even), run(wan, config), probed=False)


def _text_as_long_as_a_shard():
    pipe, call = wan()
    assert call["prompt_embeds"].shape[1] * 2 == 12
    for model in (pipe.transformer, pipe.transformer_2):  # the first block's output is nearest to the text
        model.patch_embedding.weight *= 3
        model.blocks[0].register_forward_hook(lambda block, args, output: output * 0.01)
    return pipe, call


@pytest.mark.slow
def test_the_text_is_not_taken_for_the_stream():
    check(2, _text_as_long_as_a_shard, even)


@pytest.mark.parametrize(("size", "build", "ulysses_degree"), [(2, wan, 1), slow(4, builders.flux, 2)])
def test_ring_alone_and_with_ulysses(size, build, ulysses_degree):
    runs, alone = check(size, build, partial(ring, ulysses_degree=ulysses_degree))
    assert runs[0].stats.bytes_held * size == alone.stats.bytes_held


def _life(config):
    pipe, call = wan()
    even(pipe)
    cache = enable_cache(pipe, config)
    with torch.inference_mode():
        first = observe(pipe, call, cache)
    second = observe(pipe, call, cache)
    disable_cache(pipe)
    return first, second, observe(pipe, call, cache)


@pytest.mark.slow
def test_parallelism_first_then_the_cache_then_disabling():
    config = telling_config(wan)
    first, second, disabled = zip(*on_ranks(2, _life, config), strict=True)
    alone, uncached = run(wan, config), run(wan, {"enabled": False})
    assert_as_alone(first, alone)
    assert_as_alone(second, alone)
    for each in disabled:
        assert each.blocks == uncached.blocks
        torch.testing.assert_close(each.output, uncached.output, atol=1e-4, rtol=0)


def _tensors_between_steps():
    pipe, call = builders.wan_t2v(layers=2, heads=4)
    enable_cache(pipe, ALWAYS)
    even(pipe)
    counts = []

    def count(pipe, step, timestep, tensors):
        if step == 3:
            counts.extend(live_tensors((1, tokens, 48)) for tokens in (52, 13))
        return tensors

    clip = {"width": 208, "latents": noise(1, 16, 2, 4, 26), "num_inference_steps": 12}
    pipe(**call | clip, callback_on_step_end=count)
    return counts


@pytest.mark.slow
def test_a_rank_keeps_its_shards_and_no_whole_sequence():
    assert on_ranks(4, _tensors_between_steps) == [[0, 4]] * 4  # two for each branch


def _counted(config):
    pipe, call = builders.flux()
    even(pipe)  # diffusers broadcasts a seed here
    with collectives() as seen:
        result = observe(pipe, call, enable_cache(pipe, config))
    return result, seen


@pytest.mark.parametrize("changes", [{"warmup": 3}, {"mask": "110100100101", "mask_policy": "static"}])
def test_collectives_are_one_comparison_and_one_small_sum_for_each_vote(changes):
    for result, seen in on_ranks(2, _counted, telling_config(builders.flux).replace(**changes)):
        assert result.votes == (0 if "mask" in changes else 9)
        # diffusers makes four all-to-alls in each block, and gathers the output of each call.
        ours = [each for each in seen if each.name not in ("all_to_all_single", "all_gather_into_tensor")]
        assert len(seen) - len(ours) == 4 * result.blocks + builders.STEPS
        assert [each.name for each in ours] == ["allgather"] * 2 + ["allreduce"] * result.votes
        assert all(each.numbers == 3 for each in ours[2:])


def _replica(configs, builds):
    """Two pairs of ranks. The second serves more requests, of another model, with other settings."""
    grid = mesh(replica=2, ring=1, ulysses=2)
    replica = grid["replica"].get_local_rank()
    pipe, call = builds[replica]()
    ulysses.shard(pipe, 2, mesh=grid, uneven=False)
    cache = enable_cache(pipe, configs[replica])
    return [observe(pipe, call, cache) for _ in range(1 + replica)][-1]


def test_replicas_never_wait_for_each_other():
    builds = wan, builders.flux
    configs = [telling_config(build) for build in builds]
    runs = on_ranks(4, _replica, configs, builds)
    assert_as_alone(runs[:2], run(builds[0], configs[0]))
    assert_as_alone(runs[2:], run(builds[1], configs[1]))


def _unsharded(config):
    if dist.get_rank() == 1:
        return None
    with collectives() as seen:
        return run(builders.flux, config), seen


def test_a_model_that_is_not_split_makes_no_collective():
    config = telling_config(builders.flux)
    (result, seen), _ = on_ranks(2, _unsharded, config)
    assert_as_alone([result], run(builders.flux, config))
    assert seen == []


def _logged():
    records = []
    logger = logging.getLogger("dbcache")
    logger.setLevel(logging.DEBUG)
    logger.addFilter(lambda record: records.append(record.getMessage()))
    return run(builders.flux, {"threshold": 1e-9}, even).stats, records


def test_all_ranks_have_the_notes_and_one_logs():
    (stats, logged), (other_stats, other_logged) = on_ranks(2, _logged)
    assert stats == other_stats
    assert "nothing was skipped" in stats.notes[0]
    assert logged == [*stats.notes, str(stats)]
    assert other_logged == []


def _compiled(pipe):
    even(pipe)
    pipe.transformer.compile_repeated_blocks(backend="aot_eager")


@pytest.mark.slow
def test_compiled_blocks():
    check(2, builders.flux, _compiled)


def _thirty_heads():
    return builders.wan_t2v(layers=2, heads=30)


@pytest.mark.slow
def test_30_heads_on_4_ranks_that_take_uneven_shares():
    check(4, _thirty_heads, uneven)


def _refused_with_and_without_the_cache():
    pipe, call = _thirty_heads()
    even(pipe)
    plain = refusal(lambda: pipe(**call))
    cache = enable_cache(pipe, ALWAYS)
    return plain, refusal(lambda: pipe(**call)), cache.stats.completed


def test_30_heads_on_4_ranks_that_take_even_shares_get_diffusers_own_error_on_every_rank():
    for plain, cached, completed in on_ranks(4, _refused_with_and_without_the_cache):
        assert cached == plain
        assert not completed
