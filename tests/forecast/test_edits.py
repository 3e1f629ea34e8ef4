import torch

from dbcache.forecast.edits import EditWatch


def test_only_the_replacement_of_a_steady_input_is_an_edit():
    watch, first, second, negative = EditWatch(), *torch.zeros(3, 2)
    seen = []
    for prompt in first, first, first, second, second, first:
        seen.append(watch.sees_edit("cond", {"x": torch.zeros(2), "prompt": prompt}))
        assert not watch.sees_edit("uncond", {"x": torch.zeros(2), "prompt": negative})
    assert seen == [False, False, False, True, False, True]
