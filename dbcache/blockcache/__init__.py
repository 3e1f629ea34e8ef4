"""The block cache: the threshold rule, which skips the middle blocks of a model call."""
