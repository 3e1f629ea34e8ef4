"""Saying how long a calibration will take, and how far it is."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console

from dbcache.calibration.calibrator import MOST_WORK, Cost
from dbcache.calibration.trials import PROBED_STEPS, Probe

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, requests: int, *, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self._expected: list[float] = []  # the seconds of each request
        self._done = 0
        self._began = time.monotonic()
        self._last_line = self._began
        self._console.print(
            f"Calibration takes at most the work of {MOST_WORK * requests} uncached generations. Timing each request..."
        )

    def announce(self, requests: Sequence[tuple[Probe, Cost]]) -> None:
        """Each run takes as long as the probe, and each computed step beyond the probe's adds to that."""
        self._expected = [
            cost.runs * probe.seconds + (cost.computed_steps - cost.runs * PROBED_STEPS) * probe.step_seconds
            for probe, cost in requests
        ]
        if len(requests) > 1:  # the very first run also warms up, and may compile
            second_longest = sorted(self._expected)[-2]
            self._expected = [min(each, second_longest) for each in self._expected]
        self._began = time.monotonic()
        self._last_line = self._began
        self._console.print(f"Calibrating on {len(requests)} requests will take about {_time(sum(self._expected))}.")

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        if now - self._last_line > _SECONDS_BETWEEN_LINES and self._done < len(self._expected):
            self._last_line = now
            pace = (now - self._began) / sum(self._expected[: self._done])
            left = _time(pace * sum(self._expected[self._done :]))
            self._console.print(f"Calibrated on {self._done} of {len(self._expected)} requests, about {left} left.")


def _time(seconds: float) -> timedelta:
    return timedelta(seconds=max(round(seconds), 1))
