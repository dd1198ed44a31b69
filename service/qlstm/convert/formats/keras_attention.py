"""Keras's attention layers, over sequences [batch, positions, values] of a fixed length."""

from typing import Any

import numpy as np

from qlstm.convert.formats.keras_graph import Builder, Value, expect, ints
from qlstm.errors import InvalidModel


def _weights(g: Builder, scores: Value, mask: Value | None, causal: bool) -> Value:
    """`scores` is [..., queries, keys], and `mask` broadcasts to that."""
    if None in scores.shape[-2:]:
        raise InvalidModel("it attends to steps whose number is open. Give keras.Input a fixed length, and save again")
    if causal:
        scores = g.op("Add", scores, np.triu(np.full(scores.shape[-2:], -1e9), 1))
    return g.op("Softmax", g.where(mask, scores, -1e9) if mask else scores, axis=-1)


def attention(
    additive: bool,
    g: Builder,
    inputs: list[Value],
    use_scale: bool,
    score_mode: str = "dot",
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Value]:
    expect("score_mode", score_mode, ["dot"])
    query, value, key = [*inputs, inputs[1]][:3]
    scale = [*g.variables.read(*[query.shape[2:] * additive] * use_scale), 1.0][0]
    if additive:
        pairs = g.op("Tanh", g.op("Add", g.expand(query, 2), g.expand(key, 1)))
        scores = g.reduce(g.op("Mul", pairs, scale), -1, kind="Sum")
    else:
        scores = g.op("Mul", g.op("MatMul", query, g.transpose(key, 0, 2, 1)), scale)
    weights = _weights(g, scores, value.mask and g.expand(value.mask, 1), use_causal_mask)
    y = g.op("MatMul", weights, value)
    y = g.where(g.expand(query.mask, -1), y, 0) if query.mask else y
    return [y.masked(query.mask), *[weights] * return_attention_scores]


def multi_head(
    g: Builder,
    query: Value,
    value: Value,
    key: Value | None = None,
    *,
    num_heads: int,
    key_dim: int,
    value_dim: Any = None,
    use_bias: bool = True,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
    **rest: Any,
) -> list[Value]:
    for option, found in rest.items():
        if option not in ("query_shape", "key_shape", "value_shape"):
            expect(option, found, [None, [1]] if option == "attention_axes" else [None, False])
    expect("mask", (query.mask or value.mask) and "given", [None])
    variables, value_dim = g.variables, value_dim or key_dim

    def dense(name: str, x: Value, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Value:
        hidden = variables.part(f"_{name}_dense")
        part = hidden if hidden.exists else variables.part(f"{name}_dense")
        kernel, *bias = part.read((*inputs, *outputs), *[outputs] * use_bias)
        y = g.op("MatMul", x, kernel.reshape(x.shape[2], -1))
        return g.op("Add", y, bias[0].ravel()) if bias else y

    queries, keys, values = (
        g.transpose(g.reshape(dense(name, x, x.shape[2:], (num_heads, size)), 0, 0, num_heads, size), 0, 2, 1, 3)
        for name, x, size in (("query", query, key_dim), ("key", key or value, key_dim), ("value", value, value_dim))
    )
    scores = g.op("Mul", g.op("MatMul", queries, g.transpose(keys, 0, 1, 3, 2)), key_dim**-0.5)
    weights = _weights(g, scores, None, use_causal_mask)
    y = g.op("Reshape", g.transpose(g.op("MatMul", weights, values), 0, 2, 1, 3), ints(0, 0, -1))
    return [dense("output", y, (num_heads, value_dim), query.shape[2:]), *[weights] * return_attention_scores]
