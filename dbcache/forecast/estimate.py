"""The final error, estimated from the forecast's misses at the computed steps."""

from collections.abc import Mapping

import numpy as np

from dbcache.forecast.path import Array
from dbcache.forecast.prior import Gap, Prior


def estimate_error(prior: Prior, misses: Mapping[Gap, Array]) -> Array:
    """|result - uncached| for each row, up to a factor. The last gap, with no computed end, has the miss before it."""
    tau, span = prior.tau, -np.diff(prior.path.sigma)
    rates = [(a, b, miss / (tau[b] - tau[a])) for (a, b), miss in misses.items()]
    rates.append((rates[-1][1], len(span), rates[-1][2]))
    return np.asarray(sum(rate * (span[a:b] @ (tau[a:b] - tau[a])) for a, b, rate in rates))
