"""What a catalogue adds to a search and to sampling, with a model that costs nothing."""

import functools
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import USUAL_VOCAB, Case, Rival, Setup

_REQUESTS, _ITEMS, _LENGTH = 2, 10**6, 4
_SEARCHES = (256, 2048), (128, 32768)  # Beams, and V.


@functools.lru_cache(maxsize=2)
def _catalogue(items: int, vocab: int) -> jaxdecode.Automaton:
    ids = np.random.default_rng(0).integers(vocab, size=(items, _LENGTH))
    return jaxdecode.Automaton.from_sequences(ids, vocab_size=vocab)


def _free_model(logits: jax.Array, state: None, tokens: jax.Array) -> tuple[jax.Array, None]:
    """The barrier keeps work on the logits inside the loop. A write would make it copy them."""
    return jax.lax.optimization_barrier((logits, tokens))[0], state


def automata(setup: Setup) -> Iterator[Case]:
    dtype = setup.dtypes[0]
    items = _ITEMS * min(setup.vocab, USUAL_VOCAB) ** 2 // USUAL_VOCAB**2 + 1  # Few, in a trial.

    def search(logits: jax.Array, automaton: jaxdecode.Automaton | None) -> jaxdecode.BeamResult:
        beams = len(logits) // _REQUESTS
        return jaxdecode.beam_search(
            partial(_free_model, logits),
            None,
            logits[::beams],
            num_beams=beams,
            max_new_tokens=_LENGTH,
            automaton=automaton,
            implementation=setup.implementation,
        )

    def generate(logits: jax.Array, automaton: jaxdecode.Automaton | None) -> jax.Array:
        return jaxdecode.generate(
            jax.random.key(0),
            partial(_free_model, logits),
            None,
            logits,
            max_new_tokens=_LENGTH,
            automaton=automaton,
            implementation=setup.implementation,
        ).tokens

    def arguments(rows: int, vocab: int, items: int) -> tuple[np.ndarray, jaxdecode.Automaton]:
        return inputs.logits("flat", (rows, vocab), dtype), _catalogue(items, vocab)

    for beams, vocab in _SEARCHES:
        vocab = min(vocab, setup.vocab)
        for op, fn, rows, name in (
            ("beam_search", search, _REQUESTS * beams, f"{beams} beams"),
            ("generate", generate, _REQUESTS, f"{_LENGTH} steps"),
        ):
            make = partial(arguments, rows, vocab)
            rivals = [
                Rival("no automaton", lambda logits, _, fn=fn: fn(logits, None)),
                Rival("a tenth of the items", fn, inputs=partial(make, items // 10 + 1)),
            ]
            made = {"flat": partial(make, items)}
            yield Case(
                op, f"{name}, catalogue, V={vocab}", _REQUESTS, dtype, fn, made, rivals, warm=True
            )
