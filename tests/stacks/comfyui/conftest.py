"""These tests need the environment that `make test-comfyui` builds."""

import os

collect_ignore_glob = [] if "COMFYUI" in os.environ else ["test_*"]
