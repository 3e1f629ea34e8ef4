"""`speedup=`, payback and calibration under Ulysses."""

import pytest
import torch
import torch.distributed as dist

import dbcache
from dbcache import DBCacheConfig
from subjects import builders
from subjects.weights import noise
from tests.adapters.ranks.runs import assert_as_alone, check, collectives, even, fsdp, observe, run, uneven, wan
from tests.adapters.ranks.world import on_ranks
from tests.forecast.test_branches import Echo
from tests.forecast.test_schedulers import Exact
from tests.support import ALWAYS, Euler, Toy, slow, timeline

SPEEDUP = DBCacheConfig(speedup=2)


def _three_heads():
    return builders.wan_ti2v(layers=2, heads=3)


@pytest.mark.parametrize(
    ("size", "build", "split"), [slow(4, wan, even), slow(3, _three_heads, uneven), (2, builders.flux, fsdp)]
)
def test_speedup_gives_the_result_of_one_process(size, build, split):
    runs = on_ranks(size, run, build, SPEEDUP, split)
    assert_as_alone(runs, run(build, SPEEDUP), probed=False)
    assert runs[0].blocks * 2 <= runs[0].stats.blocks_total


def _counted():
    pipe, call = builders.flux()
    even(pipe)  # diffusers broadcasts a seed here
    with collectives() as seen:
        result = observe(pipe, call, dbcache.enable_cache(pipe, SPEEDUP))
    return result, [each.name for each in seen]


def test_speedup_makes_collectives_only_to_agree_on_the_settings_and_the_plan():
    for result, seen in on_ranks(2, _counted):
        gather, call = ["allgather"] * 2, ["all_to_all_single"] * 16 + ["all_gather_into_tensor"]
        assert seen == [*gather, *call, "allreduce", *call * (result.stats.plan.count("1") - 1)]


class _Moving(Toy):
    """Each token's output moves with the timestep, at a speed of its own."""

    def forward(self, x, timestep):
        super().forward(x, timestep)
        return x + self.speeds * timestep / 1000


def _own_shards(speeds, shift=3.0):
    model, scheduler = _Moving(), Euler(shift=shift)
    shard = [speeds[dist.get_rank()]] if dist.is_initialized() else speeds
    model.speeds = torch.tensor(shard)[:, None]
    group = dist.group.WORLD if dist.is_initialized() else None
    cache = dbcache.enable_cache(model, DBCacheConfig(speedup=3), scheduler=scheduler, group=group)
    scheduler.set_timesteps(30)
    x = model.speeds.expand(1, -1, 8)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t), t, x).prev_sample
    return timeline(cache.stats), x


def test_ranks_with_a_calm_and_a_rough_shard_follow_the_plan_of_one_process():
    speeds = [0.1, 40.0]
    (plan, whole), ranks = _own_shards(speeds), on_ranks(2, _own_shards, speeds)
    assert [theirs for theirs, _ in ranks] == [plan, plan]
    torch.testing.assert_close(torch.cat([shard for _, shard in ranks], 1), whole)


def _own_shifts():
    return _own_shards([4.0, 4.0], shift=[1.0, 9.0][dist.get_rank()])[0]


def test_ranks_with_other_noise_levels_stay_in_step():
    """As FSDP ranks have them, when each draws a picture of another size."""
    first, second = on_ranks(2, _own_shifts)
    assert first == second


def _one_ranks_prompt_changes(at):
    model, scheduler, x = Echo(), Euler(), torch.full((1, 5, 8), 1.0 + dist.get_rank())
    cache = dbcache.enable_cache(model, speedup=3, scheduler=scheduler, group=dist.group.WORLD)
    scheduler.set_timesteps(30)
    with torch.no_grad():
        for step, t in enumerate(scheduler.timesteps):
            prompt = torch.tensor(1.0 + (step >= at and dist.get_rank() == 1))
            output = model(x, t, prompt)
            assert output.eq(prompt).all()
            x = scheduler.step(output, t, x).prev_sample
    return cache.stats.plan, model.calls


def test_conditioning_that_changes_on_one_rank_makes_all_compute():
    (unchanged, _), _ = on_ranks(2, _one_ranks_prompt_changes, 30)
    at = unchanged.index("00")
    (plan, calls), other = on_ranks(2, _one_ranks_prompt_changes, at)
    assert other == (plan, calls)
    assert (plan[at], calls) == ("1", 10)


def _guided(split):
    """Rank 0 or one process has the first branch, or the first half of the rows."""
    rank, world = (dist.get_rank(), dist.group.WORLD) if split else (0, None)
    model, scheduler, x = Exact({}), Euler(shift=3.0), noise(2, 1, 32, 32)
    if split == "tokens":
        x, model.mean = x.chunk(2, 2)[rank], model.mean.chunk(2, 2)[rank]
    groups = {"guidance_group": world} if split == "guidance" else {"group": world}
    cache = dbcache.enable_cache(model, speedup=3, **groups)
    scheduler.set_timesteps(30)
    prompts, by_step = [1.0, 0.5][rank : rank + 1] if split == "guidance" else [1.0, 0.5], []
    with torch.no_grad(), cache.request(scheduler=scheduler):
        for t in scheduler.timesteps:
            with collectives() as seen:
                outputs = [model(x, t, prompt) for prompt in prompts]
            by_step.append([each.name for each in seen])
            if split == "guidance":
                (own,), outputs = outputs, [torch.empty_like(x), torch.empty_like(x)]
                dist.all_gather(outputs, own)
            x = scheduler.step(outputs[1].lerp(outputs[0], 5), t, x).prev_sample
    return x, by_step


@pytest.mark.parametrize("split", ["tokens", "guidance"])
def test_ranks_that_split_a_guided_run_give_the_result_of_one_process_by_one_all_reduce_a_step(split):
    (first, seen), (second, _) = on_ranks(2, _guided, split)
    together = torch.cat([first, second], 2) if split == "tokens" else first
    torch.testing.assert_close(together, _guided(None)[0], atol=1e-4, rtol=0)
    assert seen[1:] == [["allreduce"]] * 29


class _Headed(Toy):
    """The second branch's output changes in the head, and the first's in the blocks."""

    def forward(self, x, timestep, branch):
        return super().forward(x, timestep) + branch * timestep / 100


def _payback_by_guidance():
    rank, group = (dist.get_rank(), dist.group.WORLD) if dist.is_initialized() else (None, None)
    model, scheduler, x = _Headed(), Euler(shift=3.0), noise(1, 5, 8)
    dbcache.enable_cache(model, ALWAYS, payback=True, scheduler=scheduler, guidance_group=group)
    scheduler.set_timesteps(20)
    with torch.no_grad():
        for t in scheduler.timesteps:
            outputs = [model(x, t, branch) for branch in ((0, 1) if rank is None else (rank,))]
            if rank is not None:
                (own,), outputs = outputs, [torch.empty_like(x), torch.empty_like(x)]
                dist.all_gather(outputs, own)
            x = scheduler.step(outputs[1].lerp(outputs[0], 1.1), t, x).prev_sample
    return x


def test_payback_on_guidance_ranks_gives_the_result_of_one_process():
    torch.testing.assert_close(on_ranks(2, _payback_by_guidance)[0], _payback_by_guidance(), atol=1e-4, rtol=0)


def _other_speedups():
    with pytest.raises(ValueError, match=r"disagree on speedup: rank 0 has 2\.0, rank 1 has None"):
        run(builders.flux, SPEEDUP if dist.get_rank() == 0 else DBCacheConfig(threshold=0.24), even)


def test_a_speedup_on_one_rank_is_an_error_on_all():
    on_ranks(2, _other_speedups)


@pytest.mark.parametrize("build", [slow(wan), builders.flux])
def test_payback_gives_the_result_of_one_process(build):
    check(2, build, even, payback=True)


def _two_layers():
    return builders.flux(layers=2)


def _calibrated(seeded):
    pipe, call = _two_layers()
    if dist.is_initialized():
        even(pipe)
        torch.manual_seed(dist.get_rank())  # as ranks that were never seeded have it
    latents = [noise(*call["latents"].shape, seed=seed) if seeded else None for seed in range(4)]
    return dbcache.calibrate(pipe, [call | {"latents": each} for each in latents], speedups=[SPEEDUP.speedup])


def test_calibration_gives_every_rank_the_profile_of_one_process():
    first, second = on_ranks(2, _calibrated, True)
    assert first == second
    sharded, alone = (SPEEDUP.replace(profile=profile) for profile in (first, _calibrated(True)))
    assert_as_alone(on_ranks(2, run, _two_layers, sharded, even), run(_two_layers, alone), probed=False)


@pytest.mark.slow
def test_calibration_with_no_seed_gives_every_rank_one_profile():
    first, second = on_ranks(2, _calibrated, False)
    assert first == second
