"""Reading a pipeline's outputs as pictures, for calibration and the audit."""

import functools
from typing import Any

from dbcache.adapters.pictures import Sample, read_samples
from dbcache.integrations.vllm_omni.settings import STACK, find


class PictureReader:
    """A pipeline leaves its pictures in any layout and range. The stack's engine has a function that knows which."""

    def __init__(self, stack_config: Any) -> None:
        self._stack_config = stack_config

    def read(self, params: Any, outputs: Any) -> list[Sample]:
        """A request for latents gives those."""
        listed = outputs if isinstance(outputs, list) else [outputs]
        return [sample for output in listed for sample in read_samples(self._pictures_in(output, params))]

    def _pictures_in(self, output: Any, params: Any) -> Any:
        if output.media is not None:
            video = output.media.video
            return video.tensor / 2 + 0.5 if video.spec.value_range == "negative_one_to_one" else video.tensor
        is_final = params.output_type == "latent" or self._post_process is None
        processed = output.output if is_final else self._post_process(output.output)
        payload = find(STACK + "output_formatter:normalize_diffusion_postprocess_output")(processed)
        return payload.outputs[payload.primary_key]

    @functools.cached_property
    def _post_process(self) -> Any:
        return find(STACK + "registry:get_diffusion_post_process_func")(self._stack_config)
