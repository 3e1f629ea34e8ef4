"""The real server, with a copy of this repository in its custom_nodes/."""

import asyncio
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import pytest
import requests
from safetensors.torch import load_file

from subjects.pretrained import psnr

pytestmark = pytest.mark.stack
ROOT = Path(__file__).parents[3]
EXAMPLES = {path.stem: json.loads(path.read_text()) for path in (ROOT / "example_workflows").glob("*.json")}
TEXT_EVENT = 3
FOLDERS = {"UNETLoader": "diffusion_models", "CLIPLoader": "text_encoders", "VAELoader": "vae"}


class Server:
    def __init__(self, base, port):
        self.base, self.url, self.session = base, f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False

    def get(self, path):
        return self.session.get(self.url + path, timeout=60).json()

    def example(self, name):
        """As the page posts it. A node's widgets have their values in the order of its inputs."""
        graph, workflow = EXAMPLES[name], {}
        sources = {link: [str(node), slot] for link, node, slot, *_ in graph["links"]}
        for node in graph["nodes"]:
            order = self.get(f"/object_info/{node['type']}")[node["type"]]["input_order"]
            linked = {each["name"]: sources[each["link"]] for each in node["inputs"] if each.get("link")}
            sockets = {each["name"] for each in node["inputs"] if "widget" not in each}
            widgets = [each for each in order["required"] + order.get("optional", []) if each not in sockets]
            values = [value for value in node.get("widgets_values", ()) if value != "randomize"]
            inputs = linked | dict(zip(widgets, values, strict=False))
            workflow[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
        return workflow

    def run(self, workflow, client=None):
        posted = {"prompt": workflow, "client_id": client}
        answer = self.session.post(f"{self.url}/prompt", json=posted, timeout=60).json()
        assert "prompt_id" in answer and answer["node_errors"] == {}, answer
        while not (history := self.get(f"/history/{answer['prompt_id']}")):
            time.sleep(0.2)
        return history[answer["prompt_id"]]

    @property
    def log(self):
        return (self.base / "log").read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    shutil.copytree(ROOT / "dbcache", (clone := base / "custom_nodes" / "dbcache") / "dbcache")
    for name in ("__init__.py", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    shutil.copy(Path(__file__).with_name("bundled_nodes.py"), base / "custom_nodes")
    for node in (node for example in EXAMPLES.values() for node in example["nodes"]):
        for name in node.get("widgets_values", ()):
            if str(name).endswith(".safetensors"):  # empty files pass for the models while a workflow is validated
                (folder := base / "models" / FOLDERS[node["type"].removeprefix("Dual")]).mkdir(
                    parents=True, exist_ok=True
                )
                (folder / name).touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--cpu", "--port", str(port), "--base-directory", base, "--disable-api-nodes"]
    options += ["--database-url", "sqlite:///:memory:"]
    with (base / "log").open("w") as log:
        command = [sys.executable, Path(os.environ["COMFYUI"]) / "main.py", *options]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=base)
    try:
        server = Server(base, port)
        while "To see the GUI" not in server.log:
            assert process.poll() is None, server.log
            time.sleep(0.5)
        yield server
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", ["DBCache", "DBCacheCalibrate"])
def test_the_nodes_load_from_the_clone_and_explain_themselves(server, name):
    node = server.get(f"/object_info/{name}")[name]
    assert node["python_module"] == "custom_nodes.dbcache" and node["description"]
    assert all(
        options["tooltip"] for _, options in (node["input"]["required"] | node["input"].get("optional", {})).values()
    )


@pytest.mark.parametrize("name", ["wan2.2-t2v", "flux", "minimax-h3"])
def test_an_example_validates_and_fails_only_for_want_of_weights(server, name):
    (failure,) = (
        data for kind, data in server.run(server.example(name))["status"]["messages"] if kind == "execution_error"
    )
    assert "Loader" in failure["node_type"]


def on_the_bundled_model(example, cached):
    """The example for Wan2.2, from its cache nodes to its samplers."""
    workflow = {key: example[key] for key in ("5", "6", "11", "12")}
    workflow["1"] = {"class_type": "BundledWan", "inputs": {}}
    workflow["13"] = {"class_type": "SaveLatent", "inputs": {"samples": ["12", 0], "filename_prefix": str(cached)}}
    workflow["11"]["inputs"] |= {"latent_image": ["1", 4], "end_at_step": 17}
    workflow["12"]["inputs"] |= {"start_at_step": 17}
    for expert, (node, sampler) in enumerate((("5", "11"), ("6", "12"))):
        workflow[node]["inputs"]["model"] = ["1", expert]
        workflow[sampler]["inputs"] |= {"positive": ["1", 2], "negative": ["1", 3]}
        workflow[sampler]["inputs"] |= {} if cached else {"model": ["1", expert]}
    return workflow


def test_a_posted_workflow_runs_and_logs_a_line_for_each_sampler(server):
    latents = []
    for cached in (True, False):
        history = server.run(on_the_bundled_model(server.example("wan2.2-t2v"), cached))
        assert history["status"]["status_str"] == "success", server.log[-3000:]
        latents.append(load_file(next((server.base / "output").glob(f"{cached}*")))["latent_tensor"])
    assert re.findall(r"dbcache: euler made (\d+) model calls of (\d+)", server.log) == [("8", "17"), ("9", "23")]
    assert 35 < psnr(*latents) < 100


def test_each_node_is_sent_what_its_run_did(server):
    workflow = on_the_bundled_model(server.example("wan2.2-t2v"), "shown")
    assert "computed_steps" not in workflow["5"]["inputs"]  # it was saved before the node had that input
    workflow["6"]["inputs"]["computed_steps"] = 6
    workflow["11"]["inputs"]["noise_seed"] = 1

    async def texts():
        found = {}
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=page") as page:
            await asyncio.to_thread(server.run, workflow, "page")
            while len(found) < 2:
                data = (await page.receive(timeout=30)).data
                if isinstance(data, bytes) and struct.unpack(">II", data[:8]) == (TEXT_EVENT, 1):
                    found[data[8:9].decode()] = data[9:].decode()
        return found

    shown = asyncio.run(texts())
    assert re.fullmatch(r"euler made 8 model calls of 17\.\nSkipped steps: [-\d, ]+\.", shown["5"])
    assert shown["6"].startswith("⚠ 23 steps cannot bear computed_steps=6") and "made 6 model calls of 23" in shown["6"]


def test_its_requirements_leave_the_hosts_libraries_alone():
    asked = subprocess.run(
        [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "--requirement", ROOT / "requirements.txt"],
        capture_output=True,
        text=True,
    )
    assert asked.returncode == 0 and "pydantic" in asked.stdout
    assert not re.search(r"satisfied: (torch|diffusers|transformers|numpy)", asked.stdout)
