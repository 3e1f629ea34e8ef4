"""vLLM-Omni looks for this beside a VAE's code."""

STATE = {}


def get_parallel_state():
    return STATE
