"""The step cache: `speedup=`, which skips whole model calls, and has a scheduler step on their forecast."""
