"""A threaded HTTP server on one copy of the weights. Each request has its own cache settings and stats.

    python examples/server.py --port 8000
    curl 127.0.0.1:8000 -d '{"prompt": "a red circle moving left on grass", "cache": {"speedup": 3}}'

The answer holds the clip as a base64 GIF, and the stats. `--self-test` sends requests at once, checks that each
gives what it gives alone, and exits.
"""

import argparse
import base64
import copy
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field

from dbcache import DBCacheConfig, enable_cache
from dbcache.demo import PROMPTS, load_pipeline

MAX_BYTES = 65536


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int = Field(40, ge=1, le=200)
    # Not every setting: a profile would name a file on the server.
    cache: dict[Literal["enabled", "speedup", "threshold", "warmup", "mask", "payback"], Any] = {}


def generate(shared: Any, job: Job) -> dict[str, Any]:
    # Pipelines and schedulers hold the state of a call, so each request gets its own. The weights are shared.
    pipe = copy.copy(shared)
    pipe.scheduler = copy.deepcopy(shared.scheduler)
    cache = enable_cache(pipe, DBCacheConfig.model_validate(job.cache))

    generator = torch.Generator().manual_seed(job.seed)
    frames = pipe(job.prompt, num_inference_steps=job.steps, generator=generator, output_type="pil").frames[0]
    gif = io.BytesIO()
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=200, loop=0)
    return {"gif": base64.b64encode(gif.getvalue()).decode(), "stats": cache.stats.to_dict()}


def make_server(port: int) -> ThreadingHTTPServer:
    shared = load_pipeline()
    shared.set_progress_bar_config(disable=True)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                size = int(self.headers.get("Content-Length", 0))
                if not 0 < size <= MAX_BYTES:
                    raise ValueError(f"send a JSON body of at most {MAX_BYTES} bytes")
                status, answer = 200, generate(shared, Job.model_validate_json(self.rfile.read(size)))
            except ValueError as error:
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def self_test(port: int) -> None:
    def post(job: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        connection.request("POST", "/", json.dumps(job))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    settings = [{"enabled": False}, {"threshold": 0.4, "warmup": 2}, {"speedup": 2}, {"mask": "101"}]
    jobs = [{"prompt": PROMPTS[i], "seed": i, "steps": 12 + i, "cache": own} for i, own in enumerate(settings)]
    alone = [post(job) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(post, jobs))

    for own, (status, answer) in zip(settings, together, strict=True):
        print(own, status, answer.get("error") or "{blocks_run} of {blocks_total} blocks".format(**answer["stats"]))
    if together != alone or [status for status, _ in together] != [200, 200, 200, 400]:
        raise SystemExit("self-test failed")
    print("each request equals its run alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--self-test", action="store_true")
    options = parser.parse_args()

    with make_server(0 if options.self_test else options.port) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        if options.self_test:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self_test(server.server_port)
            server.shutdown()
        else:
            server.serve_forever()


if __name__ == "__main__":
    main()
