"""ONNX Runtime's fused attention operators and its rotary embedding."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.errors import GraphError
from devplace.graph.definitions.table import Outputs, definition, refuse
from devplace.graph.value import Size, Value

_USUAL_FILTER = -10000.0


@definition("com.microsoft.Attention")
def self_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    offsets: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    mask_filter_value: float = _USUAL_FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Outputs:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    g, projected = x.g, x @ weights
    sizes = g.sizes(qkv_hidden_sizes or [weights.dim(1) // 3] * 3)
    q, k, v = g.ops("Split", projected if bias is None else projected + bias, sizes, axis=2, outputs=3)
    pasts = [None, None] if past is None else [past.gather(0), past.gather(1)]
    settings = {"mask_filter_value": mask_filter_value, "scale": scale, "unidirectional": unidirectional}
    y, k, v = _multi_head(q, k, v, mask, offsets, pasts, num_heads, **settings)
    return [y, g.concat([k.unsqueeze(0), v.unsqueeze(0)]) if k.shape == v.shape else None]


@definition("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    offsets: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    **settings: float,
) -> Outputs:
    if k is None or v is None:
        raise GraphError("its keys and values are packed. Export them as inputs of their own")
    if bias is not None:
        width = q.dim(2)
        q = q + bias.slice(0, 0, width)
        if k.rank == 3:
            k, v = k + bias.slice(0, width, 2 * width), v + bias.slice(0, 2 * width)
    return _multi_head(q, k, v, mask, offsets, [past_keys, past_values], num_heads, **settings)


@definition("com.microsoft.GroupQueryAttention")
def grouped_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    rotary_positions: Value | None = None,
    offsets: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> Outputs:
    refuse(smooth_softmax=smooth_softmax == 1)
    g, length = q.g, q.dim(1)
    if k is None or v is None:
        packed = _heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = g.ops("Split", packed, [num_heads, kv_num_heads, kv_num_heads], axis=1, outputs=3)
    else:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    # A first prompt is padded at its end, and any later one follows what each sample has in the cache.
    ends, total = g.refine(last_positions.ravel(), q.shape[:1]).cast(np.int64).unsqueeze(1) + 1, g.scalar(total_length)
    cached = (ends - length) * (total > g.scalar(length)).cast(np.int64)
    positions = cached + g.range(length)
    if do_rotary and cos is not None and sin is not None:
        turns = positions if rotary_positions is None else rotary_positions
        q, k = (_rotated(part, turns, cos, sin, rotary_interleaved) for part in (q, k))
    room = 0 if past_keys is None else past_keys.dim(2)
    slots = g.range(room)
    # What lies in the cache behind a sample's own entries counts as being in the far future.
    key_positions = g.concat([g.where(slots < cached, slots, total + slots), positions], 1).unsqueeze(1)
    distances = positions.unsqueeze(2) - key_positions
    is_seen = (distances >= 0) & (key_positions < ends.unsqueeze(2))
    is_seen = is_seen & (distances < local_window_size) if local_window_size >= 0 else is_seen
    k, v = (new if old is None else g.concat([old, new], 2) for old, new in ((past_keys, k), (past_values, v)))
    if offsets is not None:
        sources = g.op("Min", key_positions, offsets.dim(3) - g.constant(1)).unsqueeze(1)
        dims = [q.dim(0), offsets.dim(1), length]
        offsets = g.op("GatherElements", offsets.expand([*dims, 1]), sources.expand([*dims, k.dim(2)]), axis=3)
    y = _attend(q, k, v, [offsets, _offsets(is_seen.unsqueeze(1), _lowest(q), q)], scale, softcap)
    places = g.range(g.op("Max", total, g.scalar(room)))
    sources = g.op("Min", g.where(places < cached, places, places - cached + room), k.dim(2) - g.constant(1))
    is_filled = (places < cached + length).cast(q.dtype).unsqueeze(1, 3)
    sources = sources.unsqueeze(1, 3).expand([*k.dims[:2], 1, k.dim(3)])
    return [y, *(g.op("GatherElements", part, sources, axis=2) * is_filled for part in (k, v))]


@definition("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Outputs:
    refuse(is_packed_batching=is_packed_batching)
    heads = x if x.rank == 4 else _heads(x, num_heads or x.dim(2) // (2 * cos.dim(1)))
    if positions.rank < 2:
        positions = (positions + x.g.range(heads.dim(2))).unsqueeze(0)
    if rotary_embedding_dim:
        cos, sin = (table.slice(1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    y = _rotated(heads, positions, cos, sin, interleaved)
    return [y if x.rank == 4 else _joined(y)]


def _multi_head(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    offsets: Value | None,
    pasts: Sequence[Value | None],
    heads: int,
    *,
    mask_filter_value: float = _USUAL_FILTER,
    scale: float = 0.0,
    unidirectional: float = 0,
) -> list[Value]:
    """The result, and the keys and values of the past and the present."""
    g = q.g
    q, k, v = (part if part.rank == 4 else _heads(part, heads) for part in (q, k, v))
    k, v = (new if old is None else g.concat([old, new], 2) for old, new in zip(pasts, (k, v), strict=True))
    keys, batch, masked = g.range(k.dim(2)), q.dim(0), None
    if mask is not None and mask.rank == 1:
        # Where each sample ends, and then where each starts, if that is given.
        bounds = g.concat([mask.cast(np.int64), g.full([batch], 0, np.int64)])
        ends, starts = (g.refine(bounds.slice(0, at, at + batch), q.shape[:1]).with_rank(4) for at in (0, batch))
        masked = _offsets((keys >= starts) & (keys < ends), mask_filter_value, q)
    elif mask is not None:
        refuse(mask_of_rank_4=mask.rank == 4)
        masked = _offsets((mask > 0).unsqueeze(*range(1, 5 - mask.rank)), mask_filter_value, q)
    if unidirectional:
        is_earlier = keys <= g.range(q.dim(2)).unsqueeze(1) + (k.dim(2) - q.dim(2))
        masked = g.where(is_earlier, g.constant(0, q.dtype) if masked is None else masked, _lowest(q))
    return [_attend(q, k, v, [offsets, masked], scale), k, v]


def _attend(q: Value, k: Value, v: Value, offsets: Sequence[Value | None], scale: float, cap: float = 0.0) -> Value:
    """From [batch, heads, length, size] to [batch, length, width]. Several heads of `q` may share one of `k`."""
    g, by_key = q.g, [k.dim(0), k.dim(1), q.dim(1) // k.dim(1) * q.dim(2)]
    size = q.dim(3)
    factor = scale or (1 / math.sqrt(size) if isinstance(size, int) else 1 / g.op("Sqrt", g.scalar(size, q.dtype)))
    scores = ((q * factor).reshape([*by_key, size]) @ k.transpose(0, 1, 3, 2)).reshape([*q.dims[:3], k.dim(2)])
    scores = g.op("Tanh", scores / cap) * cap if cap else scores
    for offset in offsets:
        scores = scores if offset is None else g.refine(scores + offset, scores.shape)
    shares = g.op("Softmax", scores).reshape([*by_key, k.dim(2)])
    return _joined((shares @ v).reshape([*q.dims[:3], v.dim(3)]))


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    g, half = x.g, cos.dim(1)
    cos, sin = (g.refine(table.gather(positions), [None, x.shape[2], None]).unsqueeze(1) for table in (cos, sin))
    turned, rest = g.ops("Split", x, g.sizes([2 * half, x.dim(3) - 2 * half]), axis=3, outputs=2)
    axis = 4 if interleaved else 3
    pairs = turned.reshape([*x.dims[:3], *((half, 2) if interleaved else (2, half))])
    a, b = g.ops("Split", pairs, axis=axis, num_outputs=2, outputs=2)
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    y = g.concat([a * cos - b * sin, b * cos + a * sin], axis).reshape_like(turned)
    return y if rest.shape[3] == 0 else g.concat([y, rest], 3)


def _heads(x: Value, count: Size) -> Value:
    return x.reshape([*x.dims[:2], count, x.dim(2) // count]).transpose(0, 2, 1, 3)


def _joined(heads: Value) -> Value:
    return heads.transpose(0, 2, 1, 3).reshape([heads.dim(0), heads.dim(2), heads.dim(1) * heads.dim(3)])


def _offsets(is_seen: Value, otherwise: float, like: Value) -> Value:
    return like.g.where(is_seen, like.g.constant(0, like.dtype), otherwise)


def _lowest(like: Value) -> float:
    return float(np.finfo(np.float16 if like.dtype == np.float16 else np.float32).min)
