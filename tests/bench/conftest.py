import sys

import pytest

from dbcache.cli import main


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than a tiny model's whole run."""
    monkeypatch.setattr("dbcache.bench.plot.svg", lambda panels: "")


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `dbcache ...` in this process, and give its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dbcache", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
