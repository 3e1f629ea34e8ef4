import functools

import pytest

from tests.stacks.sglang import launch, minimax_h3
from tests.stacks.sglang.checkpoints import MODELS

PICTURES = ("flux", "flux2", "qwen", "qwen_edit", "z_image")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(model):
        name, save = MODELS[model]
        save(folder := tmp_path_factory.mktemp("checkpoint") / name)
        return folder

    return saved


@pytest.fixture(scope="session")
def serve(checkpoint, tmp_path_factory):
    """Starts a server, sends it the requests in order, and stops it. The outcomes have the requests' names."""

    def serve(model, variables, requests, *arguments):
        small = ["--warmup-resolutions", "96x96", "--warmup-num-frames", 9, "--flow-shift", 5]
        if model == "flux":
            small = ["--warmup-resolutions", "32x32"]
        elif model != "wan":
            small = ["--warmup-mode", "off"]
        if model.startswith("h3"):
            small += minimax_h3.arguments(checkpoint(model))
        folder = tmp_path_factory.mktemp(model)
        with launch.serve(folder, variables, "--model-path", checkpoint(model), *small, *arguments) as server:
            send = server.image if model in PICTURES else server.video
            return {"startup": server.startup} | {name: send(**body) for name, body in requests.items()}

    return serve


@pytest.fixture
def generate(checkpoint, tmp_path):
    """`sglang generate` on Wan2.2, for the clip of `launch.CLIP`."""

    def generate(variables, *arguments):
        clip = ["--prompt", launch.CLIP["prompt"], "--height", 256, "--width", 256, "--num-frames", 9, "--seed", 0]
        sampling = ["--num-inference-steps", 40, "--guidance-scale", 4, "--guidance-scale-2", 4, "--flow-shift", 5]
        return launch.generate(tmp_path, variables, "--model-path", checkpoint("wan"), *clip, *sampling, *arguments)

    return generate
