"""The walk over a net: apply each operator's rule, and gather every problem on the way."""

import functools
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

from devplace.devices import Device, DeviceOption
from devplace.errors import ConversionError, DevplaceError, GraphError, suggestion
from devplace.export.arguments import check_engine, check_unread
from devplace.export.context import Absent, Blob, OpContext, Options, Quantized, Workspace
from devplace.export.rules import RULES, Rule, find_rule
from devplace.export.sharing import SHARED_WRITE, SHARED_WRITE_RULE
from devplace.graph import Builder, Value, metadata
from devplace.net import Net, Op
from devplace.net.versions import Dataflow, Version


class Converter:
    def __init__(self, g: Builder, options: Options, user_rules: Mapping[str, Rule], *, pins: bool) -> None:
        self.problems: list[str] = []
        self.g, self.options, self._user_rules, self._pins = g, options, user_rules, pins
        self._failed: list[str] = []
        self._without_rule: dict[str, list[Op]] = {}

    def run(
        self,
        net: Net,
        workspace: Workspace,
        wanted: Collection[str] | None,
        *,
        device: DeviceOption | None = None,
        given: Mapping[int, Workspace] | None = None,
        versions: dict[Version, Blob] | None = None,
    ) -> Workspace:
        """The workspace after as much of `net` as the wanted blobs need; with None, after all of it.

        `given` replaces the operators at some positions by their results. `versions` receives every value written.
        """
        flow = Dataflow(net.ops)
        final = {flow.final(blob) for blob in wanted or ()}
        positions = range(len(net.ops)) if wanted is None else flow.needed_for(final)
        needed = final.union(*(flow.reads[position] + flow.kept[position] for position in positions))
        written: dict[str, Blob] = {}
        current: Workspace = ChainMap(written, workspace)  # type: ignore[arg-type]
        for position in positions:
            op, writes = net.ops[position], flow.writes[position]
            if given is not None and position in given:
                results = given[position]
            else:
                blobs = [version.blob for version in writes if wanted is None or version in needed]
                results = self._convert(op, current, blobs, op.device_option or net.device_option or device)
            for version in writes:
                absent = Absent(f"{op} has no ONNX form for its output {version.blob!r}. Do not use that blob.")
                written[version.blob] = results.get(version.blob, absent)
                if versions is not None:
                    versions[version] = written[version.blob]
        return current

    def raise_problems(self) -> None:
        unknown = [self._describe_missing_rule(ops) for ops in self._without_rule.values()]
        if unknown or self.problems:
            raise ConversionError(
                *unknown, *dict.fromkeys(self.problems), operators=[*self._without_rule, *self._failed]
            )

    def _convert(self, op: Op, workspace: Workspace, wanted: Sequence[str], device: DeviceOption | None) -> Workspace:
        failed = dict.fromkeys(wanted, Absent())
        rule = self._rule(op)
        if rule is None:
            return failed
        run = functools.partial(self.run, device=device)
        context = OpContext(op, rule.alias_of or op.type, self.g, self.options, workspace, wanted, run)
        earlier_problems = len(self.problems)
        try:
            check_engine(context)
            inputs = [] if rule.nested else [read_blob(context, blob) for blob in op.inputs]
            with self.g.annotated(self._annotations(op, device)):
                results = rule.apply(context, inputs)
            check_unread(context, rule)
        except ConversionError as error:
            self.problems += error.problems
        except GraphError as error:
            self.problems.append(f"{op}: {error}. {_describe_inputs(op, workspace)}")
        except DevplaceError as error:
            self.problems.append(str(error) if str(op) in str(error) else f"{op}: {error}")
        except (ArithmeticError, LookupError, ValueError) as error:
            # A malformed operator, such as one with too few pads, fails in whichever line first relies on it.
            self.problems.append(f"{op}: its arguments do not fit ({error!r}). {_describe_inputs(op, workspace)}")
        else:
            for blob, result in results.items():
                if (value := tensor_of(result)) is not None:
                    self.g.label(value, blob)
            return results
        self._failed += [op.type] * (len(self.problems) > earlier_problems)
        return failed

    def _rule(self, op: Op) -> Rule | None:
        rule = SHARED_WRITE_RULE if op.type == SHARED_WRITE else self._user_rules.get(op.type) or find_rule(op.type)
        if rule is not None and rule.convert is not None:
            return rule
        same_type = self._without_rule.setdefault(op.type, [])
        if not any(other is op for other in same_type):
            same_type.append(op)
        return None

    def _annotations(self, op: Op, option: DeviceOption | None) -> dict[str, str]:
        annotations = {
            metadata.SOURCE_TYPE: op.type,
            metadata.SOURCE_NAME: op.name,
            metadata.SOURCE_OUTPUT: op.outputs[0] if op.outputs else "",
        }
        if self.options.training and op.outputs and (op.type == "Gather" or op.type.startswith("Sparse")):
            # Caffe2's sparse optimizers update once for each lookup, so the builder must not merge equal ones.
            annotations["devplace.lookup"] = op.outputs[0]
        if self._pins:
            device = Device.from_option(option)
            annotations[metadata.DEVICE] = str(device)
            annotations[metadata.LAYER_ANNOTATION] = "cpu" if device.kind == "cpu" else ""
        return annotations

    def _describe_missing_rule(self, ops: Sequence[Op]) -> str:
        first = ops[0]
        subject = f"{first} and {len(ops) - 1} more" if len(ops) > 1 else str(first)
        cut = "choose outputs before it with `outputs=`"
        if first.type == "Load":
            return f"{subject}: a file that a net names is never opened. Pass the checkpoint itself with `init=`."
        if (refusal := self._user_rules.get(first.type) or find_rule(first.type)) is not None:
            return f"{subject}: standard ONNX cannot express it: {refusal.note.rstrip('.')}. Remove it, or {cut}."
        if "Gradient" in first.type:
            return f"{subject}: it belongs to the backward pass. Use `devplace edit --strip-training`, or {cut}."
        return f"{subject}: no rule converts this type.{suggestion(first.type, RULES)} Add one with `rules=`, or {cut}."


def read_blob(op: OpContext, name: str) -> Value | Quantized:
    """A blob of the operator's workspace. If its maker failed, the error is empty: that problem is already listed."""
    blob = op.workspace.get(name)
    if blob is None:
        raise op.error(f"nothing writes its input {name!r}. Fill it in the init net, or name it in `inputs=`.")
    if isinstance(blob, Absent):
        raise ConversionError(*filter(None, [blob.reason]))
    return blob


def tensor_of(blob: Blob | None) -> Value | None:
    return blob.integers if isinstance(blob, Quantized) else blob if isinstance(blob, Value) else None


def _describe_inputs(op: Op, workspace: Workspace) -> str:
    values = ((name, tensor_of(workspace.get(name))) for name in op.inputs[:6])
    listed = ", ".join(f"{name!r} is {value.spec}" for name, value in values if value is not None)
    return f"Check its arguments, the weights and `inputs=`{f' ({listed})' if listed else ''}."
