"""`each_list=True`: each list of blocks has a probe and a decision of its own."""

import pytest

from dbcache import DBCacheConfig, enable_cache
from subjects.builders import STEPS, flux, generate, wan_t2v
from tests.support import ALWAYS, blocks_run


def runs_of_each_block(config, build=lambda: flux(layers=6, heads=1), blocks=lambda pipe: None):
    pipe, call = build()
    cache = enable_cache(pipe, config, each_list=True, blocks=blocks(pipe))
    with blocks_run(pipe) as ran:
        generate(pipe, call)
    assert cache.stats.blocks_run == len(ran)
    return [ran.count(block) for block in dict.fromkeys(ran)], cache.stats


def test_each_list_runs_its_own_first_and_last_blocks():
    runs, stats = runs_of_each_block(ALWAYS.replace(bn=1))
    assert runs == [STEPS, 5, STEPS] * 2
    assert stats.blocks_total == 6 * STEPS
    assert {decision.expert for decision in stats.decisions} == {"transformer", "transformer[1]"}


@pytest.mark.parametrize(
    ("secondary", "second_list"),
    [
        ({"threshold": 0}, [STEPS] * 3),
        ({"fn": 2}, [STEPS, STEPS, 5]),
        ({"mask": "100000100000", "mask_policy": "static"}, [STEPS, 2, 2]),
    ],
)
def test_later_lists_take_the_secondary_settings(secondary, second_list):
    assert runs_of_each_block(ALWAYS.replace(secondary=secondary))[0] == [STEPS, 5, 5, *second_list]


def test_the_lists_measure_their_own_differences():
    _, stats = runs_of_each_block(DBCacheConfig(threshold=1e-9, warmup=1))
    first, second = (decision.difference for decision in stats.decisions if decision.step == 5)
    assert first != pytest.approx(second, rel=0.01)


def test_lists_named_by_the_user_in_two_experts():
    def halves(pipe):
        return [model.blocks[start : start + 2] for model in (pipe.transformer, pipe.transformer_2) for start in (0, 2)]

    config = ALWAYS.replace(secondary={"max_consecutive": None})
    runs, _ = runs_of_each_block(config, lambda: wan_t2v(heads=1), halves)
    assert runs == [12, 6] + [12, 4] * 3  # six steps of two calls


def test_under_payback_the_lists_skip_together():
    assert runs_of_each_block(ALWAYS.replace(payback=True, secondary={"threshold": 0}))[0] == [STEPS, 5, 5] * 2


def test_a_list_with_nothing_to_skip_is_named():
    pipe, _ = flux(layers=6, heads=1)
    with pytest.raises(ValueError, match=r"transformer\[1\] has 3 blocks"):
        enable_cache(pipe, ALWAYS.replace(secondary={"fn": 3}), each_list=True)
