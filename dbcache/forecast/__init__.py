"""The forecaster, which knows no host. Its equations are numbered as in docs/speedup.md."""
