"""The forecaster's constants. `python -m training.constants` fits them, and writes their values into this file."""

from typing import NamedTuple


class Constants(NamedTuple):
    onset: float = 0.0085  # the share of signal at which a large latent's layout begins to settle
    tail: float = 0.21  # the sigma below which the clock stops speeding up
    by_steps: float = 0.25  # what the steps themselves add to the clock, in all
    memory: float = 0.7  # for how long, on that clock, v keeps its direction
    jitter: float = 0.0042  # the part of each v that no other step foretells
    growth: float = 0.6  # the power of the signal by which an early error grows
    open_end: float = 2.04  # the cost of a gap at the end, where no payback follows, over that of any other
    small_latent: float = 1.32  # the power of a small latent's size by which its onset is later
    guided_onset: float = 0.6  # factors under guidance
    guided_memory: float = 0.25
    switch_jump: float = 0.5  # of v, from one expert to the next
    switch_gap: float = 30.0  # the cost of a gap that ends there
    error_scale: float = 0.59  # from the summed misses to the estimated error


CONSTANTS = Constants()
