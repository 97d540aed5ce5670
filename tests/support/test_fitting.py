import numpy as np
import pytest
from PIL import Image, ImageOps

from fastpipe.support.fitting import check_fit, fitted


def fit_by_pillow(image, size, fit):
    scaled, kept, place = fitted(image.size[::-1], size, fit)
    result = np.zeros(size, np.uint8)
    result[place] = np.array(image.resize(scaled[::-1], Image.BILINEAR))[kept]
    return result


@pytest.mark.parametrize(
    ("stored", "scaled", "corner"),
    [
        ((375, 500), (256, 341), (0, 42)),
        ((500, 333), (384, 256), (64, 0)),
        ((100, 134), (256, 343), (0, 44)),
        ((90, 90), (256, 256), (0, 0)),
    ],
)
def test_cover_rounds_as_torchvision_does(stored, scaled, corner):
    kept = tuple(slice(start, start + 256) for start in corner)
    assert fitted(stored, (256, 256), "cover") == (scaled, kept, (slice(0, 256),) * 2)


@pytest.mark.parametrize("size", [(16, 16), (9, 30), (31, 12)])
def test_contain_and_stretch_equal_pillows(size):
    random = np.random.default_rng(0)
    for stored in random.integers(8, 60, (40, 2)):
        image = Image.fromarray(random.integers(1, 256, stored, np.uint8))
        padded = ImageOps.pad(image, size[::-1], Image.BILINEAR)
        np.testing.assert_array_equal(fit_by_pillow(image, size, "contain"), padded)
        stretched = image.resize(size[::-1], Image.BILINEAR)
        np.testing.assert_array_equal(fit_by_pillow(image, size, "stretch"), stretched)


def test_a_sliver_keeps_one_row():
    assert fitted((1, 900), (8, 8), "contain").scaled == (1, 8)


def test_a_fit_that_is_unknown_or_lacks_a_size_is_refused():
    assert check_fit("stretch", None) == "stretch"
    with pytest.raises(ValueError, match="Did you mean 'cover'"):
        check_fit("covr", 8)
    with pytest.raises(ValueError, match="give resize too"):
        check_fit("contain", None)
