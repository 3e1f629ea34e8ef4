"""The step cache: `speedup=`, which skips whole model calls, and corrects the sample for them."""
