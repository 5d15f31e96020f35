"""Samples from a Flax NNX transformer, and runs beam search on it. Its weights are random.

pip install flax && python examples/flax_nnx.py
"""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxdecode

VOCAB, WIDTH, EOS = 50, 32, 0
MAX_NEW_TOKENS = 8


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, keep_rngs=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens: jax.Array, *, decode: bool) -> jax.Array:
        x = self.embed(tokens)
        x += self.attention(x, mask=None if decode else nnx.make_causal_mask(tokens), decode=decode)
        return self.head(self.norm(x))


def decode(
    model: Transformer, prompts: jax.Array
) -> tuple[jaxdecode.Generation, jaxdecode.BeamResult]:
    batch, length = prompts.shape
    model = nnx.clone(model)
    model.attention.init_cache((batch, length + MAX_NEW_TOKENS, WIDTH))
    graph, cache, weights = nnx.split(model, nnx.Cache, ...)

    # The cache is the loop's state. The weights are closed over, and traced by the `jit` in `main`.
    def step_fn(cache: nnx.State, tokens: jax.Array) -> tuple[jax.Array, nnx.State]:
        model = nnx.merge(graph, cache, weights, copy=True)
        return model(tokens[:, None], decode=True)[:, 0], nnx.state(model, nnx.Cache)

    # NNX's cache takes one token at a time, so the prefill is a scan.
    cache, logits = jax.lax.scan(lambda c, tokens: step_fn(c, tokens)[::-1], cache, prompts.T)

    limits = {"max_new_tokens": MAX_NEW_TOKENS, "eos_ids": EOS}
    sampled = jaxdecode.generate(jax.random.key(0), step_fn, cache, logits[-1], **limits)
    beams = jaxdecode.beam_search(step_fn, cache, logits[-1], num_beams=3, **limits)
    return sampled, beams


def main() -> None:
    sampled, beams = jax.jit(decode)(Transformer(nnx.Rngs(0)), jnp.array([[5, 6, 7], [8, 9, 10]]))
    print("sampled:", sampled.tokens.tolist())
    print("best beams:", beams.tokens[:, 0].tolist())


if __name__ == "__main__":
    main()
