from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import devplace
from devplace.data import ImageOptions
from devplace.errors import DevplaceWarning, UsageError
from devplace.net import Op
from devplace.net.schema import TensorProtos
from devplace.training import Trainer
from devplace.training.checkpoints import Checkpoint
from tests.support.command_line import devplace_command
from tests.support.formats import minidb_bytes, written
from tests.support.training_runs import assert_same_run, losses_in, train_on_ranks

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 6, 8, 3), np.uint8)


def image_net(**args):
    net = devplace.NetBuilder("images", seed=1)
    x = net.fc(net.input("data", shape=["N", 4, 4, 3]), "logits", (48, 2))
    model = net.finish(*net.ops("SoftmaxWithLoss", [x, net.input("label", "int32", ["N"])], ["out", "loss"]))
    reader = Op.make("ImageInput", "reader", ["data", "label"], scale=6, crop=4, std=255.0, batch_size=4, **args)
    return replace(model, net=replace(model.net, ops=(reader, *model.net.ops), external_inputs=()))


@pytest.fixture
def folder(tmp_path):
    for index, pixels in enumerate(PIXELS):
        (tmp_path / "images" / str(index // 5)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / str(index // 5) / f"{index}.png")
    return tmp_path / "images"


def database(path, *more):
    def record(index, pixels):
        image = {"data_type": 3, "dims": pixels.shape, "byte_data": pixels[..., ::-1].tobytes()}
        return TensorProtos(protos=[image, {"data_type": 2, "int32_data": [index // 5]}, *more]).SerializeToString()

    return written(path, minidb_bytes({b"%d" % index: record(index, x) for index, x in enumerate(PIXELS)}))


def test_ranks_workers_storage_and_resuming_leave_the_draws_as_they_are(tmp_path, folder):
    model = image_net(mirror=1, color_jitter=1, color_lighting=1, scale_jitter_type=1)
    model.with_weights(model.weights).save(tmp_path / "net")
    run = [tmp_path / "net", "--batch-size", 9, "--lr", 0.1]
    said = devplace_command("train", *run, "--data", folder, "--steps", 6, "-o", tmp_path / "one", "--workers", 1).err
    assert "area=0.08:1,crop,mirror,brightness=0.4,contrast=0.4,saturation=0.4,lighting=0.1, from the net's" in said
    from_records = ["--data", database(tmp_path / "db"), "--workers", 3, "--resume"]
    for steps in (3, 6):
        devplace_command("train", *run, *from_records, "--steps", steps, "-o", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "one", 0)
    train_on_ranks(2, {tmp_path / "two": [*run, "--data", folder, "--steps", 6]})
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_each_epoch_and_seed_draws_anew_and_validation_never_does(tmp_path, folder):
    def run(name, **options):
        result = Trainer(image_net(mirror=1), folder, lr=0, epochs=3, batch_size=10, **options).fit(tmp_path / name)
        return losses_in(tmp_path / name), result.evaluation and result.evaluation.loss

    weights = image_net().weights
    logits = (PIXELS[:, 1:5, 2:6, ::-1] / 255).reshape(10, -1) @ weights["logits_w"].T + weights["logits_b"]
    of_centres = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(10), np.arange(10) // 5])
    assert run("plain", augment="none")[0] == pytest.approx([of_centres] * 3, rel=1e-5)
    losses, validation = run("augmented", eval_data=folder)
    assert validation == pytest.approx(of_centres, rel=1e-5)
    assert len({round(loss, 5) for loss in [of_centres, *losses, *run("seeded", seed=5)[0]]}) == 7
    assert run("split", validation_split=0.5)[1] == run("plain split", validation_split=0.5, augment="none")[1]


def test_a_run_of_the_first_release_goes_on_without_augmentation(tmp_path, folder):
    for name, steps in (("whole", 2), ("resumed", 1)):
        Trainer(image_net(), folder, augment="none", steps=steps).fit(tmp_path / name)
    checkpoint = Checkpoint.read(tmp_path / "resumed" / "checkpoint.npz")
    run = {name: value for name, value in checkpoint.run.items() if name not in ("augment", "weight_rules")}
    replace(checkpoint, run=run).write(checkpoint.path)
    Trainer(image_net(), folder, steps=2).fit(tmp_path / "resumed", resume=True)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 0)


def test_a_net_with_no_reader_is_augmented_only_when_asked(folder):
    model = image_net()
    model = replace(model, net=replace(model.net, ops=model.net.ops[1:]))
    assert Trainer(model, folder).plan()["augmentation"] == "none"
    assert Trainer(model, folder, augment="mirror, crop").plan()["augmentation"] == "crop,mirror"
    with pytest.raises(UsageError, match="too small to cut 4x4"):
        Trainer(model, folder, augment="resize=3:8", images=ImageOptions(size=(4, 4))).plan()


def test_what_is_not_followed_is_named(tmp_path, folder):
    arrays = {"data": PIXELS[:, :4, :4].astype("f"), "label": np.arange(10) // 5}
    with pytest.warns(DevplaceWarning, match=r"augmentation \(crop,mirror\) is not applied"):
        assert Trainer(image_net(mirror=1), arrays).plan()["augmentation"] == "none"
    with pytest.raises(UsageError, match="gives arrays"):
        Trainer(image_net(), arrays, augment="mirror").plan()
    box = {f"bounding_{name}": 1 for name in ("xmin", "ymin", "width", "height")}
    with pytest.warns(DevplaceWarning, match="its bounding box is not cut out"):
        Trainer(image_net(**box), folder).plan()
    with pytest.warns(DevplaceWarning, match="the bounding boxes in the records"):
        Trainer(image_net(), database(tmp_path / "db", {"data_type": 2, "int32_data": [0, 0, 5, 5]})).plan()
