"""Measure what a cache gains in speed and costs in quality."""
