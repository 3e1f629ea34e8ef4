"""The ranks over which vLLM-Omni spreads one request."""

import sys
from typing import Any, NamedTuple

from dbcache.integrations import common
from dbcache.integrations.vllm_omni.settings import STACK, find, logger


class Groups(NamedTuple):
    """The process groups, by what each splits. The cache finds HSDP's itself."""

    tokens: Any
    weights: Any
    branches: Any


def groups() -> Groups:
    return Groups(
        tokens=find(STACK + "distributed.parallel_state:get_sp_group")().device_group,
        weights=find("vllm.distributed:get_tp_group")().device_group,
        branches=find(STACK + "distributed.parallel_state:get_cfg_group")().device_group,
    )


def is_first() -> bool:
    return not any(group.rank() for group in groups())


def log(line: str) -> None:
    if is_first():
        logger.info("%s", line)


def valid_tokens() -> int:
    """How many of this rank's tokens are not padding."""
    context = find(STACK + "forward_context:get_forward_context")()
    if not context.sp_padding_size:
        return sys.maxsize
    tokens = groups().tokens
    return common.tokens_of_rank(context.sp_original_seq_len, context.sp_padding_size, tokens.rank(), tokens.size())
