"""PyPI's torchvision imports beside a CPU build of torch only if these two operators, which nothing calls, exist."""

import torch

if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
