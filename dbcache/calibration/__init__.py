"""Calibration: fit a clock and shifts on some requests, keep what wins on others, and check a floor on yet others."""

from dbcache.calibration.own_loop import Calibration
from dbcache.calibration.pipeline import calibrate

__all__ = ["Calibration", "calibrate"]
