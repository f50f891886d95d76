"""Each rule's export and each gradient, through ONNX Runtime's real CUDA provider over the strict stand-ins."""

import warnings

import numpy as np
import onnx_ir as ir

import devplace
from devplace.autodiff import differentiate
from devplace.graph.float16 import with_float16_products
from tests.autodiff.test_rules import Problem
from tests.support.cuda_sweep import sweep
from tests.support.gradient_cases import CASES
from tests.support.image_nets import residual_net
from tests.support.onnx_models import parse
from tests.support.recorded_cases import NEED_FIXED_SIZES, arrays_of, model_of, read_cases


def assert_all_run(models, judged=0.9):
    verdicts = dict(zip(models, sweep(list(models.values())), strict=True))
    assert {name: cause for name, (verdict, cause) in verdicts.items() if verdict not in ("ran", "unjudged")} == {}
    assert sum(verdict == "ran" for verdict, _ in verdicts.values()) >= judged * len(models)


def exported(case):
    """With dynamic sizes, which leave the most to run time."""
    feeds, is_fixed = arrays_of(case["inputs"]), case["op"] in NEED_FIXED_SIZES
    inputs = {name: (x.dtype, x.shape if is_fixed else [None] * x.ndim) for name, x in feeds.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", devplace.DevplaceWarning)
        return devplace.to_onnx(model_of(case), inputs, list(case["outputs"])), feeds


def test_the_export_of_every_operator():
    """One case of each, with an empty input if there is one."""
    cases = sorted(read_cases(), key=lambda case: any(0 in x["shape"] for x in case["inputs"].values()))
    assert_all_run({case["name"]: exported(case) for case in {case["op"]: case for case in cases}.values()})


def test_the_gradient_of_every_operator():
    models = {}
    for index, case in enumerate(CASES):
        problem = Problem(case, np.float32, free=index % 2)
        wrt = {name: f"{name}_grad" for name in problem.wrt}
        model = differentiate(ir.from_proto(problem.forward), "y", wrt, seed="y_grad", for_accelerator=True)
        models[f"{case.op}-{index}"] = ir.to_proto(model), problem.feeds
    assert_all_run(models)


def test_training_graphs_in_both_precisions():
    net, models = residual_net(), {}

    def runtime(proto):
        halved = ir.to_proto(with_float16_products(ir.from_proto(proto), net.parameters))
        return lambda feeds: models.update({len(models): (proto, feeds), len(models) + 1: (halved, feeds)}) or {}

    for free_batch in (False, True):
        net.results(free_batch, runtime=runtime, tuned=False, for_accelerator=True)
    assert_all_run(models, judged=1)


def test_a_node_that_is_pinned_behind_arithmetic_on_shapes():
    model = parse("""(float[N, 3] x) => (float[?, ?] y, int64[?] padded) <int64[2] more = {0, 1}> {
        shape = Shape(x)
        wider = Add(shape, more)
        [pinned] y = ConstantOfShape(wider)
        padded = Pad(wider, more)
    }""")
    plain = type(model).FromString(model.SerializeToString())
    model.graph.node[2].metadata_props.add(key="layer_ann", value="cpu")
    feeds = {"x": np.ones((2, 3), np.float32)}
    assert_all_run({"no kernel": (plain, feeds), "by choice": (model, feeds)}, judged=0.5)
