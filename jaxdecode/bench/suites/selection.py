"""The benchmarks of top-k, min-p and beams."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs, peers
from jaxdecode.bench.case import Case, Rival, Setup

_TOP_K = 50
_MIN_P = 0.05
_REQUESTS, _BEAMS = 8, 4
_BEAM_COUNTS = (1, 4, 16, 64)
_WIDE_BEAMS, _SMALL_VOCAB = 512, 256  # As in a search of a catalogue.
_MAX_NEW_TOKENS = 64
_EOS = 0


def top_k(setup: Setup) -> Iterator[Case]:
    k = min(_TOP_K, setup.vocab)
    rivals = [
        Rival("lax.top_k", partial(baselines.top_k, k=k)),
        *_other_top_ks(setup, "", partial(baselines.top_k, k=k), lambda fn: partial(fn, k=k)),
    ]
    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        yield Case(
            "top_k",
            f"k={k}",
            batch,
            dtype,
            partial(jaxdecode.top_k, k=k, implementation=setup.implementation),
            inputs.each_kind(shape, dtype, lambda logits: (logits,)),
            rivals,
            bytes_moved=inputs.size_in_bytes(shape, dtype),
        )


def beam_top_k(setup: Setup) -> Iterator[Case]:
    def cases(beams: int, vocab: int, name: str) -> Iterator[Case]:
        k, shape = 2 * beams, (_REQUESTS, beams, vocab)
        stock = partial(baselines.beam_top_k, k=k)
        peer = partial(peers.beam_top_k, k=k)
        rivals = [
            Rival("log_softmax, lax.top_k", stock),
            *_other_top_ks(setup, "log_softmax, ", stock, lambda fn: partial(peer, select=fn)),
        ]
        ours = partial(jaxdecode.beam_top_k, k=k, implementation=setup.implementation)
        for dtype in setup.dtypes:
            made = inputs.each_kind(shape, dtype, lambda logits: (logits, _beam_scores(beams)))
            size = inputs.size_in_bytes(shape, dtype)
            yield Case("beam_top_k", name, _REQUESTS, dtype, ours, made, rivals, bytes_moved=size)

    yield from cases(_BEAMS, setup.vocab, f"beams={_BEAMS}")
    name = f"beams={_WIDE_BEAMS} V={_SMALL_VOCAB}"
    yield from cases(_WIDE_BEAMS, _SMALL_VOCAB, name)


def _other_top_ks(
    setup: Setup, prefix: str, stock: Callable[..., Any], with_peer: Callable[..., Any]
) -> Iterator[Rival]:
    yield Rival(prefix + "torch.topk", with_peer(peers.torch_top_k), peer=True)
    if setup.platform == "gpu":
        yield Rival(prefix + "FlashInfer", with_peer(peers.flashinfer_top_k), peer=True)
        if baselines.HAS_UNSTABLE_TOP_K:
            yield Rival(prefix + "unstable lax.top_k", partial(stock, stable=False))


def _beam_scores(num_beams: int) -> np.ndarray:
    return np.tile(np.linspace(-1, -2, num_beams, dtype=np.float32), (_REQUESTS, 1))


def beam_step(setup: Setup) -> Iterator[Case]:
    """A whole step of beam search, with a model that costs nothing: the logits are an input."""
    dtype = setup.dtypes[0]

    def step(logits: jax.Array, beams: Any, scores: jax.Array) -> Any:
        return jaxdecode.beam_step(beams, logits, implementation=setup.implementation)

    def stock(logits: jax.Array, beams: Any, scores: jax.Array) -> Any:
        return baselines.beam_step(logits, scores, _EOS)

    def make(num_beams: int) -> tuple[Any, ...]:
        logits = inputs.logits("peaked", (_REQUESTS, num_beams, setup.vocab), dtype)
        beams = jaxdecode.beam_init(
            _REQUESTS, num_beams=num_beams, max_new_tokens=_MAX_NEW_TOKENS, eos_ids=[_EOS]
        )
        # Only one beam is live before the first step.
        beams = jaxdecode.beam_step(beams, logits, implementation="xla")
        return logits, beams, beams.scores

    for fewer, num_beams in zip((None, *_BEAM_COUNTS), _BEAM_COUNTS, strict=False):
        rivals = [Rival("log_softmax, lax.top_k", stock)]
        if fewer is not None:
            rivals.append(Rival(f"beams={fewer}", step, inputs=partial(make, fewer)))
        yield Case(
            "beam_step",
            f"beams={num_beams}",
            _REQUESTS,
            dtype,
            step,
            {"peaked": partial(make, num_beams)},
            rivals,
            bytes_moved=inputs.size_in_bytes((_REQUESTS, num_beams, setup.vocab), dtype),
        )


def min_p_filter(setup: Setup) -> Iterator[Case]:
    def make(shape: tuple[int, int], dtype: str) -> tuple[Any, ...]:
        probs = jax.nn.softmax(inputs.logits("peaked", shape, "float32")).astype(dtype)
        return probs, np.full(shape[:1], _MIN_P, np.float32)

    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        yield Case(
            "min_p_filter",
            f"min_p={_MIN_P}",
            batch,
            dtype,
            partial(jaxdecode.min_p_filter, implementation=setup.implementation),
            {"peaked": partial(make, shape, dtype)},
            [
                Rival("max, where", baselines.min_p_filter),
                Rival("one copy", lambda probs, _: baselines.one_copy(probs)),
            ],
            bytes_moved=2 * inputs.size_in_bytes(shape, dtype),
        )
