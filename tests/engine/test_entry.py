"""Hosts whose loops do not call `model(latent, timestep)`, or keep their schedulers to themselves."""

import threading

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import nn

import dbcache
from dbcache.engine.entry import Entry
from dbcache.integrations.local_schedulers import local_schedulers

STEPS = 24


def sigmas_with(shift):
    even = torch.linspace(1, 0, STEPS + 1, dtype=torch.float64)
    return (shift * even / (1 + (shift - 1) * even)).tolist()


def exact_v(x, sigma):
    """Of a flow to values that lie about -1 or 1."""
    variance = sigma**2 + 0.1 * (1 - sigma) ** 2
    mean = torch.tanh(x * (1 - sigma) / variance)
    x0 = mean + 0.1 * (1 - sigma) * (x - (1 - sigma) * mean) / variance
    return (x - x0) / sigma


class Block(nn.Module):
    def __init__(self, ran):
        super().__init__()
        self.ran = ran

    def forward(self, hidden_states):
        self.ran.append(self)
        return hidden_states * 1.01


class Model(nn.Module):
    """`forward` is for text. The flow has methods of its own."""

    def __init__(self):
        super().__init__()
        self.ran = []
        self.blocks = nn.ModuleList(Block(self.ran) for _ in range(3))

    def forward(self, tokens):
        for block in self.blocks:
            tokens = block(tokens)
        return tokens

    def flow(self, x, timestep):
        return exact_v(self(x) / 1.01**3, timestep)

    def flow_once(self, x, timestep):
        return self.flow(x, timestep)


class PackedModel(Model):
    """As MiniMax-H3: video and audio rows lie among others in one sequence, and the outputs are -v."""

    def forward(self, *, x, audio_x, unique_timesteps, inverse_indices, video, audio):
        super().forward(x)
        sigma = 1 - unique_timesteps[inverse_indices][:, None]
        return -exact_v(x[0, video], sigma[video]), -exact_v(audio_x[0, audio], sigma[audio])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def psnr(got, expected):
    return float(-10 * (got - expected).square().mean().log10())


@torch.no_grad()
def flow_loop(model):
    x = noise(1, 80, 8)
    sigmas = sigmas_with(3)
    for step in range(STEPS):
        assert torch.equal(
            model(torch.full((1, 2, 8), float(step))), torch.full((1, 2, 8), step * 1.0) * 1.01 * 1.01 * 1.01
        )
        x = x + (sigmas[step + 1] - sigmas[step]) * model.flow_once(x, sigmas[step])
    return x


@pytest.mark.parametrize(("settings", "blocks"), [({"speedup": 3}, 8 * 3), ({"threshold": 0}, STEPS * 3)])
def test_only_calls_through_the_entry_are_cached(settings, blocks):
    model = Model()
    expected = flow_loop(model)
    model.ran.clear()
    cache = dbcache.enable_cache(model, **settings)
    with cache.request(sigmas=sigmas_with(3), entry=Entry(model, ("flow_once", "flow"))):
        got = flow_loop(model)
    assert len(model.ran) == STEPS * 3 + blocks
    assert len(cache.stats.decisions) == STEPS
    assert psnr(got, expected) > 25
    assert "flow" not in vars(model)


@torch.inference_mode()
def packed_loop(model):
    """It reuses its buffers, and overwrites the outputs."""
    video = torch.arange(100, 300)
    audio = torch.arange(10, 30)
    rows = [noise(200, 8), noise(20, 4)]
    buffers = {"x": torch.zeros(1, 300, 8), "audio_x": torch.zeros(1, 300, 4)}
    schedules = [sigmas_with(6), sigmas_with(1)]
    for step in range(STEPS):
        buffers["x"][0, video] = rows[0]
        buffers["audio_x"][0, audio] = rows[1]
        times = torch.full((300,), 1 - schedules[0][step])
        times[audio] = 1 - schedules[1][step]
        unique, inverse = times.unique(return_inverse=True)
        outputs = model(**buffers, unique_timesteps=unique, inverse_indices=inverse, video=video, audio=audio)
        for x, output, sigmas in zip(rows, outputs, schedules, strict=True):
            x.add_(output.mul_(sigmas[step] - sigmas[step + 1]))
    return rows


def rows_of(call):
    return {
        "x": call["x"][0, call["video"]],
        "audio_x": call["audio_x"][0, call["audio"]],
        "timestep": call["unique_timesteps"],
    }


def test_packed_streams_are_forecast_on_their_own_sigmas():
    model = PackedModel()
    expected = packed_loop(model)
    cache = dbcache.enable_cache(model, speedup=2)

    def run(*shifts, **changes):
        model.ran.clear()
        sigmas = [sigmas_with(shift) for shift in shifts]
        with cache.override(**changes), cache.request(sigmas=sigmas, entry=Entry(view=rows_of)):
            return packed_loop(model)

    assert all(map(torch.equal, run(6, 1, speedup=1), expected))
    on_the_videos = run(6)
    video, audio = run(6, 1)
    assert len(model.ran) == 3 * STEPS // 2
    assert not cache.stats.notes
    assert psnr(video, expected[0]) > 30
    assert psnr(audio, expected[1]) > max(30, psnr(on_the_videos[1], expected[1]))


class TwoStreams(Model):
    def forward(self, x, audio, timestep, audio_timestep):
        super().forward(x)
        return exact_v(x, timestep / 1000), exact_v(audio, audio_timestep / 1000)


@torch.no_grad()
def loop_with_local_schedulers(model):
    schedulers = [FlowMatchEulerDiscreteScheduler(shift=shift) for shift in (6, 1)]
    for scheduler in schedulers:
        scheduler.set_timesteps(STEPS)
    latents = [noise(1, 80, 8), noise(1, 20, 4)]
    for times in zip(*(scheduler.timesteps for scheduler in schedulers), strict=True):
        steps = zip(schedulers, model(*latents, *times), times, latents, strict=True)
        latents = [scheduler.step(v, time, x).prev_sample for scheduler, v, time, x in steps]
    return latents


def test_schedulers_in_local_variables_are_found_for_each_loop():
    model = TwoStreams()
    expected = loop_with_local_schedulers(model)
    model.ran.clear()
    requests = []
    cache = dbcache.enable_cache(model, speedup=2, on_request=requests.append)
    with local_schedulers(FlowMatchEulerDiscreteScheduler) as find, cache.request(scheduler=find):
        first = loop_with_local_schedulers(model)
        second = loop_with_local_schedulers(model)
    assert len(model.ran) == 3 * STEPS
    assert [(stats.completed, list(stats.notes)) for stats in requests] == [(True, [])] * 2
    assert all(map(torch.equal, first, second))
    assert min(map(psnr, first, expected)) > 30


def test_requests_that_overlap_keep_their_entries_and_leave_none_behind():
    model = Model()
    cache = dbcache.enable_cache(model, speedup=3)
    first_is_in = threading.Event()
    second_is_in = threading.Event()

    def first():
        with cache.request(sigmas=sigmas_with(3), entry=Entry(model, ("flow",))):
            first_is_in.set()
            second_is_in.wait(10)

    thread = threading.Thread(target=first)
    thread.start()
    first_is_in.wait(10)
    with cache.request(sigmas=sigmas_with(3), entry=Entry(model, ("flow",))):
        second_is_in.set()
        thread.join()
        flow_loop(model)
    assert len(model.ran) == STEPS * 3 + 8 * 3
    assert "flow" not in vars(model)
