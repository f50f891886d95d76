"""The PyTorch functions behind ATen. Each has a generator of its own, so that each gets its share of cases."""

import numpy as np

from cases import cases, single


def calls(*names):
    """Register `generate(draw, name) -> (inputs, arguments)`, or with the number of outputs as a third."""

    def register(generate):
        for name in names:

            def of_function(draw, op_type, name=name):
                inputs, args, *outputs = generate(draw, name)
                return single(op_type, inputs, *outputs, operator=name, **args)

            of_function.__name__, of_function.__module__ = name, __name__
            cases("ATen")(of_function)
        return generate

    return register


def numbers(draw, fewest=1):
    return draw.array(draw.ints(draw.int(fewest, 3), 2, 4), draw.pick(np.float32, np.float32, np.int32, np.int64))


def distinct(draw):
    shape = draw.ints(draw.int(1, 3), 2, 4)
    return draw.rng.permutation(np.prod(shape)).reshape(shape).astype(draw.pick(np.float32, np.int64))


def axis_of(draw, x):
    return draw.int(-x.ndim, x.ndim - 1)


def places(draw, shape, size, lowest=0):
    return draw.integers(shape, lowest, size - 1, np.int64)


@calls(*"acos asin atan cos erf exp gelu log reciprocal rsqrt sigmoid sin sqrt tanh".split())
def of_floats(draw, name):
    return [draw.floats(draw.shape(1, 2), 0.1, 0.9)], {}


@calls(*"abs ceil floor neg relu round sign".split())
def of_signed(draw, name):
    return [np.round(draw.floats(draw.shape(1, 2), -3, 3) * 2) / 2], {}


@calls(*"add sub rsub mul div eq ne lt le gt ge fmod remainder maximum minimum".split())
def binary(draw, name):
    x, args = numbers(draw), {"alpha": draw.maybe(2)} if name in ("add", "sub", "rsub") else {}
    if draw.flag() and not name.endswith("mum"):
        return [x], {"other": draw.pick(3, -2, 1.5), **args}
    other = draw.array(x.shape[draw.flag() :], draw.pick(x.dtype, np.float32, np.int64))
    return [x, other + (other == 0).astype(other.dtype)], args


@calls("pow")
def power(draw, name):
    x = draw.floats(draw.shape(), 0.5, 2)
    return draw.pick(([x], {"exponent": draw.pick(2, 0.5)}), ([x, draw.floats(x.shape)], {}))


@calls("__and__", "__or__", "__xor__")
def bitwise(draw, name):
    shape, dtype = draw.shape(), draw.pick(bool, np.uint8, np.int64)
    return [draw.array(shape, dtype), draw.array(shape, dtype)], {}


@calls("clamp", "clamp_min", "clamp_max")
def clamp(draw, name):
    x = draw.floats(draw.shape())
    if name == "clamp":
        return [x, draw.floats(x.shape, -1, 0), draw.floats([], 0, 1)][: draw.int(2, 3)], {}
    return [x], {name[-3:]: draw.pick(0, 0.5)}


@calls("where", "_s_where")
def where(draw, name):
    shape, dtype = draw.shape(), draw.number_type()
    chosen = draw.array(shape[draw.flag() * (name == "where") :], dtype)
    return [draw.array(shape, bool), chosen, draw.array(shape, dtype)], {}


@calls("masked_fill", "masked_select")
def masked(draw, name):
    x = numbers(draw, 2)
    return [x, draw.array(x.shape[draw.flag() :], bool)], {"value": -7} if name == "masked_fill" else {}


@calls("type_as", *(f"_cast_{kind}" for kind in "Byte Char Short Int Long Half Float Double".split()))
def cast(draw, name):
    return [draw.floats(draw.shape(1, 1), 0, 99), *[draw.array([1], draw.number_type())] * (name == "type_as")], {}


@calls("sum", "prod", "mean", "logsumexp", "any", "all", "var", "std", "norm")
def reduction(draw, name):
    x = numbers(draw) if name in ("sum", "prod") else draw.floats(draw.ints(draw.int(1, 3), 2, 4))
    x = (x > 0).astype(draw.pick(bool, np.uint8)) if name in ("any", "all") else x
    x = x.clip(-2, 2) if name == "prod" else x
    args = {"unbiased": draw.flag()} if name in ("var", "std") else {}
    if name == "norm":
        return [x], {"p": draw.maybe(draw.pick(0, 1, 2, 3.0, float("inf")))}
    if draw.int(0, 2):
        axis = axis_of(draw, x)
        args.update(dim=axis if name in ("prod", "any", "all") else [axis], keepdim=draw.flag())
    return [x], args


@calls("max", "min")
def extreme(draw, name):
    x = distinct(draw)
    along = [x], {"dim": axis_of(draw, x), "keepdim": draw.flag()}, 2
    return draw.pick(along, along, ([x], {}), ([x, draw.array(x.shape, x.dtype)], {}))


@calls("argmax", "argmin", "_dim_arange", "cumsum", "softmax", "log_softmax")
def along_an_axis(draw, name):
    x = distinct(draw)
    return [x.astype(np.float32) if "soft" in name else x], {"dim": None if "arg" in name else axis_of(draw, x)}


@calls("sort", "argsort", "topk")
def sort(draw, name):
    x = distinct(draw)
    args = {"k": 2, "largest": draw.flag()} if name == "topk" else {"descending": draw.flag()}
    return [x], {"dim": axis_of(draw, x), **args}, 1 if name == "argsort" else 2


@calls("_unique", "_unique2")
def unique(draw, name):
    args = {"sorted": 1, "return_inverse": draw.flag(), "return_counts": draw.flag() if name == "_unique2" else None}
    return [numbers(draw).round()], args, 3 if name == "_unique2" else 2


@calls("nonzero")
def nonzero(draw, name):
    return [draw.array(draw.shape(), draw.any_type()).clip(0, 1)], {}


@calls("index")
def index(draw, name):
    x = numbers(draw, 2)
    rows, columns = places(draw, [2, 1], x.shape[0], -x.shape[0]), places(draw, [3], x.shape[1], -1)
    mask = draw.array(x.shape[: draw.int(1, 2)], draw.pick(bool, np.uint8))
    return [x, *draw.pick([rows], [rows, columns], [mask])], {}


@calls("index_put")
def index_put(draw, name):
    x, adds = numbers(draw, 2), draw.flag()
    rows = places(draw, [3], x.shape[0]) if adds else np.array([-1, 0])
    mask = draw.array(x.shape[: draw.int(1, 2)], bool)
    indices = draw.pick([rows], [rows, places(draw, rows.shape, x.shape[1])], [mask])
    return [x, *indices, draw.array(draw.pick(x[tuple(indices)].shape, []), x.dtype)], {"accumulate": adds}


@calls("index_select", "index_fill", "index_copy", "index_add")
def whole_slices(draw, name):
    x = numbers(draw)
    axis = axis_of(draw, x)
    chosen = draw.rng.permutation(x.shape[axis])[:2] if name == "index_copy" else places(draw, [3], x.shape[axis])
    more = {"index_select": [], "index_fill": [draw.array([], x.dtype)]}.get(name, [x.take(chosen, axis) * 3])
    return [x, chosen, *more], {"dim": axis}


@calls("gather", "scatter", "scatter_add")
def elements(draw, name):
    x = numbers(draw)
    axis = axis_of(draw, x)
    shape = [draw.int(1, size) for size in x.shape]
    shape[axis] = 1 if name == "scatter" else shape[axis]
    inputs = [x, places(draw, shape, x.shape[axis])]
    if name == "scatter" and draw.flag():
        return inputs, {"dim": axis, "value": 5}
    return inputs + [draw.array(x.shape, x.dtype)] * (name != "gather"), {"dim": axis}


@calls("unfold", "transpose", "flip", "roll", "tril", "triu", "repeat", "expand_as")
def rearranged(draw, name):
    x = numbers(draw, 2)
    axis = axis_of(draw, x)
    if name == "expand_as":
        return [x[..., :1], draw.floats([2, *x.shape])], {}
    return [x], {
        "unfold": {"dimension": axis, "size": 2, "step": draw.int(1, 2)},
        "transpose": {"dim0": axis, "dim1": axis_of(draw, x)},
        "flip": {"dims": draw.pick([axis], [0, -1])},
        "roll": {"shifts": [draw.int(-5, 5)], "dims": draw.maybe([axis])},
        "repeat": {"repeats": draw.ints(x.ndim + draw.flag(), 1, 2)},
    }.get(name, {"diagonal": draw.maybe(draw.int(-1, 1))})


@calls("layer_norm")
def layer_norm(draw, name):
    shape = draw.ints(draw.int(1, 2), 2, 4)
    inputs = [draw.floats([*draw.shape(1, 2), *shape]), draw.floats(shape), draw.floats(shape)]
    whole = inputs, {"normalized_shape": shape, "eps": 0.01, "cudnn_enable": 1}
    return draw.pick(whole, whole, (inputs[: draw.int(1, 3)], {"normalized_shape": shape}))


@calls("group_norm")
def group_norm(draw, name):
    groups = draw.int(1, 3)
    inputs = [draw.floats([2, groups * 2, *draw.ints(draw.int(1, 2), 2, 3)]), *draw.floats([2, groups * 2])]
    whole = inputs, {"num_groups": groups, "eps": 0.01, "cudnn_enabled": 1}
    return draw.pick(whole, whole, (inputs[: draw.int(1, 3)], {"num_groups": groups}))


@calls("_weight_norm")
def weight_norm(draw, name):
    v, axis = draw.floats(draw.ints(3, 2, 3)), draw.pick(0, 0, 1, 2, -1)
    shape = [] if axis == -1 else [size if place == axis else 1 for place, size in enumerate(v.shape)]
    return [v, draw.floats(shape)], {"dim": axis}


@calls("cosine_similarity")
def cosine_similarity(draw, name):
    a = draw.floats(draw.ints(draw.int(2, 3), 2, 4))
    return [a, draw.floats([draw.pick(1, len(a)), *a.shape[1:]])], {
        "dim": draw.pick(1, -1),
        "eps": draw.pick(1e-8, 2.0),
    }


@calls("matmul", "mm", "bmm")
def product(draw, name):
    batch = [] if name == "mm" else [2]
    return [draw.floats([*batch, 2, 3]), draw.floats([*batch, 3, draw.int(1, 4)])], {}


@calls("conv_tbc")
def conv_tbc(draw, name):
    return [draw.floats([5, 2, 3]), draw.floats([draw.int(1, 3), 3, 4]), draw.floats([4])], {"pad": draw.int(0, 2)}


@calls("embedding")
def embedding(draw, name):
    return [draw.floats([5, 3]), places(draw, draw.shape(1, 2), 5)], {"padding_idx": draw.maybe(0)}


@calls("embedding_bag")
def embedding_bag(draw, name):
    mode, offsets = draw.int(0, 2), np.sort(np.append(0, places(draw, [3], 7)))
    inputs, args = [draw.floats([5, 3]), places(draw, [7], 5)], {"mode": mode, "scale_grad_by_freq": 0, "sparse": 0}
    if mode == 0 and draw.flag():
        return [*inputs, np.append(offsets, 7), draw.floats([7])], {**args, "include_last_offset": 1}
    return [*inputs, offsets], args


@calls("adaptive_avg_pool2d", "upsample_bilinear2d", "pixel_shuffle")
def resized(draw, name):
    x = draw.floats([1, 4, *draw.ints(2, 2, 5)])
    if name == "pixel_shuffle":
        return [x], {"upscale_factor": 2}
    return [x], {"output_size": draw.ints(2, 1, 6), "align_corners": draw.flag() if "bilinear" in name else None}


@calls("grid_sampler")
def grid_sampler(draw, name):
    args = {"interpolation_mode": draw.flag(), "padding_mode": draw.int(0, 2), "align_corners": draw.flag()}
    return [draw.floats([2, 2, 3, 4]), draw.floats([2, 2, 3, 2], -1.3, 1.3)], args
