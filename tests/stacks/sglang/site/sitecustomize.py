"""Lets torchvision's CUDA build be imported beside a CPU torch. SGLang imports it, and runs none of its kernels."""

import sys


class DeclareMissingOperators:
    """torchvision describes these two operators even where its compiled library, which declares them, won't load."""

    def find_spec(self, name, path=None, target=None):
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(
                        f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou) -> Tensor"
                    )


sys.meta_path.insert(0, DeclareMissingOperators())
