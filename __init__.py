"""What ComfyUI loads when this repository lies in its custom_nodes/. It is no part of the Python package."""

import importlib.util
import sys
from pathlib import Path

# By its path: with this folder on sys.path, `tests` and `benchmarks` could shadow other nodes' modules.
if "dbcache" not in sys.modules:
    spec = importlib.util.spec_from_file_location("dbcache", Path(__file__).parent / "dbcache" / "__init__.py")
    sys.modules["dbcache"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["dbcache"])

from dbcache.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
