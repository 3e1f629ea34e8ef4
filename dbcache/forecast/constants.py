"""The forecaster's constants. `python -m training.constants` fits them, and writes their values into this file."""

from typing import NamedTuple


class Constants(NamedTuple):
    small_onset: float = 0.04  # the share of signal at which the layout begins to settle, in a small latent
    large_onset: float = 0.012
    clipped_onset: float = 0.022  # a factor. Clipping the first, wild guesses of x0 decides much of the layout
    small_growth: float = 0.8  # the power of the signal by which an early error grows
    large_growth: float = 2.9
    large_detail: float = 20.0  # the weight of a late error, which blurs the picture, beside that of a grown one
    tail: float = 0.1  # the sigma below which the clock stops speeding up
    by_steps: float = 1.0  # what the steps themselves add to the clock, in all
    open_end: float = 5.0  # the cost of a gap at the end, where no payback follows, over that of any other
    switch_gap: float = 12.0  # the same, for a gap that ends at the switch of experts
    memory: float = 1.0  # for how long, on the clock, v keeps its direction
    jitter: float = 0.006  # the part of each v that no other step foretells
    leeway: float = 0.3  # the trust in a move that is at right angles to the one before
    top_speed: float = 1.4  # of v on the clock, relative to its size, at which the trust is halved
    follows: float = 0.6  # how far a smooth model's x0 follows a shift of x
    follows_noise: float = 0.68  # the same, for the noise that a scheduler adds


CONSTANTS = Constants()
