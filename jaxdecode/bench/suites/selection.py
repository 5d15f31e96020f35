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
from jaxdecode.bench.suites.sample import MIN_P, TOP_K

_REQUESTS, _BEAMS = 8, 4
_BEAM_COUNTS = (1, 4, 16, 64)
_WIDE_BEAMS, _SMALL_VOCAB = 512, 256  # As in a search of a catalogue.
_MAX_NEW_TOKENS = 64
_EOS = 0


def top_k(setup: Setup) -> Iterator[Case]:
    k = min(TOP_K, setup.vocab)
    ours = partial(jaxdecode.top_k, k=k, implementation=setup.implementation)
    rivals = _top_ks(setup, "", partial(baselines.top_k, k=k), lambda fn: partial(fn, k=k))
    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        yield inputs.reading_once("top_k", f"k={k}", shape, dtype, ours, lambda x: (x,), rivals)


def beam_top_k(setup: Setup) -> Iterator[Case]:
    def cases(beams: int, vocab: int, name: str) -> Iterator[Case]:
        k, shape = 2 * beams, (_REQUESTS, beams, vocab)
        ours = partial(jaxdecode.beam_top_k, k=k, implementation=setup.implementation)
        stock, peer = partial(baselines.beam_top_k, k=k), partial(peers.beam_top_k, k=k)
        rivals = _top_ks(setup, "log_softmax, ", stock, lambda fn: partial(peer, select=fn))
        for dtype in setup.dtypes:
            yield inputs.reading_once("beam_top_k", name, shape, dtype, ours, _with_scores, rivals)

    yield from cases(_BEAMS, setup.vocab, f"beams={_BEAMS}")
    yield from cases(_WIDE_BEAMS, _SMALL_VOCAB, f"beams={_WIDE_BEAMS} V={_SMALL_VOCAB}")

    def as_requests(requests: int, logits: jax.Array, scores: jax.Array) -> Any:
        logits, scores = logits.reshape(requests, -1, setup.vocab), scores.reshape(requests, -1)
        return jaxdecode.beam_top_k(logits, scores, 2 * _BEAMS, implementation=setup.implementation)

    shape, dtype = (_REQUESTS, _BEAMS, setup.vocab), setup.dtypes[0]
    name, one = f"{_REQUESTS * _BEAMS} beams in one request", partial(as_requests, 1)
    rivals = [Rival(f"in {_REQUESTS} requests", partial(as_requests, _REQUESTS))]
    yield inputs.reading_once("beam_top_k", name, shape, dtype, one, _with_scores, rivals)


def _top_ks(
    setup: Setup, prefix: str, stock: Callable[..., Any], with_peer: Callable[..., Any]
) -> list[Rival]:
    rivals = [Rival(prefix + "lax.top_k", stock)]
    rivals.append(Rival(prefix + "torch.topk", with_peer(peers.torch_top_k), peer=True))
    if setup.platform == "gpu":
        rivals.append(Rival(prefix + "FlashInfer", with_peer(peers.flashinfer_top_k), peer=True))
        if baselines.HAS_UNSTABLE_TOP_K:
            rivals.append(Rival(prefix + "unstable lax.top_k", partial(stock, stable=False)))
    return rivals


def _with_scores(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return logits, np.tile(np.linspace(-1, -2, logits.shape[1], dtype=np.float32), (_REQUESTS, 1))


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
        name, made = f"beams={num_beams}", {"peaked": partial(make, num_beams)}
        size = inputs.size_in_bytes((_REQUESTS, num_beams, setup.vocab), dtype)
        yield Case("beam_step", name, _REQUESTS, dtype, step, made, rivals, bytes_moved=size)


def min_p_filter(setup: Setup) -> Iterator[Case]:
    def make(shape: tuple[int, int], dtype: str) -> tuple[Any, ...]:
        probs = jax.nn.softmax(inputs.logits("peaked", shape, "float32")).astype(dtype)
        return probs, np.full(shape[:1], MIN_P, np.float32)

    name = f"min_p={MIN_P}"
    ours = partial(jaxdecode.min_p_filter, implementation=setup.implementation)
    copy = Rival("one copy", lambda probs, _: baselines.one_copy(probs))
    rivals = [Rival("max, where", baselines.min_p_filter), copy]
    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        made, size = {"peaked": partial(make, shape, dtype)}, 2 * inputs.size_in_bytes(shape, dtype)
        yield Case("min_p_filter", name, batch, dtype, ours, made, rivals, bytes_moved=size)
