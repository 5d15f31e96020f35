"""A model for testing loops: the logits at step i are `by_token[previous token] + by_step[i]`.

Each row carries its own tables in its state, so that one compiled loop runs many models.
"""

import jax
import jax.numpy as jnp
import numpy as np


def random_tables(seed, rows, vocab, steps):
    rng = np.random.default_rng(seed)
    return {
        "by_token": 1.5 * rng.standard_normal((rows, vocab, vocab), np.float32),
        "by_step": rng.standard_normal((rows, steps, vocab), np.float32),
        "start": rng.integers(vocab, size=rows, dtype=np.int32),
    }


def step_fn(state, tokens):
    def lookup(table, index):
        # A select, not a gather, so that it needs no annotation on an Explicit mesh.
        chosen = jnp.arange(table.shape[1], dtype=index.dtype)[None] == index[:, None]
        return jnp.where(chosen[..., None], table, 0).sum(1)

    logits = lookup(state["by_token"], tokens) + lookup(state["by_step"], state["step"])
    return logits, state | {"step": state["step"] + 1}


@jax.jit
def prefill(tables):
    """The state and the logits that a loop starts from."""
    logits, state = step_fn(tables | {"step": jnp.zeros_like(tables["start"])}, tables["start"])
    return state, logits


def as_function(tables, row):
    """One row's model, in the form that the oracles take."""
    by_token, by_step, start = (tables[name][row] for name in ("by_token", "by_step", "start"))
    return lambda tokens: by_token[[start, *tokens][-1]].astype(float) + by_step[len(tokens)]


def take_rows(tree, rows):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree)
