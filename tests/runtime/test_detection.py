import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import devplace
from devplace.data import ImageOptions
from devplace.errors import DataError, DevplaceWarning, UsageError
from devplace.runtime import Detections, Detector
from tests.support.command_line import devplace_command
from tests.support.onnx_models import parse

DETECTOR = Path(__file__).parents[2] / "sample_nets" / "detector"
# Two objects, placed by im_info: the right half of the image with a score of 0.6, and its top left quarter with 0.9.
HALVES = """(float[1, 3, {size}] data, float[1, 3] im_info) =>
    (float[2, 4] {boxes}, float[2] {scores}, float[2] {classes}, float[2, 3, 2, 2] m, float[2, 4, 1] k)
    <int64[4] order = {{1, 0, 1, 0}}, float[2, 4] shares = {{0.5, 0, 1, 1, 0, 0, 0.5, 0.5}}, int64[1] last = {{2}}> {{
    sides = Gather<axis=1>(im_info, order)
    {boxes} = Mul(sides, shares)
    {scores} = Constant<value=float[2] {{0.6, 0.9}}>()
    {classes} = Constant<value=float[2] {{1, 2}}>()
    m = Constant<value=float[2, 3, 2, 2] {{0,0,0,0, 1,1,0,0, 0,0,0,0, 0,0,0,0, 0,0,0,0, 1,0,1,0}}>()
    k = Unsqueeze({boxes}, last)
}}"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (200, 120), (10, 20, 30)).save("photo.png")


def halves(size="H, W", first_class=1, **names):
    model = parse(HALVES.format(size=size, **{"boxes": "a", "scores": "b", "classes": "c", **names}))
    model.metadata_props.add(key="devplace.detector", value=json.dumps({"classes": 2, "first_class": first_class}))
    return model


def test_the_sample_detector_gives_caffe2_s_boxes_in_the_pixels_of_a_larger_photo(monkeypatch):
    inputs, expected = np.load(DETECTOR / "inputs.npz"), np.load(DETECTOR / "expected.npz")
    detector = Detector(devplace.Executor(DETECTOR), images=ImageOptions(size=(48, 64)), classes=["cat", "dog"])
    prepared = detector.prepare(Image.new("RGB", (192, 144)))
    assert prepared.inputs["im_info"].tolist() == inputs["im_info"].tolist()
    # The recorded input is no photo.
    found = detector.run(prepared._replace(inputs=dict(inputs)))
    order = np.argsort(-expected["scores"], kind="stable")
    np.testing.assert_allclose(found.boxes, 3 * expected["boxes"][order], 1e-4, 1e-3)
    assert found.names == tuple(["cat", "dog"][int(number) - 1] for number in expected["classes"][order])


def test_a_net_that_takes_pixels_of_any_type_is_known_by_its_im_info():
    model = devplace.load(DETECTOR)
    first, *others = model.net.ops
    ops = (devplace.Op.make("Cast", "pixels", "data", to=1), first, *others)
    casting = devplace.Model(devplace.Net(ops, external_outputs=model.net.external_outputs), model.init)
    plain, cast = (devplace.predict(each, "photo.png", images=ImageOptions(resize=48)) for each in (model, casting))
    assert len(plain.detections) > 0
    np.testing.assert_allclose(cast.detections.boxes, plain.detections.boxes, 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("size", "options", "shape", "resized"),
    [
        ("H, W", {}, (800, 1344), (800, 1333)),
        ("H, W", {"resize": 60}, (64, 128), (60, 100)),
        ("H, W", {"size": (50, 50)}, (50, 50), (30, 50)),
        ("30, 90", {}, (30, 90), (30, 50)),
    ],
)
def test_a_photo_is_resized_whole_and_padded_with_zeros(size, options, shape, resized):
    detector = Detector(devplace.Executor(halves(size)), images=ImageOptions(mean=(1, 2, 3), **options))
    inputs = detector.prepare("photo.png").inputs
    expected = np.zeros((1, 3, *shape))
    expected[0, :, : resized[0], : resized[1]] = np.reshape([29, 18, 7], (3, 1, 1))
    np.testing.assert_array_equal(inputs["data"], expected)
    assert inputs["im_info"].tolist() == [[*resized, 1]]
    found = detector.detect("photo.png")
    np.testing.assert_allclose(found.boxes, [[0, 0, 100, 60], [100, 0, 200, 120]], atol=1e-4)
    np.testing.assert_allclose(found.keypoints[:, 0, :2], [[0, 0], [100, 0]], atol=1e-4)


def test_each_object_has_the_mask_of_its_own_class():
    found = Detector(devplace.Executor(halves()), images=ImageOptions(resize=60)).detect("photo.png")
    for index, (left, top, right, bottom) in enumerate([(0, 0, 50, 60), (100, 0, 200, 60)]):
        rows, columns = np.nonzero(found.mask(index))
        np.testing.assert_allclose(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], [left, top, right, bottom], atol=1
        )


def test_a_rotated_box_turns_its_mask_counter_clockwise():
    right_half = np.float32([[[0] * 4 + [1] * 4] * 8])
    box, one = np.float32([[50, 50, 60, 20, 90]]), np.ones(1)
    found = Detections(Image.new("RGB", (100, 100)), box, one, one, ("a",), right_half, None, {})
    rows, columns = np.nonzero(found.mask(0))
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (40, 20, 60, 50)


@pytest.mark.parametrize(
    ("first_class", "given", "names"),
    [
        (1, ["cat", "dog"], ("dog", "cat")),
        (1, ["none", "cat", "dog"], ("dog", "cat")),
        (0, ["cat", "dog"], ("2", "dog")),
    ],
)
def test_names_count_with_or_without_the_background(first_class, given, names):
    detector = Detector(devplace.Executor(halves("8, 8", first_class)), classes=given)
    assert detector.detect("photo.png").names == names
    with pytest.warns(DevplaceWarning, match="80 names, but the model has 2 classes"):
        Detector(devplace.Executor(halves("8, 8")), classes="coco")


def test_outputs_that_cannot_be_told_apart_are_asked_for():
    model = halves("8, 8")
    next(node for node in model.graph.node if node.output == ["b"]).attribute[0].t.float_data[:] = [1, 1]
    executor = devplace.Executor(model)
    with pytest.raises(DataError, match="which output holds the detector's classes: b is"):
        Detector(executor).detect("photo.png")
    assert Detector(executor, roles={"classes": "c"}).detect("photo.png").classes.tolist() == [1, 2]
    with pytest.raises(UsageError, match="no output 'd'"):
        Detector(executor, roles={"classes": "d"})


def test_one_command_lists_and_draws_the_objects():
    onnx.save(halves(), "model.onnx")
    Path("names.txt").write_text("cat\ndog\n")
    options = ["--image-resize", 60, "--classes", "names.txt", "--threshold", 0.7]
    result = devplace_command("run", "model.onnx", "--data", "photo.png", "--draw", "found.png", *options)
    assert [line.split() for line in result.out.splitlines()[1:]] == [["2", "0.900", "0", "0", "100", "60", "dog"]]
    assert "boxes=a, classes=c, scores=b" in result.err
    is_changed = (np.asarray(Image.open("found.png")) != (10, 20, 30)).any(2)
    masked, unmasked, outline, other_object = is_changed[[40, 40, 60, 30], [25, 75, 75, 150]]
    assert (masked, unmasked, outline, other_object) == (True, False, True, False)
    refused = devplace_command("run", "model.onnx", "--data", "photo.png", "--draw", "photo.png", status=2)
    assert "would be overwritten" in refused.err


def test_a_folder_of_photos_is_mirrored_and_its_boxes_are_joined():
    Path("photos/more").mkdir(parents=True)
    Image.new("RGB", (40, 80)).save("photos/a.jpg")
    Image.new("RGB", (20, 10)).save("photos/more/b.png")
    arrays = devplace.predict(halves("16, 16"), "photos", draw="drawn").arrays
    assert arrays["a"].tolist() == [[20, 0, 40, 80], [0, 0, 20, 40], [10, 0, 20, 10], [0, 0, 10, 5]]
    assert arrays["a.rows"].tolist() == [2, 2]
    assert [Image.open(name).size for name in ("drawn/a.jpg", "drawn/more/b.png.jpg")] == [(40, 80), (20, 10)]
    with pytest.raises(UsageError, match="would mix with the photos"):
        devplace.predict(halves("16, 16"), "photos", draw="photos/drawn")


def test_version_1_of_the_metadata_is_what_is_written_and_a_later_one_is_refused():
    stored, model = Path(__file__).with_name("detector_version_1.json").read_text(), halves()
    written = {entry.key: entry.value for entry in devplace.to_onnx(devplace.load(DETECTOR)).metadata_props}
    assert json.loads(written["devplace.detector"]) == json.loads(stored)
    model.metadata_props[0].value = stored
    assert Detector(devplace.Executor(model), classes=["cat", "dog"]).detect("photo.png").names == ("dog", "cat")
    model.metadata_props[0].value = stored.replace('"version": 1', '"version": 2')
    with pytest.raises(devplace.errors.FileError, match=r"version 2.*Upgrade"):
        Detector(devplace.Executor(model), classes=["cat", "dog"])
