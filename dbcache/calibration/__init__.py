"""Calibration: measure plans and shifts on some requests, and keep in a `Profile` what wins on the others."""

from dbcache.calibration.pipeline import calibrate
from dbcache.calibration.stream import Calibration

__all__ = ["Calibration", "calibrate"]
