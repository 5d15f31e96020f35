"""A trainer's objective and its gradient, from hidden states."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines
from jaxdecode.bench.case import Case, Rival, Setup

_TOKENS, _DEPTH, _VOCAB, _KEPT = 2048, 256, 49152, 64
_CHUNKS = 128, 512  # The baseline's best chunk depends on the machine.


def score(setup: Setup) -> Iterator[Case]:
    vocab, dtype = min(setup.vocab, _VOCAB), setup.dtypes[0]

    def objective(
        hidden: jax.Array, head: jax.Array, tokens: jax.Array, kept: jax.Array | None
    ) -> jax.Array:
        got = jaxdecode.score(hidden, head, tokens, kept=kept, implementation=setup.implementation)
        return (got.logprob + got.entropy).sum()

    def arguments(
        count: int = _TOKENS, padding: float = 0, overflowed: float | None = None
    ) -> tuple[np.ndarray | None, ...]:
        rng = np.random.default_rng(0)
        hidden = rng.normal(size=(count, _DEPTH)).astype(jnp.dtype(dtype))
        head = rng.normal(scale=2 * _DEPTH**-0.5, size=(_DEPTH, vocab)).astype(hidden.dtype)
        kept = rng.integers(vocab, size=(count, _KEPT), dtype=np.int32)
        tokens = np.where(rng.random(count) < padding, -1, kept[:, 0])
        if overflowed is None:
            return hidden, head, tokens, None
        nucleus = jaxdecode.next_token(
            jax.random.key(0), hidden[0] @ head, top_k=1000, max_kept=_KEPT, report=None
        )
        kept[rng.random(count) < overflowed] = np.asarray(nucleus.kept)
        return hidden, head, tokens, kept

    ours = jax.value_and_grad(objective, (0, 1))
    for name, make in (
        ("every token", arguments),
        ("half padding", partial(arguments, padding=0.5)),
        (f"{_KEPT} kept", partial(arguments, overflowed=0)),
        (f"{_KEPT} kept, a tenth overflowed", partial(arguments, overflowed=0.1)),
        (f"{_KEPT} kept, all overflowed", partial(arguments, overflowed=1)),
    ):
        rivals = [
            Rival(
                f"log_softmax in chunks of {chunk}",
                jax.value_and_grad(
                    partial(baselines.chunked_logprob_plus_entropy, chunk=chunk), (0, 1)
                ),
            )
            for chunk in _CHUNKS
        ]
        if make is arguments:
            fewer = partial(arguments, _TOKENS // 8)
            rivals.append(Rival("an eighth of the tokens", ours, inputs=fewer))
        yield Case("score", f"{name}, V={vocab}", _TOKENS, dtype, ours, {"random": make}, rivals)
