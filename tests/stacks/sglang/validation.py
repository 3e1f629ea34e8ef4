"""Puts each pipeline that the docs call served through SGLang's validation of its arguments, with the plugin's hooks.

python -m tests.stacks.sglang.validation ERRORS.json
"""

import json
import sys
from pathlib import Path
from unittest import mock

from tests.stacks.model_table import REFUSED
from tests.stacks.sglang import model_table
from tests.stacks.sglang.native import find


def error_of(pipeline, checkpoint):
    """The checkpoint is not at hand, so its index only names the pipeline."""
    index = {"_class_name": pipeline.pipeline_name}
    find("registry:get_model_info").cache_clear()
    with mock.patch.object(find("registry"), "maybe_download_model_index", return_value=index):
        try:
            find("runtime.server_args:ServerArgs").from_kwargs(
                model_path=checkpoint, pipeline_class_name=pipeline.pipeline_name, backend="sglang"
            )
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None


def main(path):
    pipelines = model_table.pipelines()
    served = [row.pipeline for row in model_table.rows() if row.speedup != REFUSED]
    find("runtime.platforms.plugins:apply_plugin_hooks")()
    errors = {
        name: {checkpoint: error_of(pipelines[name], checkpoint) for checkpoint in model_table.checkpoints_of(name)}
        for name in served
    }
    Path(path).write_text(json.dumps(errors))


if __name__ == "__main__":
    main(sys.argv[1])
