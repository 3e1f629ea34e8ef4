"""What we assume of diffusers' private attributes holds in the installed version, and a missing one is named."""

import inspect

import diffusers
import pytest
import torch
from diffusers.hooks._helpers import TransformerBlockRegistry

from dbcache import enable_cache
from dbcache.adapters import private
from subjects.builders import flux, generate
from tests.runs import offload_groups
from tests.support import ALWAYS, Toy

MISSING = r"dbcache needs \w+\.{}, which diffusers \d.* does not have"


def offloaded():
    pipe, call = flux()
    offload_groups(pipe.transformer, num_blocks_per_group=2)
    return pipe, call, *pipe.transformer.transformer_blocks


def test_a_compiled_module_gives_up_its_model():
    model = Toy()
    assert private.uncompiled(torch.compile(model)) is private.uncompiled(model) is model


def test_an_offload_group_comes_on_at_its_first_block_and_goes_off_at_its_last():
    _, _, first, last = offloaded()
    group = private.offload_group(first)[0]
    assert (group.modules, group.onload_self, group.stream) == ([first, last], True, None)
    assert [private.offload_group(block) for block in (first, last)] == [(group, True, False), (group, False, True)]
    assert private.offload_group(Toy()) == (None, False, False)


@pytest.mark.parametrize("name", ["hooks", "group", "onload_leader", "offload_leader", "onload_self", "stream"])
def test_a_missing_part_of_offloading_is_named(name):
    _, _, block, _ = offloaded()
    registry = block._diffusers_hook
    hook = registry.hooks["group_offloading"]
    delattr({"hooks": registry, "group": hook}.get(name, hook.group), name)
    pytest.raises(RuntimeError, private.offload_group, block).match(MISSING.format(name))


def test_the_error_reaches_the_caller_of_the_pipeline():
    pipe, call, *_ = offloaded()
    enable_cache(pipe, ALWAYS)
    del pipe.transformer.single_transformer_blocks[0]._diffusers_hook.hooks
    pytest.raises(RuntimeError, generate, pipe, call).match(MISSING.format("hooks"))


class Mesh:
    """Stands for a device mesh, which takes a process group. The tests of ranks use real ones."""

    def size(self):
        return 2

    def get_local_rank(self):
        return 0

    def get_group(self):
        return "group"

    def __getitem__(self, names):
        return self

    def _flatten(self):
        return self


def sharded():
    model = flux()[0].transformer
    context = diffusers.ContextParallelConfig(ulysses_degree=2)
    model._parallel_config = diffusers.ParallelConfig(context_parallel_config=context)
    model._parallel_config.setup(0, 2, "cpu", mesh=Mesh())
    return model


def test_the_ranks_that_split_the_tokens_are_found_where_diffusers_keeps_them():
    assert private.context_parallel_group(flux()[0].transformer) is None
    assert private.context_parallel_group(sharded()) == "group"
    assert "self._parallel_config = config" in inspect.getsource(diffusers.ModelMixin)


@pytest.mark.parametrize("name", ["_parallel_config", "context_parallel_config", "_flattened_mesh"])
def test_a_missing_part_of_parallelism_is_named(name, monkeypatch):
    model = sharded()
    owners = model, model._parallel_config, model._parallel_config.context_parallel_config
    owner = next(owner for owner in owners if name in vars(owner))
    monkeypatch.delattr(next(cls for cls in type(owner).__mro__ if name in vars(cls)), name)
    delattr(owner, name)
    pytest.raises(RuntimeError, private.context_parallel_group, model).match(MISSING.format(name))


def test_a_hooked_block_is_known_to_diffusers_as_the_plain_one_is():
    plain = type(flux()[0].transformer.transformer_blocks[0])
    hooked = type(plain.__name__, (plain,), {})
    private.register_like(hooked, plain)
    known, original = TransformerBlockRegistry.get(hooked), TransformerBlockRegistry.get(plain)
    assert known.return_hidden_states_index == original.return_hidden_states_index == 1
    assert original._cls is plain
