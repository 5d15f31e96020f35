"""`generate`, a few steps at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.loops.callbacks import StepFn
from jaxdecode.loops.eager.program import Program, has_tracers, on_device
from jaxdecode.loops.generate import GenerateKeywords, check_loop, takes_loop_keywords
from jaxdecode.loops.loop import Generation, Loop, LoopProgress, States


@suggests_keywords
@takes_loop_keywords
def stream(
    key: jax.Array,
    step_fn: StepFn,
    state: Any,
    logits: ArrayLike,
    *,
    every: int = 1,
    **keywords: Unpack[GenerateKeywords],
) -> Iterator[Generation]:
    """Runs the loop of `generate`, and yields all that it has so far after each `every` steps.

    Call it outside `jit`. It copies `state` once, at the start, and then updates that copy in
    place, so keep the weights out of it. The caller's arrays and earlier pieces stay valid.

    Args:
        key: As in `generate`, like `step_fn`, `state`, `logits` and every other keyword.
        every: The steps from one piece to the next. A new value compiles nothing.

    Returns:
        An iterator of `Generation`s. In a row that goes on, `finish` is `Finish.RUNNING`. Only the
        last has `state` and `processor_state`, and it is what `generate` returns.

    Example:
        >>> import jax, jaxdecode
        >>> def step_fn(state, tokens):
        ...     return jax.nn.one_hot(tokens + 1, 8), state
        >>> model = step_fn, None, jax.nn.one_hot(jax.numpy.array([2]), 8)
        >>> pieces = jaxdecode.stream(jax.random.key(0), *model, max_new_tokens=3, temperature=0)
        >>> [piece.tokens[0].tolist() for piece in pieces]
        [[2, -1, -1], [2, 3, -1], [2, 3, 4]]
    """
    check = Checks("stream")
    loop, logits, processor_state = check_loop(check, key, step_fn, logits, **keywords)
    steps = jax.device_put(np.int32(min(check.static_int("every", every, low=1), loop.size)))
    states, loop = on_device((States(state, processor_state), loop))
    if has_tracers((states, loop, logits)):
        need = "concrete, since it yields to Python. Under jit, use generate"
        raise check.type_error("its arguments", "a traced value", need)
    started, resume = Program(_start)(states, loop, logits), Program(_resume, donates=[0])
    # All is traced now and not at the first piece, so that it runs on the weights of this moment.
    # A run of no steps shows whether the model gives its state another sharding or dtype.
    paused, *_ = resume(*started, loop, jax.device_put(np.int32(0)))
    resume.prepare(*paused, loop, steps)
    return _pieces(resume, paused, loop, steps)


class _Paused(NamedTuple):
    states: States
    progress: LoopProgress
    taken: jax.Array  # The steps that earlier pieces have shown.


def _pieces(
    resume: Callable[..., tuple[_Paused, Generation, jax.Array]],
    paused: _Paused,
    loop: Loop,
    every: jax.Array,
) -> Iterator[Generation]:
    paused, piece, goes_on = resume(*paused, loop, every)
    while jax.device_get(goes_on):
        yield piece
        paused, piece, goes_on = resume(*paused, loop, every)
    model_state, processor_state = paused.states
    yield dataclasses.replace(piece, state=model_state, processor_state=processor_state)


def _start(states: States, loop: Loop, logits: jax.Array) -> _Paused:
    states, progress = loop.start(states, logits)
    return _Paused(jax.tree.map(jnp.copy, states), progress, jnp.int32(0))


def _resume(
    states: States, progress: LoopProgress, taken: jax.Array, loop: Loop, every: jax.Array
) -> tuple[_Paused, Generation, jax.Array]:
    states, progress = loop.run(states, progress, until=taken + every)
    piece = loop.result(States(None, None), progress)
    return _Paused(states, progress, taken + every), piece, progress.is_running
