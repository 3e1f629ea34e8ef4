"""Score images, videos and folders of them, reading one frame at a time."""

import re
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from dbcache.bench.metrics import Array, Score, score

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGES = (".png", ".apng", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


def compare(a: Path, b: Path) -> tuple[Score, dict[str, Score]]:
    """The score of `b` against `a`. Two folders are paired by name, and each pair's score is given too."""
    if not (a.is_dir() and b.is_dir()):
        return _score(a, b), {}
    left = _by_name(a)
    right = _by_name(b)
    if unpaired := sorted(left.keys() ^ right.keys()):
        there, absent = (a, b) if unpaired[0] in left else (b, a)
        raise ValueError(f"{there} has {unpaired[0]}, and {absent} has not: folders are paired by file name")
    pairs = {path.name: _score(path, right[name]) for name, path in left.items()}
    flickers = [each.flicker for each in pairs.values() if each.flicker is not None]
    details = [each.detail for each in pairs.values() if each.detail is not None]
    mean = Score(
        psnr=fmean(each.psnr for each in pairs.values()),
        ssim=fmean(each.ssim for each in pairs.values()),
        worst_frame_psnr=min(each.worst_frame_psnr for each in pairs.values()),
        worst_frame_ssim=min(each.worst_frame_ssim for each in pairs.values()),
        flicker=fmean(flickers) if flickers else None,
        frames=sum(each.frames for each in pairs.values()),
        detail=fmean(details),
    )
    return mean, pairs


def read_frames(path: Path) -> Iterator[Array]:
    """The RGB frames of an image, an animation, a video, or a folder in the order of its names."""
    if path.is_dir():
        for file in _files(path):
            yield from read_frames(file)
    elif not path.exists():
        raise ValueError(f"{path} does not exist")
    elif path.suffix.lower() in VIDEOS:
        yield from _read_video(path)
    else:
        try:
            yield from _read_image(path)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image or a video: {error}") from None


def _score(a: Path, b: Path) -> Score:
    try:
        return score(read_frames(a), read_frames(b))
    except ValueError as error:
        raise ValueError(f"cannot compare {a} with {b}: {error}") from None


def _files(folder: Path) -> list[Path]:
    """In natural order: frame2 comes before frame10."""
    files = [p for p in folder.iterdir() if p.suffix.lower() in IMAGES + VIDEOS and p.name[0] != "."]
    if not files:
        raise ValueError(f"{folder} holds no images or videos")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _by_name(folder: Path) -> dict[str, Path]:
    """Keyed by stem where stems are unique, so that a PNG pairs with its JPEG."""
    files = _files(folder)
    stems = {path.stem: path for path in files}
    return stems if len(stems) == len(files) else {path.name: path for path in files}


def _read_image(path: Path) -> Iterator[Array]:
    """Pillow saves equal frames as one that lasts longer, so such a frame is repeated."""
    with Image.open(path) as image:
        durations = []
        for frame in ImageSequence.Iterator(image):
            frame.load()
            durations.append(frame.info.get("duration") or 0)
        shortest = min(durations)
        for frame, duration in zip(ImageSequence.Iterator(image), durations, strict=True):
            yield from repeat(_to_floats(frame), round(duration / shortest) if shortest else 1)


def _to_floats(image: Image.Image) -> Array:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which a conversion to RGB would clip
        return np.stack([np.asarray(image) / 65535] * 3, axis=-1)
    return np.asarray(image.convert("RGB"), dtype=np.float64) / 255


def _read_video(path: Path) -> Iterator[Array]:
    try:
        import imageio_ffmpeg
    except ImportError:
        raise ValueError('videos need the video extra: run `pip install ".[video]"` in the clone') from None
    # Passing frames through keeps ffmpeg from repeating or dropping some to reach a constant rate.
    reader = imageio_ffmpeg.read_frames(str(path.resolve()), output_params=["-fps_mode", "passthrough"])
    try:
        width, height = next(reader)["size"]
        for data in reader:
            yield np.frombuffer(data, np.uint8).reshape(height, width, 3) / 255
    except (OSError, RuntimeError):
        raise ValueError(f"{path} cannot be read as a video") from None
    finally:
        reader.close()
