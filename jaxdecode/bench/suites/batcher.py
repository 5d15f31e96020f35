"""What a `Batcher` itself costs, host included: its model only looks up rows of a table."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.bench.suites.sample import TOP_P

_VOCAB = 512
_SLOTS, _FEW_SLOTS = 256, 32
_PROMPT_LEN, _NEW_TOKENS = 8, 200
_SHORT, _LONG = 256, 1 << 17  # Values of `max_len`.


def batcher(setup: Setup) -> Iterator[Case]:
    how, dtype = setup.implementation, setup.dtypes[0]
    table = functools.cache(lambda: jax.device_put(inputs.logits("flat", (_VOCAB, _VOCAB), dtype)))

    def new(slots: int, max_len: int, **options: Any) -> jaxdecode.Batcher:
        sizes = {"max_slots": slots, "max_len": max_len, "token_budget": slots * _PROMPT_LEN}
        options |= sizes | {"vocab_size": _VOCAB, "implementation": how}
        return jaxdecode.Batcher(_look_up, lambda _, hidden: hidden, table(), None, **options)

    def server(slots: int, max_len: int, **options: Any) -> _Server:
        return _Server(
            functools.partial(new, slots, max_len, **options), slots, options.get("rules")
        )

    def warmup(*_: Any) -> None:
        jax.clear_caches()
        new(_SLOTS, _SHORT).warmup()

    def case(setting: str, slots: int, fn: Callable[..., Any], *rivals: Rival) -> Case:
        made = {"flat": lambda: (jax.random.key(0), table()[:_SLOTS])}
        return Case("Batcher", setting, slots, dtype, fn, made, rivals, eager=True, on_host=True)

    draw = Rival(
        "sample", jax.jit(functools.partial(jaxdecode.sample, top_p=TOP_P, implementation=how))
    )
    yield case("decode step", _SLOTS, server(_SLOTS, _SHORT).step, draw)
    yield case("submit all, first step", _SLOTS, server(_SLOTS, _SHORT).restart, draw)
    kinds: dict[str, Any] = {
        "": {},
        ", drafts": {"max_draft": 4},
        ", TypicalP": {"rules": [jaxdecode.rules.TypicalP(0.9)]},
    }
    for name, options in kinds.items():
        long, short = (server(_FEW_SLOTS, room, **options).step for room in (_LONG, _SHORT))
        yield case(
            f"step, max_len={_LONG}{name}", _FEW_SLOTS, long, Rival(f"max_len={_SHORT}", short)
        )
    yield case("build, warmup", _SLOTS, warmup)


def _look_up(table: jax.Array, cache: None, batch: jaxdecode.PackedBatch) -> tuple[jax.Array, None]:
    return table[batch.tokens], cache


class _Server:
    """Keeps every slot busy. One `step` in `_NEW_TOKENS` therefore submits and prefills too."""

    def __init__(self, build: Callable[[], jaxdecode.Batcher], slots: int, rules: Any) -> None:
        prompts = np.random.default_rng(0).integers(_VOCAB, size=(slots, _PROMPT_LEN)).tolist()
        self._requests = [
            jaxdecode.Request(x, _NEW_TOKENS, top_p=TOP_P, rules=rules) for x in prompts
        ]
        self._batcher, self._ids = functools.cache(build), list[int]()

    def restart(self, *_: Any) -> None:
        for request_id in self._ids:
            self._batcher().cancel(request_id)
        self._ids = list(map(self._batcher().submit, self._requests))
        self._batcher().step()

    def step(self, *_: Any) -> None:
        if not self._batcher().pending:
            self.restart()
        self._batcher().step()
