"""The examples, run as their docstrings say."""

import http.client
import json
import re
import runpy
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dbcache.demo import PROMPTS
from subjects.loops import WanStyle

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return capsys.readouterr().out


def test_a_loop_of_ones_own_skips_blocks_and_stays_close(monkeypatch, capsys):
    printed = output_of("own_loop.py", monkeypatch, capsys)
    assert float(re.search(r"([\d.]+)x less work", printed)[1]) >= 3
    assert float(re.search(r"([\d.]+) dB", printed)[1]) > 35


def test_the_example_for_wans_repository_speeds_up_a_loop_of_that_style():
    wan = WanStyle()
    cache = runpy.run_path(str(EXAMPLES / "wan_repository.py"))["speed_up"](wan, steps=24, speedup=3)
    wan.generate(PROMPTS[:1], steps=24)
    assert sum(expert.calls for expert in wan.experts) == 16
    assert cache.stats.completed and not cache.stats.notes


@pytest.mark.slow
def test_the_servers_requests_have_their_own_settings_and_stats(monkeypatch, capsys):
    printed = output_of("server.py", monkeypatch, capsys, "--self-test")
    off, threshold, speedup = (int(ran) / int(total) for ran, total in re.findall(r"200 (\d+) of (\d+)", printed))
    assert off == 1
    assert threshold < 0.8
    assert speedup <= 0.5
    assert "400 mask has 3 steps" in printed
    assert "each request equals its run alone" in printed


@contextmanager
def serving(monkeypatch, *arguments):
    """The server as its command starts it, on a free port. Yields a function that sends it a request."""
    started, ready = [], threading.Event()

    def announce(server):
        started.append(server)
        ready.set()
        BaseServer.serve_forever(server, poll_interval=0.01)

    def send(path="/", **job):
        connection = http.client.HTTPConnection(*started[0].server_address, timeout=300)
        connection.request("POST" if job else "GET", path, json.dumps(job) if job else None)
        with connection.getresponse() as response:
            return json.load(response) if job else response.read().decode()

    monkeypatch.setattr(ThreadingHTTPServer, "serve_forever", announce)
    monkeypatch.setattr(sys, "argv", ["server.py", "--port=0", *arguments])
    thread = threading.Thread(target=runpy.run_path(str(EXAMPLES / "server.py"))["main"], daemon=True)
    thread.start()
    assert ready.wait(300)
    try:
        yield send
    finally:
        started[0].shutdown()
        thread.join()


def metrics(send):
    samples = (sample for family in text_string_to_metric_families(send("/metrics")) for sample in family.samples)
    return {" ".join([each.name.removeprefix("dbcache_"), *each.labels.values()]): each.value for each in samples}


JOB = {"prompt": PROMPTS[0], "steps": 12}


def test_the_server_follows_the_environment_and_counts_every_request(monkeypatch):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "2")
    with serving(monkeypatch) as send:
        stats = send(**JOB)["stats"]
        assert "mask has 3 steps" in send(**JOB, cache={"mask": "101"})["error"]
        exact = send(**JOB | {"steps": 2}, cache={"threshold": 1e-9})["stats"]
        counted = metrics(send)
    assert stats["config"]["speedup"] == 2
    assert 2 * stats["blocks_run"] <= stats["blocks_total"]
    assert (counted["requests_total completed"], counted["requests_total failed"]) == (2, 1)
    assert counted["blocks_total run"] == stats["blocks_run"] + exact["blocks_total"]
    assert counted["blocks_total skipped"] == stats["blocks_total"] - stats["blocks_run"]
    assert counted["notes_total nothing_skipped"] == 1
    assert counted["loop_seconds_sum"] == pytest.approx(stats["seconds"] + exact["seconds"])


def test_the_server_does_not_start_on_a_bad_setting(monkeypatch, capsys):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "fast")
    with pytest.raises(SystemExit, match="2"):
        output_of("server.py", monkeypatch, capsys, "--port=0")
    assert "DBCACHE_SPEEDUP is 'fast'" in capsys.readouterr().err


def test_the_servers_audit_reaches_its_answer_and_its_metrics(monkeypatch):
    monkeypatch.setenv("DBCACHE_SPEEDUP", "2")
    monkeypatch.setenv("DBCACHE_AUDIT", "1")
    with serving(monkeypatch) as send:
        (psnr,) = send(**JOB)["stats"]["audited_psnr"]
        counted = metrics(send)
    assert 5 < psnr < 100
    assert (counted["audited_psnr_sum"], counted["requests_total completed"]) == (pytest.approx(psnr), 1)
