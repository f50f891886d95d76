"""RecurrentNetwork: a step net that runs over the first axis of the first input. Any but the standard ones loop."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from devplace.export.context import Blob, OpContext, Workspace
from devplace.export.converter import read_blob
from devplace.export.operators.control import required_net
from devplace.export.operators.recurrent.patterns import NotStandardError, StepNet
from devplace.export.operators.recurrent.standard import Layers
from devplace.export.rules import rule
from devplace.graph import Size, Value, loop
from devplace.net import Net
from devplace.net.roles.training_nets import RECURRENT_BACKWARD_ARGUMENTS
from devplace.net.versions import net_effects


class _Link(NamedTuple):
    """At step t, the blob `internal` is rows t + offset to before t + offset + window of `external`."""

    internal: str
    external: str
    offset: int
    window: int


@rule(
    "RecurrentNetwork",
    ignores=[*RECURRENT_BACKWARD_ARGUMENTS, "enable_rnn_executor", "rnn_executor.num_threads", "rnn_executor_debug"],
    nested=True,
)
def recurrent_network(
    op: OpContext,
    *,
    recurrent_states: Sequence[str] = (),
    initial_recurrent_state_ids: Sequence[int] = (),
    timestep: str = "timestep",
) -> Workspace:
    g, step_net, links = op.g, required_net(op, "step_net"), _links(op)
    sequence = _tensor(op, op.workspace, op.source.inputs[0])
    initial = {
        state: _initial_rows(_tensor(op, op.workspace, op.source.inputs[position]), sequence.dim(1))
        for state, position in zip(recurrent_states, initial_recurrent_state_ids, strict=True)
    }
    # A state starts with some rows, usually one. Each step sees that many, and writes the next.
    step = net_effects(step_net)
    for link in links:
        if link.external in initial and link.internal in step.writes:
            initial[link.external] = _with_row_count(initial[link.external], link.offset)
    lengths = {
        state: op.known(rows.dim(0), f"the first size of the state {state!r}") for state, rows in initial.items()
    }
    writers = _writing_links(op, links, lengths, step.writes)
    if shared := [blob for blob in step.reads if blob in step.writes and blob not in (link.internal for link in links)]:
        raise op.error(f"its step net changes {shared[0]!r}, which lives outside it. Make that a recurrent state.")
    aliases = list(zip(op.args("alias_src", str), op.args("alias_dst", str), op.args("alias_offset", int), strict=True))
    with contextlib.suppress(NotStandardError):
        layers = _standard_layers(op, step_net, links, initial, timestep)
        return _aliased(op, aliases, initial, layers.all_steps, layers.last_step)

    def one_step(index: Value, recent: list[Value]) -> tuple[None, list[Value], list[Value]]:
        now, history = index.unsqueeze(0), dict(zip(initial, recent, strict=True))
        linked: dict[str, Blob] = {timestep: now.cast(np.int32)}
        for link in links:
            if link.external not in history:
                linked[link.internal] = _rows(_tensor(op, op.workspace, link.external), now + link.offset, link.window)
            elif link.offset + link.window <= lengths[link.external]:
                linked[link.internal] = _rows(history[link.external], link.offset, link.window)
        after = op.run(step_net, {**op.workspace, **linked}, list(writers.values()))
        rows = [_tensor(op, after, writers[state]).reshape(old.dims[1:]) for state, old in history.items()]
        return None, [_shifted(old, row) for old, row in zip(recent, rows, strict=True)], rows

    results = loop(g, one_step, list(initial.values()), count=sequence.dim(0))
    last, stacked = (
        dict(zip(initial, part, strict=True)) for part in (results[: len(initial)], results[len(initial) :])
    )
    return _aliased(op, aliases, initial, stacked.__getitem__, last.__getitem__)


def _standard_layers(
    op: OpContext, step_net: Net, links: Sequence[_Link], initial: Mapping[str, Value], timestep: str
) -> Layers:
    steps = _tensor(op, op.workspace, op.source.inputs[0]).dim(0)
    if any(link.window != 1 or link.offset not in (0, link.external in initial) for link in links) or any(
        rows.shape[0] != 1 for rows in initial.values()
    ):
        raise NotStandardError
    previous, following = (
        {link.internal: link.external for link in links if link.external in initial and link.offset == offset}
        for offset in (0, 1)
    )
    sequences = {
        link.internal: _tensor(op, op.workspace, link.external) for link in links if link.external not in initial
    }
    sequences = {name: x if x.dim(0) == steps else x.slice(0, 0, steps) for name, x in sequences.items()}
    step = StepNet(step_net, previous, following, {timestep, *(link.internal for link in links)})
    return Layers(op, step, timestep, sequences, initial, lambda name: _tensor(op, op.workspace, name))


def _aliased(
    op: OpContext,
    aliases: Sequence[tuple[str, str, int]],
    initial: Mapping[str, Value],
    all_steps: Callable[[str], Value],
    last_steps: Callable[[str], Value],
) -> Workspace:
    """The outputs that are wanted. Each is the rows of a state from some offset on."""
    written = {}
    for source, target, offset in (alias for alias in aliases if alias[1] in op.wanted):
        if source not in initial:
            written[target] = _tensor(op, op.workspace, source).slice(0, offset)
        elif abs(offset) == initial[source].shape[0]:
            written[target] = all_steps(source) if offset > 0 else last_steps(source)
        else:
            written[target] = op.g.concat([initial[source], all_steps(source)]).slice(0, offset)
    return written


def _links(op: OpContext) -> list[_Link]:
    offsets = op.args("link_offset", int)
    columns = op.args("link_internal", str), op.args("link_external", str), offsets
    return [_Link(*row) for row in zip(*columns, op.args("link_window", int, [1] * len(offsets)), strict=True)]


def _writing_links(
    op: OpContext, links: Sequence[_Link], lengths: Mapping[str, int], writes: Sequence[str]
) -> dict[str, str]:
    """For each state, the blob of the step net that is its next row."""
    writers = {}
    for state, length in lengths.items():
        written = [link for link in links if link.external == state and link.internal in writes]
        if [(link.offset, link.window) for link in written] != [(length, 1)]:
            raise op.error(f"its step net must write the next row of {state!r}, and no other. Correct its links.")
        writers[state] = written[0].internal
    return writers


def _tensor(op: OpContext, workspace: Workspace, name: str) -> Value:
    blob = read_blob(replace(op, workspace=workspace), name)
    if not isinstance(blob, Value):
        raise op.error(f"{name!r} is an Int8 tensor. Put an Int8Dequantize before it.")
    return blob


def _initial_rows(start: Value, batch: Size) -> Value:
    if start.rank == 1:
        return start.expand([1, batch, start.dim(0)])
    return start.unsqueeze(0) if start.rank == 2 else start


def _with_row_count(start: Value, count: int) -> Value:
    """Where the number of rows is free, the run fails unless it is `count`."""
    if isinstance(start.shape[0], int):
        return start
    return start.g.refine(start.g.op("Split", start, [count], axis=0), [count, *start.shape[1:]])


def _rows(x: Value, first: Size, count: int) -> Value:
    if x.shape[0] == count and isinstance(first, int):
        return x
    return x.g.refine(x.slice(0, first, first + count), [count, *x.shape[1:]])


def _shifted(recent: Value, row: Value) -> Value:
    newest = row.unsqueeze(0)
    return recent.g.refine(
        newest if recent.shape[0] == 1 else recent.g.concat([recent.slice(0, 1), newest]), recent.shape
    )
