"""The sampler as a multiple of one read of its logits, which is the floor on any device."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs
from jaxdecode.bench.case import Case, Choice, Rival, Setup
from jaxdecode.bench.suites.next_token import every_edit
from jaxdecode.bench.suites.sample import LARGE_K, MIN_P, TOP_K, TOP_P, label, row_params

_HUGE_K = 20_000
_CALLS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("sample", {"top_k": TOP_K, "top_p": TOP_P}),
    ("sample", {}),
    ("sample", {"min_p": MIN_P}),
    ("sample", {"top_p": TOP_P}),
    ("sample", {"top_k": LARGE_K, "top_p": TOP_P}),
    ("sample", {"top_k": _HUGE_K, "top_p": TOP_P}),
    ("next_token, every edit,", {"top_k": TOP_K, "top_p": TOP_P}),
    ("logprobs", {"top_p": TOP_P}),
)


def reads(setup: Setup) -> Iterator[Case]:
    how = Choice(implementation=setup.implementation)
    functions = {
        "sample": lambda key, x, options: jaxdecode.sample(key, x, **options, **how),
        "next_token, every edit,": lambda key, x, options: jaxdecode.next_token(
            key, x, top_n=min(5, setup.vocab), **options, **how
        ),
        "logprobs": lambda key, x, options: jaxdecode.logprobs(x, 0, **options, **how),
    }

    def arguments(x: np.ndarray, op: str, setting: dict[str, Any]) -> tuple[Any, ...]:
        edits = every_edit(*x.shape) if "edit" in op else {}
        return jax.random.key(0), x, row_params(x.shape[:1], **setting) | edits

    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        # Always of float32, since XLA takes longer to read 16 bits on a CPU.
        floats = inputs.each_kind(shape, "float32", lambda x: (x,))["peaked"]
        rivals = [Rival("max of float32", baselines.one_read, inputs=floats)]
        for index, (op, setting) in enumerate(_CALLS):
            name, fn = label(**setting), functions[op]
            made = inputs.each_kind(shape, dtype, partial(arguments, op=op, setting=setting))
            yield Case(op, name, batch, dtype, fn, made, rivals, warm=True, first_call=index == 0)
