"""A trainer's loss and its gradient, from hidden states."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines
from jaxdecode.bench.case import Case, Rival, Setup

_TOKENS, _DEPTH, _VOCAB, _KEPT = 2048, 768, 49152, 64
_CHUNKS = 256, 512, 1024  # The baseline's best chunk depends on the machine.


def _loss(score: jaxdecode.Score, old: jax.Array, advantages: jax.Array) -> jax.Array:
    if score.divergence is not None:
        return score.divergence
    ratio = jnp.exp(score.logprob - old)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    return -gain - 0.01 * score.entropy


def _stock(chunk: int, hidden: jax.Array, head: jax.Array, rows: Any, _: Any, teacher: Any) -> Any:
    def loss(hidden: jax.Array, tokens: jax.Array, old: jax.Array, gain: Any, *taught: Any) -> Any:
        product = partial(jnp.dot, preferred_element_type=jnp.float32)
        q = jax.nn.log_softmax(product(hidden, head))
        if teacher:
            p = jax.nn.log_softmax(product(taught[0], teacher[1]))
            return (jnp.exp(p) * (p - q)).sum(1)
        logprob = jnp.take_along_axis(q, tokens[:, None], axis=1)[:, 0]
        return _loss(jaxdecode.Score(logprob, -(jnp.exp(q) * q).sum(1)), old, gain)

    return baselines.in_chunks(loss, chunk, hidden, *rows, *teacher[:1])


def score(setup: Setup) -> Iterator[Case]:
    vocab, dtype = min(setup.vocab, _VOCAB), jnp.dtype(setup.dtypes[0])

    def ours(
        op: str, hidden: jax.Array, head: jax.Array, rows: Any, kept: Any, teacher: Any
    ) -> Any:
        options: Any = {"kept": kept, "implementation": setup.implementation}
        options["teacher"] = jaxdecode.Teacher(*teacher) if teacher else None
        if op == "token_loss":
            return jaxdecode.token_loss(_loss, hidden, head, *rows, **options)[0]
        return _loss(jaxdecode.score(hidden, head, rows[0], **options), *rows[1:]).sum()

    def inputs(
        count: int = _TOKENS, padding: float = 0, overflowed: float | None = None, models: int = 1
    ) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        shapes = [(1, (count, _DEPTH)), (2 * _DEPTH**-0.5, (_DEPTH, vocab))] * models
        hidden, head, *teacher = (rng.normal(0, *shape).astype(dtype) for shape in shapes)
        kept = rng.integers(vocab, size=(count, _KEPT), dtype=np.int32)
        tokens = np.where(rng.random(count) < padding, -1, kept[:, 0])
        rows = tokens, *np.float32([rng.normal(-12, 1, count), rng.normal(size=count)])
        nucleus = jaxdecode.next_token(jax.random.key(0), head[0], top_k=1000, max_kept=_KEPT)
        kept[rng.random(count) < (overflowed or 0)] = np.asarray(nucleus.kept)
        return hidden, head, rows, None if overflowed is None else kept, teacher

    differentiated = partial(jax.value_and_grad, argnums=(0, 1))
    stock = [
        Rival(f"log_softmax, chunks of {n}", differentiated(partial(_stock, n))) for n in _CHUNKS
    ]
    for op, name, make in (
        ("token_loss", "policy", inputs),
        ("token_loss", "forward KL", partial(inputs, models=2)),
        ("token_loss", "half padding", partial(inputs, padding=0.5)),
        ("token_loss", f"{_KEPT} kept", partial(inputs, overflowed=0)),
        ("token_loss", f"{_KEPT} kept, all overflowed", partial(inputs, overflowed=1)),
        ("score", "policy", inputs),
        ("score", f"{_KEPT} kept, all overflowed", partial(inputs, overflowed=1)),
    ):
        fn = differentiated(partial(ours, op))
        yield Case(op, f"{name}, V={vocab}", _TOKENS, dtype.name, fn, {"random": make}, stock)
