import sys

import pytest

from dbcache.cli import main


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
