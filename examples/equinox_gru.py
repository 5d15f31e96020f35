"""Samples from an Equinox recurrent model, and runs beam search on it. Its weights are random.

pip install equinox && python examples/equinox_gru.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxdecode

VOCAB, WIDTH, EOS = 50, 32, 0
MAX_NEW_TOKENS = 8


class Recurrent(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    head: eqx.nn.MLP

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCAB, WIDTH, key=keys[0])
        self.cell = eqx.nn.GRUCell(WIDTH, WIDTH, key=keys[1])
        self.head = eqx.nn.MLP(WIDTH, VOCAB, WIDTH, depth=1, key=keys[2])

    def __call__(self, hidden: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = self.cell(self.embed(token), hidden)
        return self.head(hidden), hidden


def decode(
    model: Recurrent, prompts: jax.Array
) -> tuple[jaxdecode.Generation, jaxdecode.BeamResult]:
    # This is a pytree, so the loops trace its weights, and keep its activation function static.
    step_fn = eqx.filter_vmap(model)

    hidden = jnp.zeros((len(prompts), WIDTH))
    hidden, logits = jax.lax.scan(lambda h, tokens: step_fn(h, tokens)[::-1], hidden, prompts.T)

    limits = {"max_new_tokens": MAX_NEW_TOKENS, "eos_ids": EOS}
    sampled = jaxdecode.generate(jax.random.key(0), step_fn, hidden, logits[-1], **limits)
    beams = jaxdecode.beam_search(step_fn, hidden, logits[-1], num_beams=3, **limits)
    return sampled, beams


def main() -> None:
    sampled, beams = decode(Recurrent(jax.random.key(0)), jnp.array([[5, 6, 7], [8, 9, 10]]))
    print("sampled:", sampled.tokens.tolist())
    print("best beams:", beams.tokens[:, 0].tolist())


if __name__ == "__main__":
    main()
