import math
import tracemalloc

import numpy as np
import pytest
from skimage.filters import gaussian
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from dbcache.bench.metrics import detail, psnr, score, ssim


def noisy_pair(seed, shape):
    rng = np.random.default_rng(seed)
    a = rng.random(shape).cumsum(axis=-2) % 1
    return a, np.clip(a + rng.normal(0, 0.01 * (1 + seed), shape), 0, 1)


@pytest.mark.parametrize("seed", range(6))
def test_psnr_and_ssim_equal_scikit_image(seed):
    a, b = noisy_pair(seed, (11 + 7 * seed, 40, 3))
    expected = structural_similarity(
        a, b, data_range=1, channel_axis=-1, gaussian_weights=True, use_sample_covariance=False
    )
    assert ssim(a, b) == pytest.approx(expected, abs=1e-9)
    assert psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a, b, data_range=1))


def test_known_answers():
    grey = np.full((16, 16, 3), 0.5)
    assert psnr(grey, grey + 0.1) == pytest.approx(20)
    assert ssim(grey, grey + 0.1) == pytest.approx((2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4))
    assert (psnr(grey, grey), ssim(grey, grey)) == (100, 1)
    assert ssim(grey[:4, :7], grey[:4, :7] + 0.1) == pytest.approx(ssim(grey, grey + 0.1))


def test_unrelated_noise_scores_as_unrelated():
    a, b = np.random.default_rng(0).random((2, 128, 128, 3))
    assert psnr(a, b) == pytest.approx(10 * math.log10(6), abs=0.05)
    assert abs(ssim(a, b)) < 0.03


def test_a_clip_has_a_worst_frame_and_flicker():
    clip = np.full((4, 16, 16, 3), 0.5)
    blinking = clip + np.array([0, 0.1, 0, 0]).reshape(4, 1, 1, 1)
    result = score(clip, blinking)
    assert result.psnr == pytest.approx(20 + 10 * math.log10(4)) == pytest.approx(psnr(clip, blinking))
    assert result.ssim == pytest.approx(ssim(clip, blinking))
    assert result.worst_frame_psnr == pytest.approx(20)
    assert result.worst_frame_ssim == pytest.approx(ssim(clip[1], blinking[1]))
    assert result.flicker == pytest.approx(0.2 / 3)
    assert score(clip, clip + 0.1).flicker == pytest.approx(0)
    assert score(clip[:1], blinking[:1]).flicker is None


def checkerboard(height, width, contrast=0.2):
    signs = (-1.0) ** np.add.outer(np.arange(height), np.arange(width))
    return np.stack([0.5 + contrast * signs] * 3, axis=-1)


@pytest.mark.parametrize("size", [(32, 32), (33, 47), (1, 64), (63, 1)])
def test_detail_is_low_for_blur_1_for_the_same_picture_and_high_for_noise(size):
    rng = np.random.default_rng(0)
    picture = rng.uniform(0.3, 0.7, (*size, 3))
    assert detail(picture, gaussian(picture, sigma=1, channel_axis=-1)) < 0.2
    assert detail(picture, picture) == 1
    assert detail(picture, picture + rng.normal(0, 0.1, picture.shape)) > 1.3


def test_detail_is_a_ratio_of_energies_in_the_finest_octave_alone():
    board = checkerboard(8, 12)
    faint = checkerboard(8, 12, contrast=0.1)
    assert detail(board, faint) == pytest.approx(0.25)
    assert detail(faint, board) == pytest.approx(4)
    assert detail(board[..., 0], faint[..., 0]) == pytest.approx(0.25)
    coarse = np.random.default_rng(0).uniform(-0.2, 0.2, (4, 6, 3)).repeat(2, axis=0).repeat(2, axis=1)
    assert detail(board, board + coarse) == pytest.approx(1)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)], ids=["row", "column"])
def test_detail_counts_an_odd_last_row_or_column(axes):
    board = checkerboard(3, 4)
    other = board.copy()
    other[-1] = 0.9
    assert detail(board.transpose(axes), other.transpose(axes)) == pytest.approx(2 / 3)


def test_detail_of_flat_pictures_is_finite():
    grey = np.full((8, 8, 3), 0.3)
    assert detail(grey, grey) == 1
    assert detail(grey, grey + checkerboard(8, 8, contrast=1e-5)) == 1
    assert detail(grey[:1, :1], grey[:1, :1]) == 1
    assert detail(checkerboard(8, 8), grey) < 1e-3
    assert 100 < detail(grey, checkerboard(8, 8)) < math.inf


def test_a_clips_detail_pools_its_frames_and_ignores_changes_between_them():
    board = checkerboard(8, 8)
    black = np.zeros_like(board)
    clip = np.stack([board, board, black])
    other = np.stack([board, black, black + 1])
    assert detail(clip, other) == pytest.approx(0.5)
    assert score(clip, other).detail == pytest.approx(0.5)


def test_detail_refuses_what_is_no_pair_of_pictures():
    with pytest.raises(ValueError, match="sizes differ"):
        detail(checkerboard(8, 8), checkerboard(8, 6))
    with pytest.raises(ValueError, match="a height and a width"):
        detail(np.zeros(8), np.zeros(8))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.zeros((3, 16, 16, 3)), "first ends after 2 frames"),
        (np.zeros((2, 16, 8, 3)), "sizes differ"),
        (np.zeros((2, 16, 16, 3), np.uint8), "divide by 255"),
        (np.full((2, 16, 16, 3), np.nan), "NaN"),
    ],
)
def test_bad_frames_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        score(np.zeros((2, 16, 16, 3)), other)


def test_a_long_clip_takes_no_more_memory_than_a_short_one():
    def peak(length):
        tracemalloc.start()
        score(*((np.full((48, 48, 3), level) for _ in range(length)) for level in (0.4, 0.5)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(60) < 1.25 * peak(10)
