"""A threaded HTTP server on one copy of the weights. Each request has its own cache settings and stats.

    DBCACHE_SPEEDUP=2 DBCACHE_AUDIT=0.02 python examples/server.py --port 8000
    curl 127.0.0.1:8000 -d '{"prompt": "a red circle moving left on grass", "cache": {"speedup": 3}}'
    curl 127.0.0.1:8000/metrics

The environment gives the settings, and a request's "cache" changes those that it names. The answer holds the clip
as a base64 GIF, and the stats.
`--self-test` sends requests at once, checks that each gives what it gives alone, and exits.

It needs `pip install prometheus-client`.
"""

import argparse
import base64
import copy
import http.client
import io
import json
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

import torch
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from dbcache import DBCacheConfig, enable_cache
from dbcache.demo import PROMPTS, load_pipeline
from dbcache.stats import Stats

MAX_BYTES = 65536


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int = Field(40, ge=1, le=200)
    # Not every setting: a profile would name a file on the server.
    cache: dict[Literal["enabled", "speedup", "plan", "threshold", "warmup", "mask", "payback"], Any] = {}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "dbcache", "registry": self.registry}
        self.requests = Counter("requests", "Denoising loops, by how they ended", ["outcome"], **ours)
        self.blocks = Counter("blocks", "Blocks, by whether they ran", ["fate"], **ours)
        self.notes = Counter("notes", "Notes, by the code that docs/troubleshooting.md lists", ["code"], **ours)
        self.seconds = Histogram("loop_seconds", "Wall-clock of a loop", buckets=[2**n for n in range(-2, 11)], **ours)
        self.psnr = Histogram("audited_psnr", "PSNR of each audited sample, in dB", buckets=range(10, 55, 5), **ours)

    def record(self, stats: Stats) -> None:
        self.requests.labels("completed" if stats.completed else "failed").inc()
        self.blocks.labels("run").inc(stats.blocks_run)
        self.blocks.labels("skipped").inc(stats.blocks_total - stats.blocks_run)
        for code in stats.note_codes:
            self.notes.labels(code).inc()
        if stats.completed:
            self.seconds.observe(stats.seconds)
        for psnr in stats.audited_psnr or ():
            self.psnr.observe(psnr)


class Service:
    def __init__(self, config: DBCacheConfig) -> None:
        self.config = config
        self.metrics = Metrics()
        self.shared = load_pipeline()
        self.shared.set_progress_bar_config(disable=True)

    def generate(self, job: Job) -> dict[str, Any]:
        # Pipelines and schedulers hold the state of a call, so each request gets its own. The weights are shared.
        pipe = copy.copy(self.shared)
        pipe.scheduler = copy.deepcopy(self.shared.scheduler)
        cache = enable_cache(pipe, self.config, on_request=self.metrics.record)
        with cache.override(**job.cache):
            gif = draw(pipe, job)
        return {"gif": gif, "stats": cache.stats.to_dict()}


def draw(pipe: Any, job: Job) -> str:
    generator = torch.Generator().manual_seed(job.seed)
    frames = pipe(job.prompt, num_inference_steps=job.steps, generator=generator, output_type="pil").frames[0]
    gif = io.BytesIO()
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=200, loop=0)
    return base64.b64encode(gif.getvalue()).decode()


def make_server(port: int, service: Service) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path == "/metrics":
                self.send(200, generate_latest(service.metrics.registry), CONTENT_TYPE_LATEST)
            else:
                self.send_error(404)

        def do_POST(self) -> None:
            try:
                size = int(self.headers.get("Content-Length", 0))
                if not 0 < size <= MAX_BYTES:
                    raise ValueError(f"send a JSON body of at most {MAX_BYTES} bytes")
                status = 200
                answer = service.generate(Job.model_validate_json(self.rfile.read(size)))
            except ValueError as error:
                status = 400
                answer = {"error": str(error)}
            except Exception:
                traceback.print_exc()
                status = 500
                answer = {"error": "the request failed; the server's log says why"}
            self.send(status, json.dumps(answer).encode(), "application/json")

        def send(self, status: int, body: bytes, kind: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def self_test(port: int) -> None:
    def post(job: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        connection.request("POST", "/", json.dumps(job))
        with connection.getresponse() as response:
            answer = json.load(response)
        answer.get("stats", {}).pop("seconds", None)  # no two runs take the same time
        return response.status, answer

    settings = [{"enabled": False}, {"threshold": 0.4, "warmup": 2}, {"speedup": 2}, {"mask": "101"}]
    jobs = [{"prompt": PROMPTS[i], "seed": i, "steps": 8 + i, "cache": own} for i, own in enumerate(settings)]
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
    try:
        config = DBCacheConfig.from_env()
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.self_test:  # an audited request is answered uncached, so two answers might differ
        config = config.replace(audit=0)

    with make_server(0 if options.self_test else options.port, Service(config)) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        if options.self_test:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self_test(server.server_port)
            server.shutdown()
        else:
            server.serve_forever()


if __name__ == "__main__":
    main()
