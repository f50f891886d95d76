"""Caffe2's last wheels lack ImageInput, so the expected values are the formulas of its image_input_op.h."""

import itertools

import numpy as np
import pytest
from PIL import Image

from devplace.data import ImageOptions
from devplace.data.augmentation import Augmentation
from devplace.data.images import ImageTransform
from devplace.errors import UsageError
from devplace.net import Net, Op

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GRAY_OF_RGB = np.array([0.299, 0.587, 0.114])


def samples(text, count, pixels=RGB, options=None, **chosen):
    image, augmentation = Image.fromarray(pixels), Augmentation.parse(text)
    transform = ImageTransform(options or ImageOptions(channel_order="rgb", layout="NHWC", **chosen), None, image)
    out = np.empty((count, *transform.sample_shape), np.float32)
    for place, sample in enumerate(out):
        transform.write(image, sample, augmentation.draw(7, place))
    return out


def ramps(height, width):
    """Red counts the columns, and green the rows."""
    return np.stack([*np.meshgrid(np.arange(width), np.arange(height)), np.zeros((height, width))], -1).astype("u1")


def test_every_crop_and_its_mirror_image_is_as_likely_as_another():
    windows = [RGB[top : top + 5, left : left + 7] for top in range(2) for left in range(3)]
    windows += [window[:, ::-1] for window in windows]
    found = samples("crop,mirror", 1200, size=(5, 7), resize=6)
    counts = [(found == window).all((1, 2, 3)).sum() for window in windows]
    assert sum(counts) == 1200
    assert 65 < min(counts) <= max(counts) < 135


def test_the_shorter_side_is_drawn_from_its_range():
    found = samples("resize=20:22", 60, ramps(200, 240), size=(10, 10))
    sides = 200 / ((found[:, -1, 0, 1] - found[:, 0, 0, 1]) / 9)
    assert set(sides.round().tolist()) == {20, 21, 22}


def test_windows_have_the_areas_and_the_shapes_of_inception():
    found = samples("area", 400, ramps(250, 250), size=(25, 25))
    width, height = ((found[:, 22, 22, axis] - found[:, 2, 2, axis]) * 25 / 20 for axis in (0, 1))
    area, ratio = width * height / 250**2, width / height
    assert 0.07 < area.min() < 0.1
    assert 0.9 < area.max() < 1.02
    assert (ratio.min(), ratio.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.04)


def test_where_no_window_fits_the_image_is_cut_as_usual():
    strip = ramps(2, 200)
    np.testing.assert_array_equal(samples("area=0.9:1", 1, strip, size=(2, 2))[0], strip[:, 99:101])


def test_color_jitter_is_caffe2s_three_blends_in_any_order():
    factors = 1 + Augmentation().draw(7, 0).random.uniform(-1, 1, 3) * [0.4, 0.3, 0.2]
    blends = [lambda x: 0, lambda x: (x @ GRAY_OF_RGB).mean(), lambda x: (x @ GRAY_OF_RGB)[..., None]]
    found = samples("brightness,contrast=0.3,saturation=0.2", 1, mean=100, scale=0.5)[0]
    for order in itertools.permutations(range(3)):
        pixels = RGB.astype(float)
        for which in order:
            pixels = pixels * factors[which] + blends[which](pixels) * (1 - factors[which])
        np.testing.assert_allclose(found, (pixels - 100) * 0.5, atol=1e-3)


def test_lighting_shifts_a_whole_image_along_the_principal_components():
    shifts = samples("lighting=0.2", 2000) - RGB
    np.testing.assert_allclose(shifts, np.broadcast_to(shifts[:, :1, :1], shifts.shape), atol=1e-4)
    vectors = 255 * np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.814], [-0.5836, -0.6948, 0.4203]])
    alphas = np.linalg.solve(vectors * [0.2175, 0.0188, 0.0045], shifts[:, 0, 0].T)
    np.testing.assert_allclose(np.cov(alphas), 0.04 * np.eye(3), atol=0.004)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ({}, "crop"),
        ({"mirror": 1, "is_test": 1}, "none"),
        ({"mirror": 1, "scale_jitter_type": 1}, "area=0.08:1,crop,mirror"),
        ({"random_scale": [256, 480], "color_lighting": 1}, "resize=256:480,crop,lighting=0.1"),
        ({"color_jitter": 1, "img_contrast": 0.25}, "crop,brightness=0.4,contrast=0.25,saturation=0.4"),
        ({"color_jitter": 1, "color_lighting": 1, "use_gpu_transform": 1}, "crop"),
        ({"color_jitter": 1, "color": 0}, "crop"),
    ],
)
def test_what_an_image_input_asks_for_is_shown_as_it_can_be_given(args, text):
    augmentation = Augmentation.of_image_input(args)
    assert str(augmentation) == text
    assert Augmentation.parse(text) == augmentation


@pytest.mark.parametrize(
    ("args", "steps"),
    [
        ({"scale": 20}, (2, 2)),
        ({"scale": 20, "warp": 1}, (3, 2)),
        ({"minsize": 20}, (1, 1)),
        ({"minsize": 20, "warp": 1}, (1, 1)),
        ({"minsize": 80}, (0.5, 0.5)),
        ({"random_scale": [20, 30]}, (1, 1)),
    ],
)
def test_scale_always_resizes_and_minsize_only_enlarges(args, steps):
    options = ImageOptions(channel_order="rgb").completed_by(Net((Op.make("ImageInput", "db", "x", crop=13, **args),)))
    found = samples(str(Augmentation.of_image_input(args)), 5, ramps(40, 60), options)
    np.testing.assert_allclose((found[:, 10, 10, :2] - found[:, 2, 2, :2]) / 8, [steps] * 5, atol=0.13)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("miror", "Did you mean 'mirror'"),
        ("", "Write none"),
        ("crop=224", "takes no value"),
        ("resize", "resize=256:480"),
        ("resize=9:8", "the least and the most"),
        ("area=0.5:2", "up to 1"),
        ("color=nan", "from 0 up"),
    ],
)
def test_a_wrong_change_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        Augmentation.parse(text)
