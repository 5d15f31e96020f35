"""Summarises with T5, in plain JAX, under the checkpoint's own settings.

    pip install '.[demo]'
    python examples/t5.py "A text." "Another text."

Beam search reorders `state` after each step, so only the decoder's own cache goes there. The
encoder's output is the same for all of a request's beams. It is bound to `step_fn` instead, with
one row for each request, and is never repeated or moved.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxdecode

NAME = "google-t5/t5-small"
LAYERS, HEADS, BUCKETS, MAX_DISTANCE = 6, 8, 32, 128
TEXT = (
    "The town library will close for six weeks this summer while its roof is replaced. Books can "
    "be returned at the post office in the meantime, and no fines will be charged. The council "
    "says that the work will cost less than expected, because the old slates can be used again."
)

Weights = dict[str, jax.Array]
KeysAndValues = tuple[jax.Array, jax.Array]  # Each `[rows, positions, heads, size]`.
Cache = tuple[list[KeysAndValues], jax.Array]  # For each layer, and the next position.


class Encoded(NamedTuple):
    """What the decoder reads of the encoder, with a row for each request."""

    layers: list[KeysAndValues]
    bias: jax.Array  # -inf at the padding.


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scale = jnp.broadcast_to(weights[f"{name}.weight"], x.shape)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def heads(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return (x @ weights[f"{name}.weight"].T).reshape(*x.shape[:2], HEADS, -1)


def keys_and_values(weights: Weights, name: str, x: jax.Array) -> KeysAndValues:
    return heads(weights, f"{name}.k", x), heads(weights, f"{name}.v", x)


def attend(
    weights: Weights, name: str, x: jax.Array, seen: KeysAndValues, bias: jax.Array
) -> jax.Array:
    mixed = jax.nn.dot_product_attention(heads(weights, f"{name}.q", x), *seen, bias, scale=1.0)
    return mixed.reshape(x.shape) @ weights[f"{name}.o.weight"].T


def feed_forward(weights: Weights, layer: str, x: jax.Array) -> jax.Array:
    inner = norm(weights, f"{layer}.layer_norm", x) @ weights[f"{layer}.DenseReluDense.wi.weight"].T
    return jax.nn.relu(inner) @ weights[f"{layer}.DenseReluDense.wo.weight"].T


def position_bias(weights: Weights, stack: str, distance: np.ndarray) -> jax.Array:
    """`[1, heads, queries, keys]`, from how far back each key is. Far ones share a bucket."""
    count = BUCKETS // 2 if stack == "encoder" else BUCKETS  # The encoder looks both ways.
    exact, size = count // 2, np.abs(distance)
    far = np.log(np.maximum(size, exact) / exact) / np.log(MAX_DISTANCE / exact) * exact
    buckets = np.minimum(np.minimum(size, exact) + far.astype(int), count - 1)
    table = weights[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    if stack == "encoder":
        return table[buckets + count * (distance < 0)].transpose(2, 0, 1)[None]
    return jnp.where(distance[None] < 0, -jnp.inf, table[buckets].transpose(2, 0, 1))[None]


def distances(length: int) -> np.ndarray:
    return np.arange(length)[:, None] - np.arange(length)


def encode(weights: Weights, ids: jax.Array) -> Encoded:
    padding = jnp.where(ids < 0, -jnp.inf, 0.0)[:, None, None]
    bias = position_bias(weights, "encoder", distances(ids.shape[1])) + padding
    x = weights["shared.weight"][jnp.maximum(ids, 0)]
    for index in range(LAYERS):
        layer = f"encoder.block.{index}.layer"
        name, y = f"{layer}.0.SelfAttention", norm(weights, f"{layer}.0.layer_norm", x)
        x += attend(weights, name, y, keys_and_values(weights, name, y), bias)
        x += feed_forward(weights, f"{layer}.1", x)
    x = norm(weights, "encoder.final_layer_norm", x)
    names = [f"decoder.block.{index}.layer.1.EncDecAttention" for index in range(LAYERS)]
    return Encoded([keys_and_values(weights, name, x) for name in names], padding)


def decode_step(
    weights: Weights, encoded: Encoded, cache: Cache, tokens: jax.Array
) -> tuple[jax.Array, Cache]:
    """`tokens` has a row for each beam, or in the prefill for each request."""
    layers, position = cache
    bias = position_bias(weights, "decoder", distances(layers[0][0].shape[1]))[:, :, position, None]
    x, written = weights["shared.weight"][tokens][:, None], []
    for index, (own, source) in enumerate(zip(layers, encoded.layers, strict=True)):
        layer = f"decoder.block.{index}.layer"
        name, y = f"{layer}.0.SelfAttention", norm(weights, f"{layer}.0.layer_norm", x)
        new = keys_and_values(weights, name, y)
        written.append(jax.tree.map(lambda a, b: a.at[:, position].set(b[:, 0]), own, new))
        x += attend(weights, name, y, written[-1], bias)
        # A request's beams are side by side, so they can be so many queries of its one row.
        y = norm(weights, f"{layer}.1.layer_norm", x).reshape(len(encoded.bias), -1, x.shape[-1])
        x += attend(weights, f"{layer}.1.EncDecAttention", y, source, encoded.bias).reshape(x.shape)
        x += feed_forward(weights, f"{layer}.2", x)
    x = norm(weights, "decoder.final_layer_norm", x[:, 0]) * x.shape[-1] ** -0.5
    return x @ weights["shared.weight"].T, (written, position + 1)


def search(weights: Weights, ids: jax.Array, config: dict[str, Any]) -> jaxdecode.BeamResult:
    start = jnp.full((len(ids), 1), config["decoder_start_token_id"])
    keywords = jaxdecode.from_generation_config(config, start)
    encoded = encode(weights, ids)
    empty = jnp.zeros((len(ids), keywords["max_new_tokens"], *encoded.layers[0][0].shape[2:]))
    step_fn = jax.tree_util.Partial(decode_step, weights, encoded)
    logits, cache = step_fn(([(empty, empty)] * LAYERS, jnp.int32(0)), start[:, 0])
    return jaxdecode.beam_search(step_fn, cache, logits, **keywords)


def summarise(texts: list[str]) -> tuple[list[str], jaxdecode.BeamResult]:
    """The best summary of each text, and all the beams."""

    def read(file: str) -> dict[str, Any]:
        return json.loads(Path(hf_hub_download(NAME, file)).read_bytes())

    config = read("generation_config.json")
    config |= read("config.json")["task_specific_params"]["summarization"]
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    rows = [row.ids for row in tokenizer.encode_batch([config["prefix"] + text for text in texts])]
    ids = np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])
    weights = load_file(hf_hub_download(NAME, "model.safetensors"))
    beams = jax.jit(lambda weights, ids: search(weights, ids, config))(weights, ids)
    best = [[token for token in row if token >= 0] for row in beams.tokens[:, 0].tolist()]
    return tokenizer.decode_batch(best), beams


if __name__ == "__main__":
    print(*summarise(sys.argv[1:] or [TEXT])[0], sep="\n")
