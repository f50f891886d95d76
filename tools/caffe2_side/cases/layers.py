"""Normalisation, matrix products, losses, embeddings and recurrent cells."""

import numpy as np

from cases import Case, cases, operator, single
from cases.windows import in_order


def image(draw, channels, fewest_axes=1):
    order = draw.pick("NCHW", "NHWC")
    return in_order(order, draw.floats([draw.int(2, 3), channels, *draw.ints(draw.int(fewest_axes, 3), 2, 3)])), order


@cases("SpatialBN")
def batch_norm(draw, op_type):
    channels, is_test = draw.int(1, 3), draw.flag()
    x, order = image(draw, channels, 0)
    inputs = {"x": x, **{name: draw.floats([channels], 0.5, 2) for name in ("scale", "bias", "mean", "var")}}
    batches = None if is_test else draw.maybe(2)
    if batches:
        inputs.update(sums=draw.floats([channels]), squares=draw.floats([channels], 50, 90))
    outputs = ["y"] if is_test else ["y", "mean", "var", "saved_mean", "saved_rstd"]
    args = {"epsilon": draw.maybe(0.01), "momentum": draw.maybe(0.6), "num_batches": batches}
    return Case([operator(op_type, list(inputs), outputs, is_test=is_test, order=order, **args)], inputs, outputs)


@cases("SpatialBN")
def empty_training_batch(draw, op_type):
    case = batch_norm(draw, op_type)
    return case._replace(inputs={**case.inputs, "x": case.inputs["x"][:0]})


@cases("InstanceNorm", "GroupNorm")
def grouped_norm(draw, op_type):
    group = draw.int(1, 2)
    channels = group * draw.int(1, 2)
    x, order = image(draw, channels)
    args = {"order": order, "epsilon": draw.pick(0.01, 0.1), "group": group if op_type == "GroupNorm" else None}
    return single(op_type, [x, draw.floats([channels]), draw.floats([channels])], draw.pick(1, 3), **args)


@cases("LayerNorm")
def layer_norm(draw, op_type):
    shape, affine = draw.shape(2), draw.flag()
    axis = draw.int(-len(shape), len(shape) - 1)
    inputs = [draw.floats(shape)] + [draw.floats([int(np.prod(shape[axis:]))]) for _ in range(2 * affine)]
    return single(op_type, inputs, 3, axis=axis, epsilon=0.01, elementwise_affine=affine)


@cases("LRN")
def local_response_norm(draw, op_type):
    order = draw.pick("NCHW", "NHWC")
    args = {
        "size": draw.pick(1, 3, 5),
        "alpha": draw.float(0.01, 1),
        "beta": draw.float(0.3, 1),
        "bias": draw.maybe(2.0),
    }
    return single(
        op_type, [in_order(order, draw.floats([2, draw.int(1, 6), 2, 3]))], draw.int(1, 2), order=order, **args
    )


@cases("NormalizePlanarYUV")
def normalize_planes(draw, op_type):
    return single(op_type, [draw.floats([2, 3, 2, 3]), draw.floats([1, 3]), draw.floats([1, 3], 0.5, 2)])


@cases("FC", "FCTransposed")
def fully_connected(draw, op_type):
    leading, inner, outer = draw.shape(0, 2, 3), draw.shape(1, 2, 3), draw.shape(1, 2, 3)
    first, second = (outer, inner) if op_type == "FC" else (inner, outer)
    inputs = [draw.floats(leading + inner), draw.floats(first + second), draw.floats([int(np.prod(outer))])]
    return single(op_type, inputs, axis=draw.pick(len(leading), -len(inner)), axis_w=len(first))


@cases("MatMul")
def matrix_product(draw, op_type):
    rows, inner, columns = (draw.shape(1, 2, 3) for _ in range(3))
    trans_a, trans_b = draw.flag(), draw.flag()
    a, b = (inner, rows) if trans_a else (rows, inner), (columns, inner) if trans_b else (inner, columns)
    inputs = [draw.floats(a[0] + a[1]), draw.floats(b[0] + b[1])]
    return single(op_type, inputs, axis_a=len(a[0]), axis_b=-len(b[1]), trans_a=trans_a, trans_b=trans_b)


@cases("BatchMatMul")
def batched_product(draw, op_type):
    batch, (rows, inner, columns), trans_a, trans_b = draw.shape(0, 2, 3), draw.ints(3, 1, 3), draw.flag(), draw.flag()
    a = batch + ([inner, rows] if trans_a else [rows, inner])
    b = batch[draw.int(0, 1) :] + ([columns, inner] if trans_b else [inner, columns])
    inputs = [draw.floats(draw.pick(a, a, [inner])), draw.floats(b if trans_a else draw.pick(b, [inner]))]
    return single(op_type, inputs, trans_a=trans_a, trans_b=trans_b, broadcast=1)


@cases("ElementwiseLinear")
def elementwise_linear(draw, op_type):
    shape = draw.shape(2)
    axis = draw.int(1, len(shape) - 1)
    width = [int(np.prod(shape[axis:]))]
    return single(op_type, [draw.floats(shape), draw.floats(width), draw.floats(width)], axis=axis)


@cases("LabelCrossEntropy", "Accuracy")
def labelled(draw, op_type):
    rows, classes = draw.ints(2, 2, 5)
    scores = np.round(draw.floats([rows, classes], 0, 1), 1)
    top_k = draw.maybe(2) if op_type == "Accuracy" else None
    return single(op_type, [scores, draw.integers([rows], 0, classes - 1)], top_k=top_k)


@cases("SoftmaxWithLoss")
def softmax_with_loss(draw, op_type):
    leading, classes, is_soft = draw.shape(1, 2, 3), draw.int(2, 4), draw.flag()
    rows = int(np.prod(leading))
    soft = draw.rng.dirichlet([1] * classes, leading).astype(np.float32)
    inputs = [draw.floats([*leading, classes]), soft if is_soft else draw.integers([rows], 0, classes - 1)]
    inputs += [draw.floats([rows], 0, 2) * draw.pick(0, 1, 1)] * draw.flag()
    args = {"scale": draw.maybe(0.5), "label_prob": is_soft, "average_by_batch_size": draw.flag()}
    return single(op_type, inputs, 2, axis=len(leading), only_loss=draw.flag(), **args)


@cases("SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy(draw, op_type):
    shape, args = draw.shape(), draw.pick({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1})
    return single(op_type, [draw.floats(shape, -6, 6), draw.floats(shape, 0, 1)], **args)


@cases("DotProduct", "SquaredL2Distance", "CosineSimilarity")
def distance(draw, op_type):
    shape = draw.shape(1, 3)
    return single(op_type, [draw.floats(shape), draw.floats(shape)])


@cases("LengthsSum", "LengthsMean", "SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
def bags(draw, op_type):
    lengths, row = draw.integers([draw.int(1, 4)], 0, 3), draw.shape(0, 2, 3)
    if not op_type.startswith("Sparse"):
        return single(op_type, [draw.floats([lengths.sum(), *row]), lengths])
    table = draw.array([5, *row], draw.pick(np.float32, np.float16))
    indices = draw.integers([lengths.sum()], 0, 4, draw.pick(np.int32, np.int64))
    return single(op_type, [table, *[draw.floats(indices.shape)] * ("Weighted" in op_type), indices, lengths])


@cases("LengthsSum", "LengthsMean")
def bags_of_empty_rows(draw, op_type):
    lengths = draw.integers([draw.int(1, 4)], 1, 3)
    return single(op_type, [draw.floats([lengths.sum(), 0, *draw.shape(0, 1)]), lengths])


@cases("LSTMUnit", "GRUUnit")
def cell(draw, op_type):
    (batch, width), has_lengths, is_lstm = draw.ints(2, 1, 4), draw.flag(), op_type == "LSTMUnit"
    inputs = [draw.floats([1, batch, width * parts]) for parts in ((1, 1, 4) if is_lstm else (1, 3))]
    inputs += [draw.integers([batch], 0, 3)] * has_lengths + [draw.integers([1], 0, 2)]
    args = {"sequence_lengths": has_lengths, "drop_states": draw.flag(), "forget_bias": draw.maybe(0.7)}
    return single(op_type, inputs, 1 + is_lstm, **args)


@cases("RMSNorm")
def rms_norm(draw, op_type):
    shape, dtype = draw.shape(2), draw.pick(np.float32, np.float64)
    axis = draw.int(-len(shape), len(shape) - 1)
    inputs = [draw.array(size, dtype) for size in (shape, *[[int(np.prod(shape[axis:]))]] * 2)]
    return single(op_type, inputs, 2, axis=axis, eps=draw.maybe(0.1))


@cases("TT")
def tensor_train(draw, op_type):
    count = draw.int(1, 3)
    inputs, outputs, ranks = draw.ints(count, 1, 3), draw.ints(count, 1, 3), [1, *draw.ints(count - 1, 1, 3), 1]
    cores = draw.floats([sum(np.prod([inputs, outputs, ranks[1:], ranks[:-1]], 0))], -1, 1)
    tensors = [draw.floats([draw.int(1, 3), np.prod(inputs)]), draw.floats([np.prod(outputs)]), cores]
    return single(op_type, tensors, inp_sizes=inputs, out_sizes=outputs, tt_ranks=ranks)


@cases("InferenceLSTM")
def stacked_lstm(draw, op_type):
    steps, batch, features, width = draw.ints(4, 1, 3)
    layers, ways, has_biases, batch_first = draw.int(1, 2), draw.int(1, 2), draw.flag(), draw.flag()
    shapes = [
        [batch, steps, features] if batch_first else [steps, batch, features],
        *[[layers * ways, batch, width]] * 2,
    ]
    for index in range(layers * ways):
        shapes += [[4 * width, features if index < ways else ways * width], [4 * width, width]]
        shapes += [[4 * width]] * 2 * has_biases
    args = {"num_layers": layers, "bidirectional": ways - 1, "has_biases": has_biases, "batch_first": batch_first}
    return single(op_type, [draw.floats(shape, -1, 1) for shape in shapes], 3, **args)
