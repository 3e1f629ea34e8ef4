"""Running the real `sglang` command, and reading what the witness plugin saw."""

import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import PIL.Image
import requests
import torch

from dbcache.demo import PROMPTS

ROOT = Path(__file__).parents[3]
SITE = Path(__file__).parent / "site"
PATIENCE = 500  # seconds
# The latents of this clip have the size of the bundled model's frames.
CLIP = {"prompt": PROMPTS[0], "size": "256x256", "num_frames": 9, "num_inference_steps": 40, "seed": 0}
CLIP |= {"guidance_scale": 4, "guidance_scale_2": 4}
FP32 = ("--dit-precision", "fp32", "--text-encoder-precisions", "fp32")


@dataclass
class Outcome:
    """One request. `blocks` has, for each rank, how many blocks ran in each step."""

    log: str
    error: str | None = None
    blocks: list[list[int]] | None = None
    noise: torch.Tensor | None = None
    latents: torch.Tensor | None = None
    audio: torch.Tensor | None = None
    graphs: int = 0  # the runs of compiled graphs
    offloaded: int = 0  # the most weights that were off the device after a step
    prompt_caches: int = 0  # how often LTX-2 projected its prompt once for a whole loop

    @property
    def lines(self):
        return lines_of(self.log)


def lines_of(log):
    """The plugin's lines, without their time stamps."""
    return re.findall(r"\] (dbcache[: ].*)", log)


def distance(latents, reference):
    return float((latents.float() - reference.float()).norm() / reference.float().norm())


def png():
    file = io.BytesIO()
    PIL.Image.linear_gradient("L").convert("RGB").save(file, "PNG")
    return file.getvalue()


def data_url(kind, content):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def check_padded(sharded, alone):
    """SGLang attends to its padding, so even its uncached picture differs from one rank's. The work must not."""
    for name in ("speedup, padded", "rule, padded"):
        first, second = sharded[name].blocks
        assert first == second and sum(first) == sum(alone[name].blocks[0]) < sum(alone["off, padded"].blocks[0]), name


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(folder, variables):
    """Python finds the witness by its entry point, as it finds any installed plugin."""
    metadata = folder / "witness-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: witness\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.multimodal_gen.plugins]\nwitness = witness:register\n")
    return {
        **{name: text for name, text in os.environ.items() if not name.startswith(("DBCACHE_", "SGLANG_"))},
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(SITE), str(folder)]),
        "WITNESS_FOLDER": str(folder),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DIFFUSION_CACHE_ROOT": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        **variables,
    }


class Command:
    def __init__(self, folder, variables, verb, arguments):
        self.folder, self.port, self._read = folder, free_port(), 0
        ports = ["--port", self.port, "--master-port", free_port(), "--scheduler-port", free_port()]
        line = [Path(sys.executable).with_name("sglang"), verb, "--host", "127.0.0.1", *ports, *arguments]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, line)),
                env=environment(folder, variables),
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def news(self):
        """What has been logged since the last look."""
        text = (self.folder / "log").read_text(errors="replace")
        news, self._read = text[self._read :], len(text)
        return news

    def outcome(self, error):
        files = sorted(self.folder.glob("rank*.pt"))
        records = [torch.load(file) for file in files]
        for file in files:
            file.unlink()
        if error is not None:
            return Outcome(self.news(), error)
        return Outcome(self.news(), **records[0] | {"blocks": [record["blocks"] for record in records]})

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Server(Command):
    def wait_until_ready(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if self._call("get", "/health").ok:
                    self.startup = self.news()
                    return
            time.sleep(0.5)
        raise RuntimeError(f"sglang serve did not start:\n{self.news()[-6000:]}")

    def video(self, **body):
        job = self._call("post", "/v1/videos", json=body).json()
        while job.get("status") in ("queued", "in_progress"):
            time.sleep(0.5)
            job = self._call("get", f"/v1/videos/{job['id']}").json()
        if job.get("status") != "completed":
            return self.outcome(str(job))
        assert self._call("get", f"/v1/videos/{job['id']}/content").content[4:8] == b"ftyp"  # an MP4 file
        return self.outcome(None)

    def image(self, picture=None, **body):
        """With the bytes of a `picture`, it is an edit."""
        body["response_format"] = "b64_json"
        if picture is None:
            answer = self._call("post", "/v1/images/generations", json=body)
        else:
            form = {name: value if isinstance(value, str) else json.dumps(value) for name, value in body.items()}
            answer = self._call("post", "/v1/images/edits", data=form, files={"image": ("picture.png", picture)})
        return self.outcome(None if answer.ok else answer.text)

    def _call(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request(method, f"http://127.0.0.1:{self.port}{path}", timeout=PATIENCE, **options)


@contextmanager
def serve(folder, variables, *arguments):
    server = Server(folder, variables, "serve", arguments)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def generate(folder, variables, *arguments):
    command = Command(folder, variables, "generate", arguments)
    try:
        status = command.process.wait(PATIENCE)
    finally:
        command.stop()
    return command.outcome(f"exit status {status}" if status else None)
