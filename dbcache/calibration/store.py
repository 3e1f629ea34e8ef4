"""What trials have measured, kept in the user's cache folder so that a killed calibration resumes."""

import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from dbcache.files import whole
from dbcache.stats import logger

KEPT_SECONDS = 7 * 24 * 3600  # for what no calibration has come back to


class Store:
    """A folder for each request, and a file for each trial. Whatever cannot be read or written is measured again."""

    def __init__(self) -> None:
        self._root = user_cache_path("dbcache") / "calibration"
        self._can_write = True
        with suppress(OSError):
            for folder in self._root.iterdir():
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    self.discard(folder.name)

    def load(self, request: str, trial: str) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, EOFError, BadZipFile), (self._root / request / trial).open("rb") as file:
            return dict(np.load(file))
        return None

    def save(self, request: str, trial: str, arrays: Mapping[str, Any]) -> None:
        if not self._can_write:
            return
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            (self._root / request).mkdir(mode=0o700, exist_ok=True)
            with whole(self._root / request / trial) as file:
                np.savez(file, **arrays)
        except OSError as error:
            self._can_write = False
            logger.warning("calibration goes on, but could not resume if killed: %s. Set XDG_CACHE_HOME", error)

    def discard(self, request: str) -> None:
        shutil.rmtree(self._root / request, ignore_errors=True)
