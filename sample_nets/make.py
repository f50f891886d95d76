"""Make the sample nets again: `python sample_nets/make.py [NAME...]`.

It needs scikit-learn for the digits, and real Caffe2 in DEVPLACE_CAFFE2_PYTHON, which computes each expected.npz.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import devplace
from devplace import Editor, NetBuilder, Trainer
from devplace.editing import fold_batch_norm
from devplace.net.fills import quantized_fill

HERE = Path(__file__).resolve().parent
RUN_NET = HERE.parent / "tools" / "caffe2_side" / "run_net.py"


def untrained_digits():
    b = NetBuilder("digits", seed=0)
    x = b.input("data", "float32", ("N", 1, 8, 8))
    x = b.conv(x, "conv1", (1, 16), kernel=3, pad=1, bias=False)
    x = b.op("Relu", b.batch_norm(x, "bn1", 16), "relu1")
    x = b.conv(x, "conv2", (16, 16), kernel=3, pad=1)
    x = b.op("MaxPool", b.op("Relu", x, x), "pool2", kernel=2, stride=2)
    x = b.fc(x, "fc3", (16 * 4 * 4, 64))
    x = b.op("Dropout", b.op("Relu", x, x), "drop3", ratio=0.25, is_test=1)
    return b.finish(b.op("Softmax", b.fc(x, "logits", (64, 10)), "prob"))


def digits(folder):
    from sklearn.datasets import load_digits

    source = load_digits()
    order = np.random.default_rng(0).permutation(len(source.target))
    data, label = (source.images[order, None] / 16).astype(np.float32), source.target[order].astype(np.int32)
    np.savez_compressed(folder / "train.npz", data=data[:1440], label=label[:1440])
    np.savez_compressed(folder / "test.npz", data=data[1440:], label=label[1440:])
    untrained = untrained_digits()
    copy_saved(untrained, "init_net.pbtxt", folder / "untrained_init_net.pbtxt")
    return train(untrained, folder / "train.npz"), {"data": data[1440:1448]}


def train(model, dataset):
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"steps": 900, "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-4, "schedule": "cosine", "seed": 0}
        Trainer(model, dataset, **settings).fit(scratch)
        trained = devplace.load(scratch).weights
        return model.with_weights({name: np.array(trained[name]) for name in model.weights})


def int8(folder):
    """The trained digits classifier, with one scale for each tensor, calibrated on the training set."""
    trained = fold_batch_norm(devplace.load(HERE / "digits"))
    images = np.load(HERE / "digits" / "train.npz")["data"]
    seen = run_in_caffe2(trained, {"data": images}, ["data", "relu1", "conv2", "fc3", "logits"])
    ranges = {blob: quantization(array) for blob, array in seen.items()}
    editor = Editor(trained)
    layers = {node.outputs[0]: node.inputs for node in editor.find("Conv") + editor.find("FC")}
    b = NetBuilder("int8")

    def layer(type, x, x_range, name, output_range, channels_last, **args):
        w, bias = (trained.weights[blob] for blob in layers[name][1:])
        w_range = quantization(w)
        integers = np.clip(np.rint(channels_last(w) / w_range["Y_scale"]) + w_range["Y_zero_point"], 0, 255)
        scale = x_range["Y_scale"] * w_range["Y_scale"]
        weights = (
            b.weight(f"{name}_w", quantized_fill("w", integers.astype(np.uint8), *w_range.values())),
            b.weight(f"{name}_b", quantized_fill("b", np.rint(bias / scale).astype(np.int32), scale, 0)),
        )
        return b.op(type, [x, *weights], name, **output_range, **args)

    def filters(w):
        return w.transpose(0, 2, 3, 1)

    def rows(w):
        return filters(w.reshape(64, 16, 4, 4)).reshape(64, -1)

    window = {"kernel": 3, "pad": 1, "order": "NHWC"}
    x = b.op("NCHW2NHWC", b.input("data", "float32", ("N", 1, 8, 8)), "data_nhwc")
    x = b.op("Int8Quantize", x, "data_int8", **ranges["data"])
    x = layer("Int8ConvRelu", x, ranges["data"], "bn1", ranges["relu1"], filters, **window)
    x = layer("Int8ConvRelu", x, ranges["relu1"], "conv2", ranges["conv2"], filters, **window)
    x = b.op("Int8MaxPool", x, "pool2", kernel=2, stride=2, order="NHWC", **ranges["conv2"])
    x = layer("Int8FC", x, ranges["conv2"], "fc3", ranges["fc3"], rows)
    x = b.op("Int8Relu", x, "relu3", **ranges["fc3"])
    x = layer("Int8FC", x, ranges["fc3"], "logits", ranges["logits"], np.asarray)
    model = b.finish(b.op("Softmax", b.op("Int8Dequantize", x, "logits_float"), "prob"))
    return model, dict(np.load(HERE / "digits" / "inputs.npz"))


def quantization(array):
    low, high = min(float(array.min()), 0.0), max(float(array.max()), 0.0)
    scale = (high - low) / 255
    return {"Y_scale": scale, "Y_zero_point": round(-low / scale)}


def detector(folder):
    """A tiny Faster R-CNN with random weights, for a background and two classes."""
    b = NetBuilder("detector", seed=1)
    x = b.input("data", "float32", (1, 3, "H", "W"))
    im_info = b.input("im_info", "float32", (1, 3))
    for name, channels in (("conv1", (3, 8)), ("conv2", (8, 16)), ("conv3", (16, 16))):
        x = b.conv(x, name, channels, kernel=3, stride=2, pad=1)
        b.op("Relu", x, x)
    scores = b.op("Sigmoid", b.conv(x, "rpn_logits", (16, 3), kernel=1), "rpn_scores")
    deltas = b.conv(x, "rpn_deltas", (16, 12), kernel=1)
    anchors = b.weight("anchors", [[-4.0, -4, 11, 11], [-12, -4, 19, 11], [-4, -12, 11, 19]])
    limits = {"pre_nms_topN": 100, "post_nms_topN": 20, "nms_thresh": 0.7, "min_size": 4.0}
    proposals = [scores, deltas, im_info, anchors]
    rois, _ = b.ops("GenerateProposals", proposals, ["rois", "roi_scores"], spatial_scale=1 / 8, **limits)
    x = b.op("RoIAlign", [x, rois], "roi_features", pooled_h=3, pooled_w=3, spatial_scale=1 / 8, sampling_ratio=2)
    x = b.fc(x, "fc4", (16 * 3 * 3, 32))
    b.op("Relu", x, x)
    classes = b.op("Softmax", b.fc(x, "class_logits", (32, 3)), "class_prob")
    refinement = [rois, b.fc(x, "box_deltas", (32, 12)), im_info]
    boxes = b.op("BBoxTransform", refinement, "refined_boxes", weights=[10.0, 10.0, 5.0, 5.0])
    limits = {"score_thresh": 0.3, "nms": 0.3, "detections_per_im": 10}
    model = b.finish(*b.ops("BoxWithNMSLimit", [classes, boxes], ["scores", "boxes", "classes"], **limits))
    image = np.random.default_rng(1).normal(0, 4, (1, 3, 48, 64)).round(1).astype(np.float32)
    return model.with_weights(model.weights), {"data": image, "im_info": np.array([[48, 64, 1]], np.float32)}


def lstm(folder):
    """An LSTM with random weights, which sorts sequences of any length into four classes."""
    features, size = 8, 16
    step = NetBuilder("lstm_step", seed=2)
    x_t, hidden, cell = (step.input(name) for name in ("input_t", "hidden_t_prev", "cell_t_prev"))
    gates = step.fc(hidden, "gates_t", (size, 4 * size), axis=2)
    step.op("Sum", [gates, x_t], gates)
    unit = [hidden, cell, gates, step.input("lengths"), step.input("timestep")]
    step_model = step.finish(*step.ops("LSTMUnit", unit, ["hidden_t", "cell_t"], forget_bias=1.0))

    b = NetBuilder("lstm", seed=2)
    x = b.fc(b.input("data", "float32", ("T", "N", features)), "input_gates", (features, 4 * size), axis=2)
    lengths = b.input("lengths", "int32", ("N",))
    starts = [b.weight(name, np.zeros(size, np.float32)) for name in ("hidden_start", "cell_start")]
    weights = [b.weight(name, array) for name, array in step_model.weights.items()]
    results = ["hidden_all", "hidden_last", "cell_all", "cell_last"]
    states = ["hidden_states", "hidden_states", "cell_states", "cell_states"]
    b.ops(
        "RecurrentNetwork",
        [x, *starts, *weights, lengths],
        [*results, "step_workspaces"],
        step_net=step_model.net,
        timestep="timestep",
        recurrent_states=["hidden_states", "cell_states"],
        initial_recurrent_state_ids=[1, 2],
        link_internal=["hidden_t_prev", "hidden_t", "cell_t_prev", "cell_t", "input_t"],
        link_external=[*states, x],
        link_offset=[0, 1, 0, 1, 0],
        alias_src=states,
        alias_dst=results,
        alias_offset=[1, -1, 1, -1],
    )
    logits = b.fc(b.op("Squeeze", "hidden_last", "summary", dims=[0]), "logits", (size, 4))
    model = b.finish(b.op("Softmax", logits, "prob"), "hidden_all")
    data = np.random.default_rng(2).standard_normal((6, 3, features), np.float32)
    return model.with_weights(model.weights), {"data": data, "lengths": np.array([6, 4, 1], np.int32)}


def run_in_caffe2(model, inputs, outputs):
    with tempfile.TemporaryDirectory() as scratch:
        job = {"folder": scratch, "inputs": f"{scratch}/in.npz", "result": f"{scratch}/out.npz", "outputs": outputs}
        model.save(scratch)
        np.savez(job["inputs"], **inputs)
        Path(scratch, "jobs.json").write_text(json.dumps([job]))
        subprocess.run([os.environ["DEVPLACE_CAFFE2_PYTHON"], RUN_NET, Path(scratch, "jobs.json")], check=True)
        return dict(np.load(job["result"]))


def copy_saved(model, name, target):
    """One of the files that `model.save` writes."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(scratch, text=not name.endswith(".pb"))
        target.write_bytes(Path(scratch, name).read_bytes())


def main(names):
    makers = {maker.__name__: maker for maker in (digits, int8, detector, lstm)}
    for name in names or makers:
        folder = HERE / name
        folder.mkdir(exist_ok=True)
        model, inputs = makers[name](folder)
        for file in ("predict_net.pbtxt", "init_net.pb", "value_info.json"):
            copy_saved(model, file, folder / file)
        np.savez_compressed(folder / "inputs.npz", **inputs)
        np.savez_compressed(folder / "expected.npz", **run_in_caffe2(model, inputs, model.net.external_outputs))


if __name__ == "__main__":
    main(sys.argv[1:])
