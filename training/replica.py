"""Fit the replica to FLUX.1-dev's published figures, and print the values for `FITTED` in subjects/replica.py.

python -m training.replica    # about 45 minutes on one core
"""

import math

import numpy as np
import torch
from scipy.optimize import minimize

from subjects.likeness import Trial, likeness
from subjects.replica import FITTED

START = {"width": 0.2, "inherited": 0.7, "gain": 1.65, "jitter": 0.03, "rising": 1.8, "coarse": 1.1, "unit": 16.0}
SEEDS = (20, 21, 22, 23)  # not the benchmarks'


def figures(values):
    return likeness([Trial("published", 1.0, "Euler", seed, fitted=values) for seed in SEEDS])


def misfit(values):
    """In squares of dB. The differences between plans count threefold: plans are what the replica is to judge."""
    if values["inherited"] > 0.95 or values["width"] > 0.6:
        return math.inf
    return sum(
        (5 * math.log(ours / theirs)) ** 2
        if "%" in name
        else (3 if "over SeaCache" in name else 1) * (ours - theirs) ** 2
        for name, (theirs, ours) in figures(values).items()
    )


def main():
    torch.set_num_threads(1)

    def values(logs):
        return {name: round(START[name] * math.exp(log), 3) for name, log in zip(FITTED, logs, strict=True)}

    simplex = np.vstack([np.zeros(len(START)), 0.25 * np.eye(len(START))])
    options = {"initial_simplex": simplex, "maxfev": 300, "adaptive": True}
    best = values(minimize(lambda logs: misfit(values(logs)), simplex[0], method="Nelder-Mead", options=options).x)
    for name, (theirs, ours) in figures(best).items():
        print(f"{name}: {ours:.1f}, published {theirs:.1f}")
    print(f"FITTED = {best}")


if __name__ == "__main__":
    main()
