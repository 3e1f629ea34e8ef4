"""Puts each pipeline that the docs call served through SGLang's validation of its arguments, with the plugin's hooks.

python -m tests.stacks.sglang.validation ERRORS.json
"""

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

from tests.stacks.model_table import REFUSED
from tests.stacks.sglang import model_table
from tests.stacks.sglang.native import find

# SGLang's registry lists no checkpoint of these, and knows them by a part of the name.
UNLISTED = {
    "Diffusers": "Qwen/Qwen-Image",
    "GlmImage": "example/GLM-Image",
    "LingBotVideo": "example/lingbot-video-moe",
    "LingBotVideoRefiner": "example/lingbot-video-moe",
}
IMAGE_RELEASE = {"vae": [], "_minimax_h3": {"schema_version": 1, "partition": "image", "tasks": ["t2i"]}}


def error_of(name, pipeline, checkpoint):
    """The checkpoint is not at hand, so what SGLang would read of it is made up."""
    index = {"_class_name": pipeline.pipeline_name} | (IMAGE_RELEASE if name == "MiniMaxH3Image" else {})
    arguments = {"backend": "diffusers"} if name == "Diffusers" else {"pipeline_class_name": pipeline.pipeline_name}
    find("registry:get_model_info").cache_clear()
    with (
        mock.patch.object(find("registry"), "maybe_download_model_index", return_value=index),
        mock.patch.object(find("runtime.utils.hf_diffusers_utils"), "maybe_download_model_index", return_value=index),
        mock.patch.object(find("runtime.pipelines.flux3_image_package"), "resolve_flux3_image_package"),
    ):
        try:
            find("runtime.server_args:ServerArgs").from_kwargs(
                **{"backend": "sglang"} | arguments, model_path=checkpoint
            )
        except Exception:
            return traceback.format_exc(limit=-4)
    return None


def main(path):
    pipelines = model_table.pipelines()
    served = [row.pipeline for row in model_table.rows() if row.speedup != REFUSED]
    find("runtime.platforms.plugins:apply_plugin_hooks")()
    errors = {}
    for name in served:
        checkpoints = model_table.checkpoints_of(name) or [UNLISTED[name]]
        errors[name] = [error for each in checkpoints if (error := error_of(name, pipelines[name], each))]
    Path(path).write_text(json.dumps(errors))


if __name__ == "__main__":
    main(sys.argv[1])
