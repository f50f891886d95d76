"""Control flow and recurrent nets, mostly as Caffe2's own helpers build them."""

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import control_ops_util, core, gru_cell, model_helper, rnn_cell
from google.protobuf import text_format

from cases import Case, cases, operator


def net_of(name, *ops):
    return caffe2_pb2.NetDef(name=name, op=ops)


def case_of(model, draw, inputs, outputs):
    """The model, with given weights in place of its random ones."""
    fills = []
    for fill in model.param_init_net.Proto().op:
        shape = next(list(arg.ints) for arg in fill.arg if arg.name == "shape")
        if fill.output[0] in map(str, model.params):
            fill = operator("GivenTensorFill", [], list(fill.output), shape=shape, values=draw.floats(shape, -1, 1))
        fills.append(fill)
    return Case(list(model.net.Proto().op), inputs, list(map(str, outputs)), fills)


@cases("If")
def bare_if(draw, op_type):
    """No declared outputs, an in-place write, a nested If and maybe no else."""
    inner = operator("If", ["deep"], [], then_net=net_of("inner", operator("Scale", "y", "y", scale=3.0)))
    then = net_of("then", operator("Tanh", "x", "x"), operator("Add", ["x", "y"], "y"), inner)
    otherwise = draw.maybe(net_of("else", operator("ReduceSum", "x", "y", keepdims=0)))
    ops = [operator("Sqr", "x", "y"), operator("If", ["flag"], [], then_net=then, else_net=otherwise)]
    inputs = {"x": draw.floats(draw.shape()), "flag": draw.array([], bool), "deep": draw.array([1], bool)}
    return Case(ops, inputs, ["y", "x"])


@cases("If")
def scoped_if(draw, op_type):
    net, then, otherwise = core.Net("outer"), core.Net("then"), core.Net("else")
    then.Sigmoid(then.Scale("x", "local", scale=2.0), "y")
    otherwise.Concat(["x", "x"], ["y", "sizes"], axis=0)
    net.ConstantFill([], "y", shape=[1])
    control_ops_util.add_if_op(net, "flag", {"x": None, "y": None}, then, otherwise)
    return Case(list(net.Proto().op), {"x": draw.floats(draw.shape()), "flag": draw.array([1], bool)}, ["y"])


@cases("While")
def bare_while(draw, op_type):
    """A state that grows, and a blob that only the body writes."""
    test = net_of("test", operator("LT", ["i", "limit"], "go"))
    body = net_of(
        "body",
        operator("Add", ["i", "one"], "i"),
        operator("Tanh", "h", "last"),
        operator("Concat", ["h", "last"], ["both", "sizes"], axis=0),
        operator("Copy", "both", "h"),
    )
    ops = [
        *(operator("ConstantFill", [], name, shape=[1], value=value) for name, value in (("i", 0), ("one", 1))),
        operator("ConstantFill", [], "go", shape=[1], dtype=5),
        operator("While", ["go"], [], loop_net=body, cond_net=test),
    ]
    return Case(
        ops, {"h": draw.floats(draw.shape(1, 2)), "limit": draw.integers([1], 1, 3, np.int64)}, ["h", "last", "i"]
    )


@cases("While")
def scoped_while(draw, op_type):
    net, test, body = core.Net("outer"), core.Net("test"), core.Net("body")
    test.LE([test.Add(["i", "one"], "i"), "limit"], "go")
    body.Add(["h", body.Sin("h", "local")], "h")
    for name, value, dtype in (("i", 0, 10), ("one", 1, 10), ("go", 0, 5)):
        net.ConstantFill([], name, shape=[1], value=value, dtype=dtype)
    control_ops_util.add_while_op(net, "go", dict.fromkeys(["h", "i", "one", "go", "limit"]), body, test)
    inputs = {"h": draw.floats(draw.shape()), "limit": draw.integers([1], 0, 4, np.int64)}
    return Case(list(net.Proto().op), inputs, ["h", "i"])


@cases("RecurrentNetwork")
def library_cell(draw, op_type):
    steps, batch, width, hidden, layers = *draw.ints(4, 1, 4), draw.int(1, 2)
    kind = draw.pick(rnn_cell.LSTM, rnn_cell.MILSTM, rnn_cell.LayerNormLSTM, gru_cell.GRU, rnn_cell.BasicRNN)
    options = {gru_cell.GRU: {"linear_before_reset": draw.flag()}, rnn_cell.BasicRNN: {"activation": "tanh"}}
    count = layers * (1 if kind in options else 2)
    hidden += 2 * (kind is rnn_cell.LayerNormLSTM)
    starts = {f"start{i}": draw.floats([1, batch, hidden][draw.int(0, 2) :]) for i in range(count)}
    lengths = draw.maybe("lengths") if kind in (rnn_cell.LSTM, gru_cell.GRU) else "lengths"
    model = model_helper.ModelHelper(name="rnn")
    kind(
        model,
        "x",
        lengths,
        list(starts),
        width,
        [hidden] * layers,
        scope="rnn",
        forward_only=layers > 1 or kind is rnn_cell.BasicRNN or bool(draw.flag()),
        drop_states=bool(draw.flag()),
        forget_bias=draw.pick(0.0, 1.0),
        **options.get(kind, {}),
    )
    inputs = {"x": draw.floats([steps, batch, width]), **starts}
    inputs.update({"lengths": draw.integers([batch], 0, steps)} if lengths else {})
    case = case_of(model, draw, inputs, model.net.Proto().op[-1].output[:-1])
    if draw.flag():
        for argument in (arg for op in case.ops for arg in op.arg if arg.name.endswith("step_net")):
            argument.s = text_format.MessageToString(argument.n).encode()
            argument.ClearField("n")
    return case._replace(rtol=1e-3, atol=1e-4)


def standard_cell(kind, layers):
    """Caffe2's plain LSTM or GRU, and all its outputs but the memory of each step, for which ONNX has no LSTM."""

    def generate(draw, op_type):
        steps, batch, width, hidden = draw.ints(4, 1, 4)
        is_lstm, lengths = kind is rnn_cell.LSTM, draw.pick("lengths", "lengths", None)
        starts = {f"start{i}": draw.floats([1, batch, hidden][draw.int(0, 2) :]) for i in range(layers * (1 + is_lstm))}
        model = model_helper.ModelHelper(name="rnn")
        x = model.net.ReversePackedSegs(["x", lengths], "reversed") if lengths and draw.flag() else "x"
        options = {"forget_bias": draw.pick(0.0, 1.0)} if is_lstm else {"linear_before_reset": draw.flag()}
        sizes = width, [hidden] * layers
        kind(
            model, x, lengths, list(starts), *sizes, scope="rnn", forward_only=True, drop_states=draw.flag(), **options
        )
        network = model.net.Proto().op[-1]
        if draw.int(0, 3) == 0:
            # The gates' input is no longer the result of an FC.
            model.net.Proto().op.insert(len(model.net.Proto().op) - 1, operator("Tanh", *[network.input[0]] * 2))
        outputs = [blob for place, blob in enumerate(network.output[:-1]) if not (is_lstm and place % 4 == 2)]
        if draw.int(0, 3) == 0:
            # All steps and the last one share their storage.
            model.net.Relu(*[draw.pick(*outputs[:2])] * 2)
        inputs = {"x": draw.floats([steps, batch, width]), **starts}
        inputs.update({"lengths": draw.integers([batch], 0, steps)} if lengths else {})
        return case_of(model, draw, inputs, outputs)

    generate.__name__ = f"standard_{'lstm' if kind is rnn_cell.LSTM else 'gru'}_{layers}"
    cases("RecurrentNetwork")(generate)


for cell_kind in (rnn_cell.LSTM, gru_cell.GRU):
    for layer_count in (1, 2):
        standard_cell(cell_kind, layer_count)


@cases("RecurrentNetwork")
def custom_step(draw, op_type):
    """A step net of our own, which looks back over a window of its state."""
    (steps, batch, width), window = draw.ints(3, 1, 4), draw.int(1, 3)
    step = net_of(
        "step",
        operator("ReduceMean", "recent", "mean", axes=[0]),
        operator("Cast", "t", "time", to=1),
        operator("Add", ["mean", "x_t"], "sum"),
        operator("Add", ["sum", "time"], "next", broadcast=1),
    )
    step.external_input.extend(["recent", "x_t"])
    aliases = {"all": window, "last": -1, "whole": 0}
    network = operator(
        op_type,
        ["x", "start"],
        [*aliases, "scratch"],
        step_net=step,
        timestep="t",
        recurrent_states=["state"],
        initial_recurrent_state_ids=[1],
        link_internal=["recent", "next", "x_t"],
        link_external=["state", "state", "x"],
        link_offset=[0, window, 0],
        link_window=[window, 1, 1],
        alias_src=["state"] * 3,
        alias_dst=list(aliases),
        alias_offset=list(aliases.values()),
    )
    inputs = {"x": draw.floats([steps, batch, width]), "start": draw.floats([window, batch, width])}
    return Case([network], inputs, list(aliases))


@cases("RecurrentNetwork")
def attention(draw, op_type):
    steps, source_steps, batch, width, hidden, encoded = draw.ints(6, 2, 3)
    model = model_helper.ModelHelper(name="decoder")
    outputs = rnn_cell.LSTMWithAttention(
        model,
        decoder_inputs="x",
        decoder_input_lengths="lengths",
        initial_decoder_hidden_state="h",
        initial_decoder_cell_state="c",
        initial_attention_weighted_encoder_context="context",
        encoder_output_dim=encoded,
        encoder_outputs="source",
        encoder_lengths=None,
        decoder_input_dim=width,
        decoder_state_dim=hidden,
        scope="decoder",
        attention_type=draw.pick(rnn_cell.AttentionType.Regular, rnn_cell.AttentionType.Recurrent),
    )
    sizes = {"x": (steps, width), "h": (1, hidden), "c": (1, hidden), "context": (1, encoded)}
    inputs = {name: draw.floats([rows, batch, columns]) for name, (rows, columns) in sizes.items()}
    inputs.update(source=draw.floats([source_steps, batch, encoded]), lengths=draw.integers([batch], 1, steps))
    return case_of(model, draw, inputs, outputs)


@cases("ONNXWhile")
def counted_while(draw, op_type):
    """The body reads its index, its condition and an undeclared outer blob, and hands one state on to another."""
    body = net_of(
        "body",
        operator("Cast", "index", "time", to=1),
        operator("Cast", "running", "gate", to=1),
        operator("Mul", ["state", "factor"], "scaled"),
        operator("Add", ["scaled", "time"], "moved"),
        operator("Add", ["moved", "gate"], "next"),
        operator("LT", ["index", "last"], "again"),
        operator("ExpandDims", "next", "row", dims=[0]),
    )
    body.external_input.extend(["index", "running", "state", "other", "factor", "last"])
    body.external_output.extend(["again", "next", draw.pick("state", "moved"), "row"])
    has_count, has_cond = draw.pick((1, 1), (1, 0), (0, 1))
    settings = {"has_trip_count": has_count, "has_cond": has_cond, "disable_scopes": draw.flag()}
    ops = [
        operator("Tanh", "x", "factor"),
        operator(op_type, ["count", "go", "x", "x"], ["y", "z", "rows"], body=body, **settings),
    ]
    inputs = {"x": draw.floats(draw.shape(1, 2)), "go": draw.array([], bool), "last": draw.integers([], 0, 3, np.int64)}
    inputs["count"] = draw.integers([], 0, 4, np.int64)
    has_turns = (inputs["count"] or not has_count) and (inputs["go"] or not has_cond)
    # With no turn, Caffe2 makes the stacked output int32.
    return Case(ops, inputs, ["y", "z", "rows"] if has_turns else ["y", "z"])
