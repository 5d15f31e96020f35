"""What the constraints add to a beam search. `growth` times them against their own sizes."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.bench.suites.sampling import free_model, token_ids

_REQUESTS, _BEAMS, _STEPS, _HISTORY = 8, 4, 16, 512
_T5_VOCAB = 32128
_CONSTRAINTS: dict[str, dict[str, Any]] = {
    "n-gram ban, repetition": {"no_repeat_ngram": 3, "repetition": 1.2},
    "DRY": {"dry_multiplier": 0.8},
}


def constraints(setup: Setup) -> Iterator[Case]:
    vocab = min(setup.vocab, _T5_VOCAB)

    def search(logits: jax.Array, prompts: jax.Array, **constraints: Any) -> jaxdecode.BeamResult:
        return jaxdecode.beam_search(
            free_model,
            logits,
            logits[::_BEAMS],
            num_beams=_BEAMS,
            max_new_tokens=_STEPS,
            prompt_tokens=prompts,
            state_axes=None,  # Reordering the logits would only pad both times.
            implementation=setup.implementation,
            **constraints,
        )

    def arguments(logits: Any) -> tuple[Any, ...]:
        return logits, token_ids(_REQUESTS, _HISTORY - _STEPS, vocab)

    for dtype, (name, keywords) in itertools.product(setup.dtypes, _CONSTRAINTS.items()):
        yield Case(
            "beam_search",
            f"{_STEPS} steps, {name}, V={vocab}",
            _REQUESTS,
            dtype,
            partial(search, **keywords),
            inputs.each_kind((_REQUESTS * _BEAMS, vocab), dtype, arguments),
            [Rival("no constraint", search)],
        )
