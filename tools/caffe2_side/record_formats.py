"""Record, with real Caffe2, the files and values in tests/net/fixtures and tests/data/fixtures."""

import json
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_legacy_pb2, caffe2_pb2, metanet_pb2
from caffe2.python import brew, core, model_helper, utils, workspace
from caffe2.python.predictor import predictor_exporter

TESTS = Path(__file__).resolve().parents[2] / "tests"
NET, DATA = TESTS / "net" / "fixtures", TESTS / "data" / "fixtures"
TYPES = core.DataType
NUMERIC = ("float32", "float64", "float16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
random = np.random.RandomState(0)


def record_schema():
    schema = {}

    def add_enums(owner):
        for enum in owner.enum_types_by_name.values():
            schema[enum.name] = {value.name: value.number for value in enum.values}

    def add(message):
        schema[message.name] = {
            field.name: [field.number, field.type, field.label, field.GetOptions().packed] for field in message.fields
        }
        add_enums(message)
        for nested in message.nested_types:
            add(nested)

    for module in (caffe2_pb2, metanet_pb2, caffe2_legacy_pb2):
        add_enums(module.DESCRIPTOR)
        for message in module.DESCRIPTOR.message_types_by_name.values():
            add(message)
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(schema.items()))
    (NET / "schema.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def fetch(name):
    try:
        value = workspace.FetchBlob(name)
    except TypeError:
        return workspace.FetchInt8Blob(name).data
    return value.astype("S") if value.dtype == object else value


def record_fills():
    net = core.Net("fills")
    net.GivenTensorFill([], "given", shape=[20, 20], values=random.randn(400).astype("f"))
    net.GivenTensorFill([], "given_scalar", shape=[], values=[2.5])
    net.GivenTensorFill([], "given_empty", shape=[0, 3], values=[])
    net.GivenTensorFill([], "given_as_int64", shape=[2], values=[2**40, -3], dtype=TYPES.INT64)
    net.GivenTensorFill([], "given_as_named_double", shape=[2], values=[0.1, 2.0], dtype="double")
    net.GivenTensorFill([], "given_as_bool", shape=[3], values=[0, 2, 1], dtype=TYPES.BOOL)
    net.GivenTensorIntFill([], "int_ignores_dtype", shape=[2], values=[1, -2], dtype=TYPES.FLOAT)
    net.GivenTensorInt64Fill(
        [], "long_ints", shape=[300], values=random.randint(-(2**62), 2**62, 300) >> np.arange(300) % 63
    )
    net.GivenTensorInt16Fill([], "int16", shape=[2], values=[-300, 7])
    net.GivenTensorDoubleFill([], "double", shape=[2], values=[0.1, 1e30])
    net.GivenTensorBoolFill([], "bool", shape=[2, 1], values=[True, False])
    net.GivenTensorStringFill([], "strings", shape=[2], values=[b"a", b"caf\xe9"])
    net.GivenTensorByteStringToUInt8Fill([], "bytes", shape=[2, 2], values=[b"\x00\x01\xfe\x00"])
    net.Int8GivenTensorFill([], "int8", shape=[3], values=b"\x00\x80\xff", Y_scale=0.5, Y_zero_point=128)
    net.Int8GivenIntTensorFill([], "int8_bias", shape=[2], values=[-70000, 5], Y_scale=0.25, Y_zero_point=0)
    net.ConstantFill([], "zeros", shape=[2, 3])
    net.ConstantFill([], "constant_scalar", value=1.5)
    net.ConstantFill([], "constant_of_an_int", shape=[2], value=3)
    net.ConstantFill([], "constant_string", shape=[2], value="x", dtype=TYPES.STRING)
    net.ConstantFill([], "constant_double", shape=[2], value=0.1, dtype=TYPES.DOUBLE)
    for name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64"):
        net.ConstantFill([], f"constant_{name}", shape=[2], value=5, dtype=getattr(TYPES, name))
    net.Float16ConstantFill([], "constant_half", shape=[2], value=0.1)
    net.RangeFill([], "range", shape=[2, 3])
    for name, shape in (("wide", [2, 4]), ("tall", [7, 2]), ("cube", [3, 3, 3])):
        net.DiagonalFill([], f"diagonal_{name}", shape=shape, value=2.0)
    net.DiagonalFill([], "diagonal_of_an_int", shape=[2, 2], value=4)
    net.ConstantFill([], "twice", shape=[1])
    net.ConstantFill([], "twice", shape=[2], value=7.0)
    workspace.RunNetOnce(net)
    (NET / "fills.pb").write_bytes(net.Proto().SerializeToString())
    (NET / "fills.pbtxt").write_text(str(net.Proto()))
    np.savez_compressed(NET / "fills.npz", **{op.output[0]: fetch(op.output[0]) for op in net.Proto().op})


def record_random_fills():
    net = core.Net("random")
    shape = [50, 20, 10, 10]
    net.UniformFill([], "uniform", shape=shape, min=-2.0, max=5.0)
    net.UniformFill([], "uniform_by_default", shape=shape)
    net.Float16UniformFill([], "half", shape=shape, min=1.0, max=3.0)
    net.UniformIntFill([], "integers", shape=shape, min=-1, max=3)
    net.UniqueUniformFill([], "unique", shape=[1000], min=10, max=1009, dtype=TYPES.INT64)
    net.GaussianFill([], "gaussian", shape=shape, mean=1.0, std=3.0)
    net.XavierFill([], "xavier", shape=shape)
    net.MSRAFill([], "msra", shape=shape)
    net.Proto().device_option.random_seed = 1
    workspace.RunNetOnce(net)
    net.Proto().ClearField("device_option")
    (NET / "random_fills.pb").write_bytes(net.Proto().SerializeToString())
    summary = {}
    for op in net.Proto().op:
        values = fetch(op.output[0])
        quantiles = np.quantile(values.astype("d"), [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
        summary[op.output[0]] = {"dtype": values.dtype.name, "quantiles": quantiles.round(5).tolist()}
    (NET / "random_fills.json").write_text(json.dumps(summary) + "\n")


def save(names, path, **args):
    operator = core.CreateOperator("Save", names, [], db=str(path), db_type="minidb", absolute_path=1, **args)
    workspace.RunOperatorOnce(operator)


def record_checkpoint():
    """Every element type, segments, bfloat16, Int8 tensors and a mutex. The values are those that Load gives."""
    arrays = {name: (random.randn(2, 3) * 50).astype(name) for name in NUMERIC}
    arrays.update(
        segmented=random.randn(5, 5).astype("f"),
        bfloat16=random.randn(4).astype("f"),
        scalar=np.array(3, "f"),
        empty=np.zeros((0, 2), "f"),
        strings=np.array([b"a", b"bc"], object),
    )
    for name, array in arrays.items():
        workspace.FeedBlob(name, array)
    options = caffe2_pb2.SerializationOptions()
    options.options.add(blob_name_regex="segmented", chunk_size=2)
    options.options.add(blob_name_regex="bfloat16", float_format=caffe2_pb2.BlobSerializationOptions.FLOAT_BFLOAT16)
    workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "mutex"))
    names = [*arrays, "quantized", "int8_bias"]
    workspace.RunOperatorOnce(
        core.CreateOperator(
            "Int8GivenTensorFill", [], "quantized", shape=[2], values=b"\x01\xff", Y_scale=0.5, Y_zero_point=9
        )
    )
    path = NET / "checkpoint.minidb"
    save([*names, "mutex"], path, options=options.SerializeToString())
    workspace.ResetWorkspace()
    workspace.RunOperatorOnce(
        core.CreateOperator("Load", [], [], db=str(path), db_type="minidb", absolute_path=1, load_all=1)
    )
    np.savez_compressed(NET / "checkpoint.npz", **{name: fetch(name) for name in names})


def record_predictor():
    model = model_helper.ModelHelper("tiny")
    brew.softmax(model, brew.fc(model, "data", "fc", 4, 3), "prob")
    model.param_init_net.Proto().device_option.random_seed = 1
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("data", random.randn(2, 4).astype("f"))
    workspace.RunNetOnce(model.net)
    meta = predictor_exporter.PredictorExportMeta(model.net.Proto(), ["fc_w", "fc_b"], ["data"], ["prob"])
    np.savez_compressed(NET / "predictor.npz", **{name: fetch(name) for name in ("data", "prob", "fc_w", "fc_b")})
    predictor_exporter.save_to_db("minidb", str(NET / "predictor.minidb"), meta)


def record_plan():
    """A plan that sets up, trains and tests, and the test net's result when only the set-up has run."""
    workspace.ResetWorkspace()
    train = model_helper.ModelHelper(name="train")
    given = {"weight_init": ("GivenTensorFill", {"values": random.randn(2, 3).astype("f")})}
    loss = train.AveragedLoss(train.SquaredL2Distance([brew.fc(train, "x", "y", 3, 2, **given), "target"], "d"), "loss")
    train.AddGradientOperators([loss])
    for weight, gradient in train.param_to_grad.items():
        train.Sub([weight, gradient], weight)
    scale = core.Net("scale")
    scale.Scale("y_w", "y_w", scale=2.0)
    test = core.Net("test")
    test.Relu(test.FC(["x", "y_w", "y_b"], "y"), "z")
    plan = core.Plan("plan")
    plan.AddStep(core.execution_step("set_up", [train.param_init_net, scale]))
    plan.AddStep(core.execution_step("epochs", [core.execution_step("steps", train.net)], num_iter=3))
    plan.AddStep(core.execution_step("check", test))
    (NET / "plan.pb").write_bytes(plan.Proto().SerializeToString())
    (NET / "plan.pbtxt").write_text(str(plan.Proto()))
    workspace.FeedBlob("x", random.randn(4, 3).astype("f"))
    for net in (train.param_init_net, scale, test):
        workspace.RunNetOnce(net)
    np.savez_compressed(NET / "plan.npz", x=fetch("x"), z=fetch("z"))


def record_datasets():
    """A minidb, and the batch that TensorProtosDBInput makes of it."""
    records = {}
    for index in range(12):
        tensors = (
            random.randint(0, 256, (1, 4, 4)).astype("u1"),
            np.array(index % 3, "i4"),
            random.randn(2).astype("f"),
        )
        protos = caffe2_pb2.TensorProtos(protos=[utils.NumpyArrayToCaffe2Tensor(tensor) for tensor in tensors])
        records[f"train_{index:03d}".encode()] = protos.SerializeToString()
    database = core.C.create_db("minidb", str(DATA / "train.minidb"), core.C.Mode.new)
    transaction = database.new_transaction()
    for key, value in records.items():
        transaction.put(key, value)
    del transaction, database
    net = core.Net("read")
    reader = net.CreateDB([], "reader", db=str(DATA / "train.minidb"), db_type="minidb")
    names = ["data", "label", "column_2"]
    net.TensorProtosDBInput([reader], names, batch_size=len(records))
    workspace.RunNetOnce(net)
    np.savez_compressed(DATA / "train_as_read.npz", **{name: fetch(name) for name in names})


if __name__ == "__main__":
    for record in (
        record_schema,
        record_fills,
        record_random_fills,
        record_checkpoint,
        record_predictor,
        record_datasets,
        record_plan,
    ):
        record()
