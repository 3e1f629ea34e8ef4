"""What trials have measured, kept in the user's cache folder so that a killed calibration resumes."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from dbcache.files import whole
from dbcache.stats import logger

KEPT_SECONDS = 7 * 24 * 3600  # for what no calibration has come back to


class Store:
    """A folder for each call. Whatever cannot be read or written is just measured again."""

    def __init__(self, writes: bool) -> None:
        self._root, self._reads, self._writes = user_cache_path("dbcache") / "calibration", writes, writes
        with suppress(OSError):
            for folder in self._root.iterdir() if writes else ():
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    self.discard(folder.name)

    def load(self, key: str, name: str) -> Any:
        """Several arrays by name, or one that stays on disk, or None."""
        with suppress(OSError, ValueError, EOFError, BadZipFile):
            found = np.load(self._root / key / name, mmap_mode="r") if self._reads else None
            return found if found is None or isinstance(found, np.ndarray) else dict(found)
        return None

    def save(self, key: str, name: str, write: Callable[[BinaryIO], None]) -> None:
        try:
            if self._writes:
                self._root.mkdir(parents=True, exist_ok=True)
                (self._root / key).mkdir(mode=0o700, exist_ok=True)
                with whole(self._root / key / name) as file:
                    write(file)
        except OSError as error:
            self._writes = False
            logger.warning("calibration goes on, but could not resume if killed: %s. Set XDG_CACHE_HOME", error)

    def discard(self, key: str) -> None:
        if self._reads:
            shutil.rmtree(self._root / key, ignore_errors=True)
