"""The kinds of session, by what tells them their steps: marks, a list of sigmas, a count of calls, or a scheduler."""

from dbcache.engine.steps.counted import CountedSession
from dbcache.engine.steps.marked import MarkedSession
from dbcache.engine.steps.scheduler import SchedulerSession
from dbcache.engine.steps.sigmas import SigmaSession

__all__ = ["CountedSession", "MarkedSession", "SchedulerSession", "SigmaSession"]
