"""Print how much the first block's residual changes from step to step: `python -m training.differences`."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch

from dbcache import demo
from dbcache.adapters.models import find_blocks, find_experts
from subjects import flux_model


def first_block_differences(pipe, prompts, branches: int) -> dict[str, np.ndarray]:
    """For each expert, [prompt, step]: mean |change| over mean |previous|, in the prompt's own branch."""
    residuals, differences = defaultdict(list), defaultdict(list)

    def watch(name, block):
        def record(_, args, kwargs, output):
            after = output[-1] if isinstance(output, tuple) else output
            residuals[name].append(after - (args[0] if args else kwargs["hidden_states"]))

        return block.register_forward_hook(record, with_kwargs=True)

    experts = find_experts(pipe)
    hooks = [watch(name, find_blocks(model)[0]) for name, model in experts.items()]
    for seed, prompt in enumerate(prompts):
        pipe(prompt, generator=torch.Generator().manual_seed(seed), output_type="latent")
        for name in experts:
            steps = pairwise(residuals.pop(name)[::branches])
            differences[name].append([float((new - old).abs().sum() / old.abs().sum()) for old, new in steps])
    for hook in hooks:
        hook.remove()
    return {name: np.array(rows) for name, rows in differences.items()}


def main() -> None:
    for label, model, branches in [("Wan", demo, 2), ("FLUX", flux_model, 1)]:
        pipe = model.load_pipeline()
        pipe.set_progress_bar_config(disable=True)
        for name, values in first_block_differences(pipe, model.PROMPTS[:4], branches).items():
            print(f"{label} {name}: median {np.median(values):.3f}, 95% {np.percentile(values, 95):.3f}")
            print("  by step:", *(f"{value:.3f}" for value in values.mean(0)))


if __name__ == "__main__":
    main()
