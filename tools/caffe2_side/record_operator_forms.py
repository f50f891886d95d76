"""Record how many inputs and outputs each Caffe2 operator takes, and which of them may or must share a blob.

Usage: record_operator_forms.py schemas/caffe2_operator_forms.json

Caffe2's Python API does not tell which in-place pairs are allowed, so each is put to its schema check.
"""

import itertools
import json
import sys
from pathlib import Path

from caffe2.proto import caffe2_pb2
from caffe2.python import core, dyndep, workspace

PROBED = 8
MANY = 1000
# The schema check comes first. No operator exists for this device, so none is ever created.
NOWHERE = core.DeviceOption(caffe2_pb2.PROTO_OPENCL)


def passes(type_, args, input_count, output_count, shared):
    inputs = [f"absent_{index}" for index in range(input_count)]
    outputs = [f"output_{index}" for index in range(output_count)]
    for read, written in shared:
        if read < input_count and written < output_count:
            outputs[written] = inputs[read]
    try:
        workspace.RunOperatorOnce(
            core.CreateOperator(type_, inputs, outputs, device_option=NOWHERE, **dict.fromkeys(args, 1))
        )
    except RuntimeError as error:
        return "did not pass schema checking" not in str(error)
    return True


def span(is_allowed, fewest, most):
    """The fewest and the most, or None for no limit. Some schemas hide both in a function."""
    allowed = [count for count in range(fewest, min(most, MANY) + 1) if is_allowed(count)] or [fewest, MANY]
    return [allowed[0], None if allowed[-1] > MANY // 2 else allowed[-1]]


def form(type_, schema):
    reads, writes = range(min(schema.max_input, PROBED)), range(min(schema.max_output, PROBED))
    required = [pair for pair in itertools.product(reads, writes) if schema.inplace_enforced(*pair)]
    counts = [
        (ins, outs)
        for ins in range(schema.min_input, min(schema.max_input, schema.min_input + 2 * PROBED) + 1)
        for outs in range(schema.min_output, min(schema.max_output, schema.min_output + 2 * PROBED) + 1)
        if schema.num_inputs_allowed(ins)
        and schema.num_outputs_allowed(outs)
        and schema.num_inputs_outputs_allowed(ins, outs)
        and schema.CalculateOutput(ins) in (-1, outs)
    ]
    args = [argument.name for argument in schema.args if argument.required]
    allowed = []
    for read, written in itertools.product(reads, writes):
        fitting = next((count for count in counts if count[0] > read and count[1] > written), None)
        is_free = all(written != taken for _, taken in required)
        if fitting and is_free and passes(type_, args, *fitting, [*required, (read, written)]):
            allowed.append((read, written))
    found = {
        "inputs": span(schema.num_inputs_allowed, schema.min_input, schema.max_input),
        "outputs": span(schema.num_outputs_allowed, schema.min_output, schema.max_output),
        "may_share": "any" if len(allowed) == len(reads) * len(writes) > 1 else allowed,
        "must_share": required,
        "arguments": args,
    }
    return {key: value for key, value in found.items() if value}


def main(path):
    import torch

    for library in Path(torch.__file__).parent.glob("lib/libcaffe2_detectron_ops*.so"):
        dyndep.InitOpsLibrary(str(library))
    schemas = {type_: workspace.C.OpSchema.get(type_) for type_ in sorted(core._GetRegisteredOperators())}
    rows = [
        f"{json.dumps(type_)}:{json.dumps(form(type_, schema), separators=(',', ':'))}"
        for type_, schema in schemas.items()
        if schema is not None
    ]
    head = f'{{"version":1,"source":"torch {torch.__version__}","probed":{PROBED},"operators":{{\n'
    Path(path).write_text(head + ",\n".join(rows) + "\n}}\n")


if __name__ == "__main__":
    main(sys.argv[1])
