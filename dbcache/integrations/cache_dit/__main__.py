"""Prints the folder to put on PYTHONPATH, so that `import cache_dit` finds dbcache in every process of a stack."""

from pathlib import Path

print(Path(__file__).parent / "stand-in")
