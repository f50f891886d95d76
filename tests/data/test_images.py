import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devplace.cli.data_options import image_options
from PIL import Image

from devplace.data import ImageOptions, model_metadata, open_dataset
from devplace.data.preprocessing import read_preprocessing
from devplace.errors import DataError, DevplaceWarning, FileError, UsageError
from devplace.tensors import TensorSpec
from tests.support.formats import assert_same, written

pytestmark = pytest.mark.filterwarnings("ignore:.*have no images")

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PLANES = RGB.transpose(2, 0, 1).astype("f")


def saved(path, pixels=RGB, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def read(path, shape=None, **options):
    inputs = {"x": TensorSpec(np.dtype("f"), shape)}
    return open_dataset(path, inputs=inputs, images=ImageOptions(**options)).take([0])["x"][0]


def test_by_default_an_image_is_bgr_planes_of_its_own_size(tmp_path):
    assert_same(read(saved(tmp_path / "a.png")), PLANES[::-1])


def test_the_mean_and_the_scale_follow_the_channel_order(tmp_path):
    array = read(saved(tmp_path / "a.png"), channel_order="rgb", mean=(1, 2, 3), scale=(1, 0.5, 2))
    assert_same(array, np.stack([PLANES[0] - 1, (PLANES[1] - 2) / 2, (PLANES[2] - 3) * 2]))


def test_the_nets_input_sets_the_size_the_layout_and_the_channels(tmp_path):
    path = saved(tmp_path / "a.png")
    assert_same(read(path, ("N", 3, 4, 4)), PLANES[::-1, :, 1:5])
    assert_same(read(path, ("N", 4, 4, 3)), RGB[:, 1:5, ::-1].astype("f"))
    np.testing.assert_allclose(read(path, ("N", 1, None, None))[0], RGB @ [0.299, 0.587, 0.114], atol=0.51)


def test_resizing_samples_a_ramp_at_the_centres_of_the_new_pixels(tmp_path):
    ramp = np.tile(np.arange(0, 240, 4, dtype=np.uint8), (40, 1))
    array = read(saved(tmp_path / "a.png", ramp), size=(8, 8), resize=10, channel_order="gray")
    # 60 columns become 15, of which 3 to 10 are kept. The new column c is centred on the old 4c + 1.5.
    np.testing.assert_allclose(array[0, 4], (4 * np.arange(3, 11) + 1.5) * 4, atol=0.51)


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (301, 7), (49, 49)])
def test_any_image_covers_any_size(tmp_path, shape):
    assert_same(read(saved(tmp_path / "a.png", np.full(shape, 9, "u1")), size=(29, 5)), np.full((3, 29, 5), 9, "f"))


def test_images_as_cameras_and_editors_save_them(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6  # To be shown a quarter turn clockwise.
    with_alpha = np.dstack([RGB, np.full((4, 6), 255, "u1")])
    assert_same(read(saved(tmp_path / "a.png", np.rot90(RGB).copy(), exif=turned)), PLANES[::-1])
    assert_same(read(saved(tmp_path / "no suffix", with_alpha, format="PNG")), PLANES[::-1])
    assert_same(read(saved(tmp_path / "c.png", RGB[..., 0].astype("u2") * 257)), PLANES[[0, 0, 0]])


RAMP = np.tile(np.arange(0, 256, 51), (2, 1))


@pytest.mark.parametrize(
    ("pixels", "white"),
    [(RAMP.astype("f") / 255, 1), (RAMP.astype("f"), 255), (RAMP.astype("i4"), 255), (RAMP.astype("i4") * 257, 65535)],
)
def test_pixels_of_32_bits_are_scaled_by_a_range_that_is_named(tmp_path, pixels, white):
    with pytest.warns(DevplaceWarning, match=f"32-bit.* {white} is taken as white"):
        assert_same(read(saved(tmp_path / "a.tif", pixels), channel_order="gray")[0], RAMP.astype("f"))


@pytest.mark.parametrize("pixels", [RAMP.astype("f") - 1, RAMP.astype("i4") << 20, RAMP.astype("f") * np.nan])
def test_pixels_of_no_usual_range_are_refused(tmp_path, pixels):
    with pytest.raises(DataError, match="which value is white"):
        read(saved(tmp_path / "a.tif", pixels))


def test_a_dark_image_of_16_bits_and_further_frames_are_pointed_out(tmp_path):
    with pytest.warns(DevplaceWarning, match="nearly black"):
        read(saved(tmp_path / "a.png", RAMP.astype("u2")))
    with pytest.warns(DevplaceWarning, match="only the first"):
        assert_same(
            read(saved(tmp_path / "a.tif", save_all=True, append_images=[Image.new("RGB", (6, 4))])), PLANES[::-1]
        )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_laid_over_a_background(tmp_path, mode):
    stroke = np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]])
    Image.fromarray(stroke).convert(mode).save(tmp_path / "a.png")
    with pytest.warns(DevplaceWarning, match="transparent") as caught:
        assert read(tmp_path / "a.png", channel_order="gray").tolist() == [[[255, 0, 204]]]
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert read(tmp_path / "a.png", channel_order="gray", background=100).tolist() == [[[100, 0, 80]]]


def test_skipped_files_empty_classes_and_splits_taken_for_classes_are_pointed_out(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "test/cat/1.png", "test/dog/1.png"):
        saved(tmp_path / name)
    with pytest.warns(DevplaceWarning, match="are its folders test, train, but these each hold the folders cat, dog"):
        open_dataset(tmp_path)
    with warnings.catch_warnings(action="error"):
        open_dataset(tmp_path / "train")
    written(tmp_path / "train/fox/1.HEIC", "a photo")
    with pytest.warns(DevplaceWarning) as caught:
        open_dataset(tmp_path / "train")
    assert "left out, such as fox/1.HEIC" in str(caught[0].message)
    assert "have no images: fox" in str(caught[1].message)


STORED_PREPROCESSING = """{"version": 1, "images": {"size": [4, 6], "channel_order": "bgr", "mean": [1.0, 2.0, 3.0],
"scale": [1.0], "resize": null, "layout": "NHWC", "background": null}, "classes": ["cat"]}"""


def test_metadata_holds_the_settled_options_and_version_1_stays_readable(tmp_path):
    saved(tmp_path / "cat/1.png")
    inputs = {"x": TensorSpec(np.dtype("f"), ("N", "H", "W", 3))}
    dataset = open_dataset(tmp_path, inputs=inputs, images=ImageOptions(mean=np.array([1, 2, 3])))
    expected = (ImageOptions((4, 6), "bgr", (1, 2, 3), (1,), None, "NHWC"), ("cat",))
    assert read_preprocessing(model_metadata(dataset), "m") == expected
    assert read_preprocessing({"devplace.preprocessing": STORED_PREPROCESSING}, "m") == expected
    for old, new, message in (
        ('"version": 1', '"version": 2', "Upgrade"),
        ("bgr", "hsv", "damaged"),
        ("}", "", "damaged"),
    ):
        with pytest.raises(FileError, match=message):
            read_preprocessing({"devplace.preprocessing": STORED_PREPROCESSING.replace(old, new)}, "m")


@pytest.fixture
def classes(tmp_path):
    for value, name in enumerate(["cat/1.PNG", "cat/more/2.bmp", "élan/a b.png"]):
        saved(tmp_path / name, np.full((2, 2, 3), value, "u1"))
    for litter in ("cat/._1.PNG", "cat/Thumbs.db", "dog/notes.txt", ".ipynb_checkpoints/x.png", "README"):
        written(tmp_path / litter, "not an image")
    return tmp_path


def test_a_folder_for_each_class(classes):
    dataset = open_dataset(classes)
    batch = dataset.take([2, 0, 1])
    assert (len(dataset), dataset.classes) == (3, ("cat", "dog", "élan"))
    assert_same(batch["label"], np.array([2, 0, 0], "i4"))
    assert batch["data"][:, 0, 0, 0].tolist() == [2, 0, 1]


def test_linked_folders_are_read_and_a_loop_is_not(classes, tmp_path_factory):
    more = saved(tmp_path_factory.mktemp("more") / "puppy.png").parent
    (classes / "dog" / "more").symlink_to(more)
    (more / "back").symlink_to(classes)
    assert open_dataset(classes).select(["label"]).take(range(4))["label"].tolist() == [0, 0, 1, 2]
    assert len(open_dataset(classes)) == 4


def test_reading_on_threads_silences_no_warning(classes):
    dataset, filters = open_dataset(classes), list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda _: (dataset.take([0, 1, 2]), list(warnings.filters))[1], range(200)))
    assert all(each == filters for each in seen)


def test_an_unreadable_image_is_named_and_labels_alone_decode_nothing(classes):
    written(classes / "dog" / "cut.png", saved(classes / "dog" / "cut.png").read_bytes()[:60])
    dataset = open_dataset(classes)
    assert dataset.select(["label"]).take(range(4))["label"].tolist() == [0, 0, 1, 2]
    with pytest.raises(DataError, match=r"cut\.png: .*damaged"):
        dataset.take(range(4))


def test_images_in_no_class(classes):
    inputs = {"x": TensorSpec(np.dtype("f"), None), "y": TensorSpec(np.dtype("i4"), None)}
    with pytest.raises(DataError, match="labels only in a folder for each class"):
        open_dataset(classes / "élan", inputs=inputs)
    saved(classes / "stray.png")
    with pytest.raises(DataError, match=r"stray\.png is in none"):
        open_dataset(classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (5, 5)}, "the net takes"),
        ({"channel_order": "gray", "mean": (1, 2, 3)}, "one mean"),
        ({"resize": 2}, "too small"),
    ],
)
def test_options_that_do_not_fit(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path / "a.png"), ("N", 3, 4, 4), **options)


def test_the_command_lines_options():
    assert image_options() == ImageOptions()
    assert image_options("224").size == (224, 224)
    assert image_options("24x32", "RGB", "1, 2,3", "1/256", 40) == ImageOptions(
        (24, 32), "rgb", (1, 2, 3), (1 / 256,), 40
    )


@pytest.mark.parametrize(
    "options",
    [
        {"size": "0"},
        {"size": "3x4x5"},
        {"channel_order": "hsv"},
        {"mean": "1,2"},
        {"mean": "nan"},
        {"scale": "1/0"},
        {"resize": -1},
    ],
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        image_options(**options)
