"""SmolLM2 in plain JAX, for the tutorial and the examples. It is written to be short, not fast."""

from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxdecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
HEAD_SIZE, ROPE_BASE, EOS = 64, 100_000.0, 2

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # Keys and values, `[slots, positions, heads, size]`.
State = tuple[Cache, jax.Array]  # For a loop: the cache, and each row's next position.


def file(name: str, model: str = NAME) -> str:
    """From a folder, or else from the hub."""
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load_weights(model: str = NAME) -> Weights:
    stored = load_file(file("model.safetensors", model))
    return {k.removeprefix("model."): jnp.asarray(w, jnp.float32) for k, w in stored.items()}


def new_cache(weights: Weights, slots: int, max_len: int) -> Cache:
    keys = [w for name, w in weights.items() if name.endswith("k_proj.weight")]
    shape = slots, max_len, len(keys[0]) // HEAD_SIZE, HEAD_SIZE
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in keys]


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scale = weights[f"{name}.weight"][None]
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    rates = ROPE_BASE ** -jnp.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    angles = jnp.outer(positions.astype(x.dtype), rates)[:, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def forward(
    weights: Weights, cache: Cache, tokens: jax.Array, slots: jax.Array, positions: jax.Array
) -> tuple[jax.Array, Cache]:
    """Runs tokens of any slots. One whose slot is -1 is padding, and is not stored."""
    visible = jnp.arange(cache[0][0].shape[1])[None] <= positions[:, None]
    x, new = weights["embed_tokens.weight"][tokens], []
    for index, layer_cache in enumerate(cache):
        layer = f"layers.{index}"
        h = norm(weights, f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(weights, f"{layer}.self_attn.{part}_proj", h).reshape(len(x), -1, HEAD_SIZE)
            for part in "qkv"
        )
        # A masked NaN would still spread to the slot's next request.
        keys, values = (
            old.at[slots, positions].set(jnp.nan_to_num(rows), wrap_negative_indices=False)
            for old, rows in zip(layer_cache, (rotate(k, positions), v), strict=True)
        )
        new.append((keys, values))
        mixed = jax.nn.dot_product_attention(
            rotate(q, positions)[:, None], keys[slots], values[slots], mask=visible[:, None, None]
        )
        x += linear(weights, f"{layer}.self_attn.o_proj", mixed.reshape(x.shape))
        h = norm(weights, f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(weights, f"{layer}.mlp.{part}_proj", h) for part in ("gate", "up"))
        x += linear(weights, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    return x, new


def head_fn(weights: Weights, hidden: jax.Array) -> jax.Array:
    return linear(weights, "embed_tokens", norm(weights, "norm", hidden))


def model_fn(
    weights: Weights, cache: Cache, batch: jaxdecode.PackedBatch
) -> tuple[jax.Array, Cache]:
    """For a `Batcher`."""
    return forward(weights, cache, batch.tokens, batch.slots, batch.positions)


def one_sequence(
    weights: Weights, cache: Cache, tokens: jax.Array, start: jax.Array | int
) -> tuple[jax.Array, Cache]:
    """For `Batcher.from_model`, with a cache of one slot."""
    return forward(weights, cache, tokens, 0 * tokens, start + jnp.arange(len(tokens)))


def step_fn(weights: Weights, state: State, tokens: jax.Array) -> tuple[jax.Array, State]:
    """For `generate` and `beam_search`."""
    cache, positions = state
    hidden, cache = forward(weights, cache, tokens, jnp.arange(len(tokens)), positions)
    return head_fn(weights, hidden), (cache, positions + 1)


def prefill(weights: Weights, prompts: list[list[int]], room: int) -> tuple[State, jax.Array]:
    """The state and the logits that a loop starts from, with `room` for so many new tokens."""
    lengths = jnp.array([len(prompt) for prompt in prompts])
    places = [(t, slot, i) for slot, prompt in enumerate(prompts) for i, t in enumerate(prompt)]
    cache = new_cache(weights, len(prompts), max(map(len, prompts)) + room)
    hidden, cache = jax.jit(forward)(weights, cache, *jnp.array(places).T)
    return (cache, lengths), head_fn(weights, hidden[lengths.cumsum() - 1])


@jax.jit
def hidden_states(weights: Weights, ids: jax.Array) -> jax.Array:
    """For `score` and `token_loss`: what the head multiplies, after each of `ids[B, T]`."""
    cache = new_cache(weights, 1, ids.shape[1])
    return jax.vmap(lambda row: norm(weights, "norm", one_sequence(weights, cache, row, 0)[0]))(ids)
