import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from dbcache.bench import media

imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")


def image(path, level, size=(24, 16), mode="RGB"):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", size, (level,) * 3).convert(mode).save(path)
    return path


def gif(path, levels):
    first, *rest = (Image.new("RGB", (16, 16), (level,) * 3) for level in levels)
    first.save(path, save_all=True, append_images=rest)
    return path


def mp4(path, levels, side=16):
    writer = imageio_ffmpeg.write_frames(str(path), (side, side), quality=10)
    writer.send(None)
    for level in levels:
        writer.send(np.full((side, side, 3), level, np.uint8))
    writer.close()
    return path


def decibels(difference):
    return pytest.approx(20 * np.log10(255 / difference))


def test_json_is_printed_whether_or_not_a_floor_is_held(command, tmp_path):
    a, b = image(tmp_path / "a.png", 10), image(tmp_path / "b.png", 250)  # uint8 would wrap around
    for floors, status in [
        ((), 0),
        (("--min-psnr", 0.5), 0),
        (("--min-psnr", 28), 1),
        (("--min-ssim", 0.94), 1),
    ]:
        code, out, err = command("compare", a, b, "--json", *floors)
        assert (code, "is below" in err) == (status, bool(status))
        assert json.loads(out)["psnr"] == decibels(240)
        assert json.loads(out)["ssim"] == pytest.approx((2 * 10 * 250 + 6.5025) / (10**2 + 250**2 + 6.5025))


def test_detail_is_printed_for_each_pair_and_as_their_mean(command, tmp_path):
    for name, contrast in (("a/1", 40), ("a/2", 40), ("b/1", 20), ("b/2", 40)):
        path = tmp_path / f"{name}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.tile(np.uint8([100, 100 + contrast]), (16, 8))).save(path)
    _, out, _ = command("compare", tmp_path / "a", tmp_path / "b", "--json")
    assert json.loads(out)["detail"] == pytest.approx(0.625)
    assert json.loads(out)["files"]["1.png"]["detail"] == pytest.approx(0.25)
    assert " 0.25  1.png" in command("compare", tmp_path / "a", tmp_path / "b")[1]
    assert "detail 0.25" in command("compare", tmp_path / "a/1.png", tmp_path / "b/1.png")[1]


def test_one_picture_in_other_modes_is_identical(command, tmp_path):
    Image.fromarray(np.full((16, 24), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    others = [image(tmp_path / f"{mode}.png", 100, mode=mode) for mode in ("RGBA", "L")]
    for other in [*others, tmp_path / "deep.png"]:
        code, out, _ = command("compare", image(tmp_path / "图 1.png", 100), other, "--json")
        assert (code, json.loads(out)["psnr"], json.loads(out)["ssim"]) == (0, 100, pytest.approx(1))


def test_animations_and_videos_are_scored_on_every_frame(tmp_path):
    a = gif(tmp_path / "a.gif", [50, 100, 150])
    score, _ = media.compare(a, gif(tmp_path / "b.gif", [50, 100, 180]))
    assert (score.frames, score.worst_frame_psnr) == (3, decibels(30))
    score, _ = media.compare(a, mp4(tmp_path / "a.MP4", [50, 100, 150]))
    assert (score.frames, score.psnr > 40) == (3, True)


def test_a_gif_that_merged_its_still_frames_matches_its_video(tmp_path):
    levels = [50, 50, 50, 100, 150, 150]
    first, *rest = (Image.new("RGB", (16, 16), (level,) * 3) for level in levels)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    score, _ = media.compare(tmp_path / "a.gif", mp4(tmp_path / "a.mp4", levels))
    assert (score.frames, score.psnr > 40) == (6, True)


def test_folders_pair_by_name_and_frames_go_in_counting_order(tmp_path):
    for name, level in (("2", 50), ("10", 100)):
        image(tmp_path / "a" / f"{name}.png", level)
        image(tmp_path / "b" / f"{name}.bmp", level + int(name))
    for junk in ("notes.txt", "._2.png"):
        (tmp_path / "a" / junk).write_text("not a picture")
    score, files = media.compare(tmp_path / "a", tmp_path / "b")
    assert {name: each.psnr for name, each in files.items()} == {"2.png": decibels(2), "10.png": decibels(10)}
    assert score.psnr == decibels(20**0.5)
    frames = list(media.read_frames(tmp_path / "a"))
    assert [round(frame.mean() * 255) for frame in frames] == [50, 100]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: (image(d / "a.png", 0), image(d / "b.png", 0, (16, 16))), "sizes differ"),
        (lambda d: (gif(d / "a.gif", [1, 2]), gif(d / "b.gif", [1, 2, 3])), "lengths differ"),
        (lambda d: (image(d / "a.png", 0), d / "nothing.png"), "does not exist"),
        (lambda d: (image(d / "a.png", 0), d / "text.png"), "cannot be read as an image"),
        (lambda d: (d / "text.mp4", d / "text.mp4"), "cannot be read as a video"),
        (lambda d: (image(d / "a/1.png", 0).parent, image(d / "b/2.png", 0).parent), "paired by file name"),
        (lambda d: (d / "empty", d / "empty"), "holds no images"),
        (lambda d: (image(d / "a.png", 0), d / "a.png", "--min-psnr", "nan"), "finite number"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(command, tmp_path, make, message):
    (tmp_path / "empty").mkdir()
    for name in ("text.png", "text.mp4"):
        (tmp_path / name).write_text("words")
    code, out, err = command("compare", *make(tmp_path))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_long_video_is_scored_in_the_memory_of_a_short_one(tmp_path):
    def peak(length):
        video = mp4(tmp_path / f"{length}.mp4", range(length), side=64)
        tracemalloc.start()
        assert media.compare(video, video)[0].frames == length
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(60) < 1.25 * peak(10)


def test_compare_does_not_import_torch(tmp_path):
    a = image(tmp_path / "a.png", 0)
    command = [sys.executable, "-X", "importtime", "-m", "dbcache", "compare", a, a]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "PSNR 100.00 dB" in done.stdout
    assert " torch" not in done.stderr
