"""The lowest quality that the user accepts."""

from typing import Any

from pydantic import BaseModel, ConfigDict

LABELS = {"psnr": "PSNR", "ssim": "SSIM", "perceptual": "DINOv2 distance"}
SIGNS = {"psnr": 1, "ssim": 1, "perceptual": -1}  # -1 where lower is better


class Floor(BaseModel):
    """The lowest PSNR in dB, the lowest SSIM and the highest perceptual distance. None sets no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    psnr: float | None = None
    ssim: float | None = None
    perceptual: float | None = None

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def misses(self, score: Any) -> list[str]:
        """A phrase for each limit that the score breaks. A metric that was not measured breaks its limit."""
        found = []
        for metric, limit in self.limits.items():
            if (value := getattr(score, metric)) is None:
                found.append(f"{LABELS[metric]} was not measured")
            elif SIGNS[metric] * (value - limit) < 0:
                found.append(f"{LABELS[metric]} {value:.6g} is {'below' if value < limit else 'above'} {limit:g}")
        return found

    def __str__(self) -> str:
        return " and ".join(
            f"{LABELS[metric]} at {'least' if SIGNS[metric] > 0 else 'most'} {limit:g}"
            for metric, limit in self.limits.items()
        )


DEFAULT_FLOOR = Floor(psnr=28, ssim=0.94)  # where one Wan2.2 deployment calls two videos the same
