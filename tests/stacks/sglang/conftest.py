import pytest

from tests.stacks.sglang import launch
from tests.stacks.sglang.checkpoints import save_flux, save_wan


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    parent = tmp_path_factory.mktemp("checkpoints")
    return {"wan": save_wan(parent), "flux": save_flux(parent)}


@pytest.fixture(scope="session")
def serve(checkpoints, tmp_path_factory):
    """Starts a server, sends it the requests in order, and stops it. The outcomes have the requests' names."""

    def serve(model, variables, requests, *arguments):
        small = ["--warmup-resolutions", "96x96", "--warmup-num-frames", 9, "--flow-shift", 5]
        if model == "flux":
            small = ["--warmup-resolutions", "32x32"]
        folder = tmp_path_factory.mktemp(model)
        with launch.serve(folder, variables, "--model-path", checkpoints[model], *small, *arguments) as server:
            send = server.video if model == "wan" else server.image
            return {"startup": server.startup} | {name: send(**body) for name, body in requests.items()}

    return serve


@pytest.fixture
def generate(checkpoints, tmp_path):
    """`sglang generate` on Wan2.2, for the clip of `launch.CLIP`."""

    def generate(variables, *arguments):
        clip = ["--prompt", launch.CLIP["prompt"], "--height", 256, "--width", 256, "--num-frames", 9, "--seed", 0]
        sampling = ["--num-inference-steps", 40, "--guidance-scale", 4, "--guidance-scale-2", 4, "--flow-shift", 5]
        return launch.generate(tmp_path, variables, "--model-path", checkpoints["wan"], *clip, *sampling, *arguments)

    return generate
