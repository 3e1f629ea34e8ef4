"""The small models that the tests, the benchmarks and the training scripts share."""
