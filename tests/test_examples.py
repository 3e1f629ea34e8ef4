"""The examples, run as their docstrings say."""

import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return capsys.readouterr().out


def test_a_loop_of_ones_own_skips_blocks_and_stays_close(monkeypatch, capsys):
    printed = output_of("own_loop.py", monkeypatch, capsys)
    assert float(re.search(r"([\d.]+)x less work", printed)[1]) > 1.5
    assert float(re.search(r"([\d.]+) dB", printed)[1]) > 20
    assert "transformer_2 1" in printed


def test_the_servers_requests_have_their_own_settings_and_stats(monkeypatch, capsys):
    printed = output_of("server.py", monkeypatch, capsys, "--self-test")
    off, threshold, speedup = (int(ran) / int(total) for ran, total in re.findall(r"200 (\d+) of (\d+)", printed))
    assert off == 1
    assert threshold < 0.8
    assert speedup <= 0.5
    assert "400 mask has 3 steps" in printed
    assert "each request equals its run alone" in printed
