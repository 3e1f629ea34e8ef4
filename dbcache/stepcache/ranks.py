"""Keeping several ranks' step caches alike, by one small all-reduce as a step opens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.forecast.sketch import WIDTH
from dbcache.stepcache.layout import MOST_SAMPLES
from dbcache.stepcache.stream import Sketches

MOST_STREAMS = 4  # whose sketches are exchanged
_HEADER = MOST_STREAMS * len(Sketches._fields) * 3  # the sketches' shapes
_SKETCHES = 14  # for each row of a stream, room for two latents and the three terms of four branches


class Member(NamedTuple):
    """What a rank tells the others after its first call."""

    sequence: list[int]  # the ranks with which it splits the tokens
    guidance: list[int]  # and the guidance branches
    size: int  # of one sample of its latent
    start: tuple[int, list[float]]  # that latent's rows and first values
    floats: int  # the room that its sketches need


class Agreement(NamedTuple):
    changed: bool  # whether any rank's inputs have
    plan: list[int]  # the first rank's
    sketches: list[Sketches | None]  # of whole samples and all branches


class Ranks:
    def __init__(self, group: SyncGroup, steps: int) -> None:
        self.group = group
        self.shards = 1.0  # a whole sample's size over this rank's part
        self._steps = steps
        self._device = torch.device("cpu")
        self._members: list[int] = []  # the global ranks, in the order of their messages
        self._sharing: list[list[int]] = []  # those of this sample: for each part of the tokens, the guidance ranks
        self._room = 0

    def meet(self, latents: Sequence[Tensor], device: torch.device, *, records: bool) -> None:
        """After the first call, with the rows of each of its streams: find the ranks that share this one's samples."""
        group = self.group
        self._device = device
        if group.same_input:
            return
        start = (len(latents[0]), latents[0][0, :16].tolist()) if latents else (0, [])
        floats = sum(len(rows) * min(rows.shape[1], WIDTH) for rows in latents[:MOST_STREAMS])
        own = Member(
            sequence=_ranks_of(group.sequence),
            guidance=_ranks_of(group.guidance),
            size=latents[0].shape[1] if latents else 1,
            start=start,
            floats=floats * _SKETCHES * (2 if records else 1),
        )
        members = group.gather(own)
        self._members = list(members)
        parts = [members[rank] for rank in _token_ranks(own, members)] or [own]
        self.shards = sum(part.size for part in parts) / own.size
        self._sharing = [part.guidance for part in parts]
        if len(parts) > 1 and own.guidance == own.sequence:  # one group was given for both, and it splits the tokens
            self._sharing = [[rank] for rank in own.sequence]
        if any(len(each.guidance) > 1 or _token_ranks(each, members) for each in members.values()):
            self._room = max(each.floats for each in members.values())

    def agree(self, changed: bool, plan: Sequence[int], sketches: list[Sketches | None], *, is_new: bool) -> Agreement:
        """Ranks with the same inputs need only agree on a plan that `is_new`, since their arithmetic may differ."""
        if not self.group.groups or (self.group.same_input and not is_new):
            return Agreement(changed, list(plan), sketches)
        facts = [changed, *(self.group.logs and step in plan for step in range(self._steps))]
        slots = len(self._members) if self._room else 0
        message = torch.zeros(
            len(facts) + slots * _HEADER + slots * self._room, dtype=torch.float32, device=self._device
        )
        message[: len(facts)] = torch.tensor(facts)
        if slots:
            headers, bodies = _split(message, len(facts), slots)
            slot = self._members.index(dist.get_rank())
            _pack(sketches[:MOST_STREAMS], headers[slot], bodies[slot])
        message = self.group.all_reduce(message).float()

        numbers = message[: len(facts) + slots * _HEADER].long().tolist()
        if slots:
            bodies = _split(message, len(facts), slots)[1]
            shapes = numbers[len(facts) :]
            received = {
                rank: _unpack(shapes[slot * _HEADER :][:_HEADER], bodies[slot])
                for slot, rank in enumerate(self._members)
                if any(rank in ranks for ranks in self._sharing)
            }
            sketches = [self._joined(own, index, received) for index, own in enumerate(sketches)]
        return Agreement(bool(numbers[0]), [step for step in range(self._steps) if numbers[1 + step]], sketches)

    def of_first_branch(self, numbers: Tensor) -> Tensor:
        """Sums a number for each sample over the parts of the latent, as the first guidance branch's ranks have it."""
        if not self._room:
            return numbers
        if len(numbers) > MOST_SAMPLES:  # the message has one size, since replicas' batches may differ
            numbers = numbers.sum(0, keepdim=True)
        message = numbers.new_zeros(len(self._members), MOST_SAMPLES, 1)
        message[self._members.index(dist.get_rank()), : len(numbers)] = numbers
        message = self.group.all_reduce(message).to(numbers.dtype)
        return torch.stack([message[self._members.index(ranks[0])] for ranks in self._sharing]).sum(0)[: len(numbers)]

    def _joined(self, own: Sketches | None, index: int, received: dict[int, list[Sketches]]) -> Sketches | None:
        """Other branches are further rows, and other tokens further values. None if the ranks' do not fit together."""
        if own is None or index >= MOST_STREAMS:
            return own
        parts = [[received[rank][index] for rank in ranks] for ranks in self._sharing]
        if any(len(each.outputs) != len(own.outputs) for part in parts for each in part):
            return None
        if any(len({each.outputs.shape[2] for each in part}) > 1 for part in parts):
            return None
        whole = [Sketches(*part[0][:2], torch.cat([each.outputs for each in part], 1)) for part in parts]
        if len({tuple(tensor.shape[1] for tensor in each) for each in whole}) > 1:
            return None
        return Sketches(*(torch.cat(tensors, 2).to(own.outputs.device) for tensors in zip(*whole, strict=True)))


def _ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


def _token_ranks(member: Member, members: dict[int, Member]) -> list[int]:
    """The ranks that each hold a part of a member's latent. Empty if the model is given all of it."""
    starts = [members[rank].start for rank in member.sequence if rank in members]
    is_split = len({rows for rows, _ in starts}) == 1 and any(start != starts[0] for start in starts)
    return member.sequence if is_split else []


def _split(message: Tensor, start: int, slots: int) -> tuple[Tensor, Tensor]:
    end = start + slots * _HEADER
    return message[start:end].view(slots, -1), message[end:].view(slots, -1)


def _pack(sketches: Sequence[Sketches | None], header: Tensor, body: Tensor) -> None:
    """Sends nothing if they are too large, as with more branches than the first step let expect."""
    tensors = [tensor for each in sketches for tensor in each or [body.new_zeros(0, 0, 0)] * len(Sketches._fields)]
    if tensors and sum(map(Tensor.numel, tensors)) <= len(body):
        values = torch.cat([tensor.flatten().to(body.device) for tensor in tensors])
        body[: len(values)] = values
        header[: 3 * len(tensors)] = torch.tensor([length for tensor in tensors for length in tensor.shape])


def _unpack(header: list[int], body: Tensor) -> list[Sketches]:
    shapes = [header[start : start + 3] for start in range(0, _HEADER, 3)]
    sizes = list(map(math.prod, shapes))
    tensors = [part.view(shape) for part, shape in zip(torch.split(body[: sum(sizes)], sizes), shapes, strict=True)]
    return [Sketches(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]
