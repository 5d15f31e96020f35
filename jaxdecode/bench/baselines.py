"""What a JAX user would write without this library, each in the fastest form that we know.

`params` is a dict of per-row `temperature`, `top_k`, `top_p` and `min_p`, as `sample` gets them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Where `lax.top_k` need not keep ties in order, XLA may use RAFT on a GPU. JAX 0.10 lacks this.
HAS_UNSTABLE_TOP_K = "is_stable" in inspect.signature(lax.top_k).parameters

Params = dict[str, jax.Array]


def top_k(x: jax.Array, k: int, *, stable: bool = True) -> tuple[jax.Array, jax.Array]:
    options: dict[str, Any] = {} if stable or not HAS_UNSTABLE_TOP_K else {"is_stable": False}

    def select(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, indices = lax.top_k(x, k, **options)
        return values.astype(jnp.float32), indices

    # On the CPU, anything narrower than float32 would become a full sort.
    return lax.platform_dependent(x, cpu=lambda x: select(x.astype(jnp.float32)), default=select)


def filter_by_sorting(logits: jax.Array, params: Params) -> jax.Array:
    """Top-k and top-p with traced parameters. Only values are sorted, which is the cheaper way."""
    scaled = _scale(logits, params)
    ranked = -jnp.sort(-scaled, stable=False)
    k = params["top_k"][:, None]
    ranked = jnp.where((jnp.arange(ranked.shape[-1])[None] < k) | (k <= 0), ranked, -jnp.inf)
    kept = _within_top_p(ranked, params) & (ranked > -jnp.inf)
    threshold = jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True)
    return jnp.where(scaled >= threshold, scaled, -jnp.inf)


def sample_by_sorting(key: jax.Array, logits: jax.Array, params: Params) -> jax.Array:
    return jax.random.categorical(key, filter_by_sorting(logits, params))


def sample_static_top_k(key: jax.Array, logits: jax.Array, params: Params, k: int) -> jax.Array:
    values, tokens = top_k(logits, k, stable=False)
    ranked = _scale(values, params)
    rank = jax.random.categorical(key, jnp.where(_within_top_p(ranked, params), ranked, -jnp.inf))
    return jnp.take_along_axis(tokens, rank[:, None], -1)[:, 0]


def sample_unfiltered(key: jax.Array, logits: jax.Array, params: Params) -> jax.Array:
    return jax.random.categorical(key, _scale(logits, params))


def sample_min_p(key: jax.Array, logits: jax.Array, params: Params) -> jax.Array:
    scaled = _scale(logits, params)
    threshold = scaled.max(-1, keepdims=True) + jnp.log(params["min_p"])[:, None]
    return jax.random.categorical(key, jnp.where(scaled >= threshold, scaled, -jnp.inf))


def logprob(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0]


def entropy(logits: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def logprob_plus_entropy(logits: jax.Array, tokens: jax.Array, *_: Any) -> jax.Array:
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    scores = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    return scores.sum() - (jnp.exp(logprobs) * logprobs).sum()


def top_logprobs(logits: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    return top_k(jax.nn.log_softmax(logits.astype(jnp.float32)), n, stable=False)


def add_at(x: jax.Array, ids: jax.Array) -> jax.Array:
    return x.at[jnp.arange(len(x))[:, None], ids].add(1)


def penalize(logits: jax.Array, prompt: jax.Array, output: jax.Array) -> jax.Array:
    x = logits.astype(jnp.float32)
    counts = add_at(jnp.zeros_like(x), output)
    x = jnp.where(add_at(counts, prompt) > 0, jnp.where(x > 0, x / 1.2, x * 1.2), x)
    return x - 0.1 * counts - jnp.where(counts > 0, 0.1, 0)


def token_mask(logits: jax.Array, bitmask: jax.Array) -> jax.Array:
    bits = bitmask[..., None] >> jnp.arange(32)[None, None] & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def ban_after(logits: jax.Array, history: jax.Array, words: jax.Array) -> jax.Array:
    """Bans the last id of each of `words[rows, W, L]` whose others end the row's history."""
    matches = (words[..., :-1] == history[:, None, 1 - words.shape[-1] :]).all(-1)
    ids = jnp.where(matches, words[..., -1], logits.shape[1])
    return logits.at[jnp.arange(len(logits))[:, None], ids].set(-jnp.inf, mode="drop")


def bigrams(history: jax.Array) -> jax.Array:
    return jnp.stack([history[:, :-1], history[:, 1:]], axis=-1)


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    wide = probs.astype(jnp.float32)
    return jnp.where(wide >= min_p[:, None] * wide.max(-1, keepdims=True), probs, 0)


def rebuild_padding(packed: jax.Array, seq_lens: jax.Array) -> jax.Array:
    last_rows = jnp.take(packed, jnp.cumsum(seq_lens) - 1, axis=0, mode="clip")
    return jnp.where(seq_lens[:, None] > 0, last_rows, 0)


def remove_padding(padded: jax.Array, seq_lens: jax.Array) -> jax.Array:
    is_real = jnp.arange(padded.shape[1])[None] < seq_lens[:, None]
    places = jnp.flatnonzero(is_real, size=padded.size, fill_value=padded.size)
    return padded.ravel().at[places].get(mode="fill", fill_value=0)


def restore_padding(packed: jax.Array, seq_lens: jax.Array, max_len: int) -> jax.Array:
    starts, steps = jnp.cumsum(seq_lens) - seq_lens, jnp.arange(max_len)[None]
    return jnp.where((steps < seq_lens[:, None])[..., None], packed[starts[:, None] + steps], 0)


def beam_top_k(
    logits: jax.Array, beam_scores: jax.Array, k: int, *, stable: bool = True
) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch, _, vocab = logits.shape
    totals = jax.nn.log_softmax(logits.astype(jnp.float32)) + beam_scores[..., None]
    scores, flat = top_k(totals.reshape(batch, -1), k, stable=stable)
    return scores, flat // vocab, flat % vocab


def beam_step(
    logits: jax.Array, beam_scores: jax.Array, eos_id: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Picks the next live beams. It keeps no history and no finished beams, which favours it."""
    num_beams = beam_scores.shape[1]
    scores, parents, tokens = beam_top_k(logits, beam_scores, 2 * num_beams)
    scores, live = lax.top_k(jnp.where(tokens == eos_id, -jnp.inf, scores), num_beams)
    return scores, jnp.take_along_axis(parents, live, 1), jnp.take_along_axis(tokens, live, 1)


def in_chunks(loss: Callable[..., jax.Array], chunk: int, *rows: jax.Array) -> jax.Array:
    """The sum of a loss of rows, as trainers write it by hand. It scores the padding too."""
    chunks = [x.reshape(-1, chunk, *x.shape[1:]) for x in rows]
    return lax.map(jax.checkpoint(lambda rows: loss(*rows).sum()), chunks).sum()


def one_read(logits: jax.Array) -> jax.Array:
    """The floor for an op that must see every logit."""
    return logits.max(-1)


def one_copy(x: jax.Array) -> jax.Array:
    """The floor for an op that must also write every entry."""
    return jnp.copy(x)


def one_launch(small: jax.Array) -> jax.Array:
    """The floor for any op."""
    return small + 1


def _scale(logits: jax.Array, params: Params) -> jax.Array:
    return logits.astype(jnp.float32) / params["temperature"][:, None]


def _within_top_p(ranked: jax.Array, params: Params) -> jax.Array:
    probs = jax.nn.softmax(ranked)
    return jnp.cumsum(probs, -1) - probs < params["top_p"][:, None]
