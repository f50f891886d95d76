"""Decoders for connectionist temporal classification (CTC). Label 0 is the blank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import highest, join_images, places_where
from devplace.export.operators.common.segments import combine_segments
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.graph.control import loop


@rule("CTCGreedyDecoder")
def greedy(op: OpContext, scores: Value, lengths: Value | None = None, *, merge_repeated: bool = True) -> list[Value]:
    g = op.g
    labels = g.op("ArgMax", scores, axis=2, keepdims=0).transpose().cast(np.int32)
    is_kept = labels > 0
    if merge_repeated:
        is_kept &= ~labels.equal(g.op("Pad", labels, [0, 1, 0, 0]).slice(1, 0, -1))
    if lengths is not None:
        is_kept &= g.range(scores.dim(0), lengths.dtype) < lengths.unsqueeze(1)
    return [is_kept.cast(np.int32).sum([1]), labels.ravel().gather(places_where(is_kept.ravel()))]


class _Candidates(NamedTuple):
    """The prefixes that one time step reached, likeliest first. The first few are the beam."""

    prefixes: Value
    """Rows of labels, each followed by at least one 0."""
    blank: Value
    """The probability of the paths that end in a blank."""
    labelled: Value
    """The probability of the other paths."""


@rule("CTCBeamSearchDecoder", note="runs as a Loop over sequences and time steps")
def beam_search(
    op: OpContext,
    probabilities: Value,
    lengths: Value | None = None,
    *,
    beam_width: int = 10,
    num_candidates: int = 1,
    prune_threshold: float = 0.001,
) -> Sequence[Value]:
    if min(beam_width, num_candidates) < 1:
        raise op.error("its 'beam_width' and 'num_candidates' must be positive. Correct the net.")
    g = op.g

    def decode(index: Value) -> list[Value]:
        sequence = probabilities.gather(index, 1)
        steps = g.scalar(sequence.dim(0) if lengths is None else lengths.gather(index))

        def step(time: Value, state: list[Value]) -> tuple[None, _Candidates, list[Value]]:
            return None, _advance(_Candidates(*state), sequence.gather(time), beam_width, prune_threshold), []

        start = [g.constant([[0]], np.int64), g.constant([1.0]), g.constant([0.0])]
        best = _Candidates(*(part.slice(0, 0, num_candidates) for part in loop(g, step, start, count=steps)))
        is_label, totals = best.prefixes > 0, g.where(steps > 0, best.blank + best.labelled, 0)
        labels = best.prefixes.ravel().gather(places_where(is_label.ravel())).cast(np.int32)
        missing = g.sizes([0, num_candidates - totals.dim(0)])
        return [g.op("Pad", is_label.cast(np.int32).sum([1]), missing), labels, g.op("Pad", totals, missing)]

    empties = [g.constant([], dtype) for dtype in (np.int32, np.int32, np.float32)]
    return join_images(probabilities.dim(1), decode, empties)


def _advance(before: _Candidates, frame: Value, beam_width: int, threshold: float) -> _Candidates:
    """Each prefix of the beam stays as it is, or grows by a label that is likely enough."""
    g = frame.g
    known = g.op("Pad", before.prefixes, [0, 0, 0, 1])
    beam, blank, labelled = (part.slice(0, 0, beam_width) for part in (known, before.blank, before.labelled))
    ends = (beam > 0).cast(np.int64).sum([1], keepdims=True)
    last = g.op("GatherElements", beam, ends - 1, axis=1)
    is_likely = (frame > threshold) | (frame.reduce("Max") <= threshold)
    labels = places_where(is_likely.slice(0, 1)) + 1

    is_end = g.range(beam.dim(1)).equal(ends).cast(np.int64)
    grown = (beam.unsqueeze(1) + is_end.unsqueeze(1) * labels.with_rank(2)).flatten(2)
    prefixes, _, ids = g.ops("Unique", g.concat([known, grown]), outputs=3, axis=0)
    prefixes, ids = g.refine(prefixes, [None, None]), g.refine(ids, [None])
    beam_ids, grown_ids = ids.slice(0, 0, beam.dim(0)), ids.slice(0, known.dim(0))

    def recovered(part: Value) -> Value:
        """What a grown prefix had in the step before, if it was reached there but missed the beam."""
        missed_ids = ids.slice(0, beam.dim(0), known.dim(0))
        return combine_segments(part.slice(0, beam_width), missed_ids, prefixes.dim(0)).gather(grown_ids)

    def merged(stayed: Value, extended: Value) -> Value:
        return combine_segments(g.concat([stayed, extended]), g.concat([beam_ids, grown_ids]), prefixes.dim(0))

    # A repeat of the last label is a new label only after a blank.
    sources = blank.unsqueeze(1) + g.where(last.equal(labels), 0, labelled.unsqueeze(1))
    old_blank, old_labelled = recovered(before.blank), recovered(before.labelled)
    extended = ((sources + old_labelled.reshape_like(sources)) * frame.gather(labels)).ravel()
    pruned, last = g.where(is_likely, frame, 0), last.ravel()
    new_blank = merged((blank + labelled) * pruned.gather(0), (old_blank + old_labelled) * frame.gather(0))
    new_labelled = merged(labelled * pruned.gather(last), extended)

    stays = (is_likely.gather(0) | is_likely.gather(last)).cast(np.int64)
    reached = places_where(merged(stays, g.full(grown_ids.dims, 1, np.int64)) > 0)
    order = reached.gather(highest((new_blank + new_labelled).gather(reached), 0)[1])
    return _Candidates(prefixes.gather(order), new_blank.gather(order), new_labelled.gather(order))
