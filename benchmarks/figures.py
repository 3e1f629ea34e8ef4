"""The benchmarks' results: as a table, as JSON, and in the docs."""

import json
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import torch

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Figure:
    """A measurement beside its baseline, in seconds or in bytes."""

    name: str
    ours: float
    baseline_name: str
    baseline: float
    at_least: float | None = None  # a target for the ratio
    at_most: float | None = None
    form: str = "speedup"  # or "cost", the inverse; or "bytes"

    @property
    def ratio(self):
        return self.baseline / self.ours if self.form == "speedup" else self.ours / self.baseline

    @property
    def met(self):
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))

    def row(self):
        show = _megabytes if self.form == "bytes" else _duration
        ratio = f"{self.ratio:.2f}x " + ("as fast" if self.form == "speedup" else "as much")
        target = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}" if self.at_most else ""
        target += "" if self.met else " **missed**"
        cells = [self.name, show(self.ours), f"{self.baseline_name}: {show(self.baseline)}", ratio, target]
        return f"| {' | '.join(cells)} |"


@dataclass
class Figures:
    by_device: dict[str, list[Figure]] = field(default_factory=dict)

    def table(self, device):
        head = [
            f"{_hardware(device)}.",
            "",
            "| Measure | dbcache | Baseline | Ratio | Target |",
            "|---" * 5 + "|",
        ]
        return "\n".join(head + [figure.row() for figure in self.by_device[device]])

    def write_json(self, path):
        devices = {
            device: {
                "hardware": _hardware(device),
                "figures": [asdict(figure) | {"ratio": figure.ratio, "met": figure.met} for figure in figures],
            }
            for device, figures in self.by_device.items()
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": 1, "devices": devices}, indent=2) + "\n")

    def update_page(self, path):
        """Replace the table of each device that ran, and keep the others."""
        text = path.read_text(encoding="utf-8")
        for device in self.by_device:
            start, end = f"<!-- kernels-{device} -->", f"<!-- /kernels-{device} -->"
            text = f"{text[: text.index(start)]}{start}\n{self.table(device)}\n{text[text.index(end) :]}"
        path.write_text(text, encoding="utf-8")


def _hardware(device):
    packages = ["torch", "diffusers", "cache-dit"]
    if device == "cuda":
        name = torch.cuda.get_device_name()
        packages += ["triton"] if torch.version.cuda else []  # ROCm ships it under another name
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} thread(s)"
    return f"{name}; " + ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _megabytes(size):
    return f"{size / 1e6:.1f} MB"
