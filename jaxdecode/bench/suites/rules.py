"""What rules add to a step, and to a beam search."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.bench.suites.sampling import free_model, token_ids
from jaxdecode.rules import Eta, TopNSigma, TypicalP

_REQUESTS, _BEAMS, _STEPS, _HISTORY, _T5_VOCAB = 8, 4, 16, 512, 32128
_CONSTRAINTS: dict[str, dict[str, Any]] = {
    "n-gram ban, repetition": {"no_repeat_ngram": 3, "repetition": 1.2},
    "DRY": {"dry_multiplier": 0.8},
}
_IDS = list(range(0, 64, 4))


class _Never(jaxdecode.Rule):
    ids: list[int]

    def bans(self, history: jaxdecode.History) -> list[int]:
        return self.ids


def rules(setup: Setup) -> Iterator[Case]:
    def step(logits: jax.Array, **options: Any) -> jaxdecode.NextToken:
        return jaxdecode.next_token(key, logits, implementation=setup.implementation, **options)

    def loop(logits: jax.Array, **options: Any) -> jax.Array:  # `next_token` has no `bad_words`.
        options |= {"max_new_tokens": 1, "implementation": setup.implementation}
        return jaxdecode.generate(key, free_model, logits, logits, **options).tokens

    key, softmax = jax.random.key(0), Rival("log_softmax", jax.nn.log_softmax)
    words = Rival("bad_words", partial(loop, bad_words=[[token] for token in _IDS]))
    cases: list[tuple[str, str, Any, Rival]] = [
        ("generate", "a user's bans", partial(loop, rules=[_Never(_IDS)]), words)
    ]
    for rule in (TopNSigma(1), Eta(3e-4), TypicalP(0.9)):
        cases.append(("next_token", type(rule).__name__, partial(step, rules=[rule]), softmax))
    for k in (50, 256):
        plain, ruled = partial(step, top_k=k), partial(step, top_k=k, rules=[TypicalP(0.9)])
        cases.append(("next_token", f"k={k} TypicalP", ruled, Rival("no rule", plain)))
    rows = max(setup.batches)
    for dtype, (op, setting, fn, rival) in itertools.product(setup.dtypes, cases):
        logits = inputs.each_kind((rows, setup.vocab), dtype, lambda x: (x,))
        yield Case(op, setting, rows, dtype, fn, logits, [rival])


def constraints(setup: Setup) -> Iterator[Case]:
    """In a beam search. `growth` times them against their own sizes."""
    vocab = min(setup.vocab, _T5_VOCAB)

    def search(logits: jax.Array, prompts: jax.Array, **options: Any) -> jaxdecode.BeamResult:
        options |= {
            "num_beams": _BEAMS,
            "max_new_tokens": _STEPS,
            "implementation": setup.implementation,
        }
        options["prompt_tokens"] = prompts
        # Reordering the logits would only pad both times.
        return jaxdecode.beam_search(
            free_model, logits, logits[::_BEAMS], state_axes=None, **options
        )

    def arguments(logits: Any) -> tuple[Any, ...]:
        return logits, token_ids(_REQUESTS, _HISTORY - _STEPS, vocab)

    for dtype, (name, keywords) in itertools.product(setup.dtypes, _CONSTRAINTS.items()):
        logits = inputs.each_kind((_REQUESTS * _BEAMS, vocab), dtype, arguments)
        setting, fn = f"{_STEPS} steps, {name}, V={vocab}", partial(search, **keywords)
        yield Case(
            "beam_search", setting, _REQUESTS, dtype, fn, logits, [Rival("no constraint", search)]
        )
