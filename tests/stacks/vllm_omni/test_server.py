"""`vllm serve --omni`, on the command line that its users type."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from dbcache import demo
from tests.stacks.vllm_omni.engine import BLOCKS, attention_calls

pytestmark = pytest.mark.stack

STEPS = 12
ALL_BLOCKS = 2 * STEPS * BLOCKS


@contextmanager
def serve(model, flags, speedup, tmp_path):
    import httpx  # late, since `make test` collects this file without it

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--omni"]
    command += f"--host 127.0.0.1 --port {port} --enforce-eager {flags}".split()
    command += ["--cache-backend", "dbcache", "--cache-config", json.dumps({"speedup": speedup})]
    log = tmp_path / "log"
    with (
        log.open("w") as file,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=tmp_path, start_new_session=True)
        try:
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()[-3000:]
                time.sleep(1)
            yield client, log
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
            process.wait(60)


@pytest.fixture
def server(checkpoint, tmp_path):
    with serve(checkpoint("t2v"), "--dtype float32 --ulysses-degree 2", 3, tmp_path) as started:
        yield started


def test_minimax_h3_as_the_docs_serve_it(checkpoint, tmp_path):
    extra = {"task": "t2va", "duration": 5, "aspect_ratio": "16:9"}
    form = {"prompt": "A cat", "num_inference_steps": 50, "seed": 0, "size": "64x64", "extra_params": json.dumps(extra)}
    with serve(checkpoint("minimax_h3"), "--trust-remote-code --task-type fl2va", 2, tmp_path) as (client, log):
        response = client.post("/v1/videos/sync", data=form)
        assert response.status_code == 200, response.text
        assert client.post("/v1/videos/sync", data=form | {"quality": "lossless"}).status_code == 200
    assert "50 steps, 25 of 50 calls skipped, 100 of 200 blocks ran" in log.read_text()
    assert "50 steps, 0 of 50 calls skipped" in log.read_text()


def test_mixed_requests(server):
    client, log = server

    def generate(settings):
        form = {"prompt": demo.PROMPTS[0], "size": "128x128", "num_frames": 9, "num_inference_steps": STEPS, "seed": 0}
        before = attention_calls(2)
        response = client.post("/v1/videos/sync", data=form | {"extra_params": json.dumps({"dbcache": settings})})
        return response, [(after - earlier) // 2 for after, earlier in zip(attention_calls(2), before, strict=True)]

    first, first_blocks = generate({})
    assert first.status_code == 200, first.text
    assert first_blocks == [ALL_BLOCKS // 3] * 2
    assert generate({"enabled": False})[1] == [ALL_BLOCKS] * 2
    assert generate({"speedup": 2})[1] == [ALL_BLOCKS // 2] * 2

    refused, blocks = generate({"speedup": "fast"})
    assert refused.is_error and "speedup is 'fast'" in refused.text and blocks == [0, 0]

    again, blocks = generate({})
    assert blocks == first_blocks and again.content == first.content
    assert log.read_text().count("dbcache takes cache-dit's place") == 1
    assert log.read_text().count(f"of {ALL_BLOCKS} blocks ran") == 4
