"""Sampling a batch of sequences in one `lax.while_loop`."""

import dataclasses
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.implementation import IMPLEMENTATIONS, Implementation
from jaxdecode.core.settings import (
    Penalties,
    as_keywords,
    check_penalties,
    check_sampling,
    suggests_keywords,
)
from jaxdecode.loops.callbacks import Callback, Processor, StepFn, call_for_logits, jit_when_eager
from jaxdecode.loops.carry import never_empty, while_loop
from jaxdecode.loops.rows import ban_eos, check_eos_ids, check_prefill, each_row
from jaxdecode.loops.stopping import Finish, finish_reason
from jaxdecode.ops.logprobs import logprobs
from jaxdecode.ops.penalties import apply_penalties
from jaxdecode.ops.sample import sample
from pallas_kernels.portable.settings import Sampling, Settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generation:
    """The result of `generate`.

    Attributes:
        tokens: int32[B, N], the new tokens with their EOS or stop sequence, padded with -1.
        lengths: int32[B], how many there are.
        logprobs: float32[B, N], each token's under the distribution that it was drawn from, after
            the penalties, the processor and the filters. Padded with 0.
        finish: int32[B], why each row ended, as a `Finish`.
        state: The model's last state. The final step's tokens have not been fed to it, and the
            part of a row that finished earlier is unspecified.
        processor_state: The processor's last state.
    """

    tokens: jax.Array
    lengths: jax.Array
    logprobs: jax.Array
    finish: jax.Array
    state: Any
    processor_state: Any


@suggests_keywords
def generate(
    key: jax.Array,
    step_fn: StepFn,
    state: Any,
    logits: ArrayLike,
    *,
    max_new_tokens: int,
    eos_ids: ArrayLike = (),
    stop: ArrayLike | None = None,
    token_limits: ArrayLike | None = None,
    min_new_tokens: ArrayLike = 0,
    prompt_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    processor: Processor | None = None,
    processor_state: Any = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[Sampling],
) -> Generation:
    """Samples from a model until every row has finished, in one compiled loop.

    Each step applies the penalties, `min_new_tokens` and the processor, in that order, and then
    calls `sample`. The model is not called after the last draw. Every array below is traced, and
    may be one value for all rows, so a new value never recompiles, except as `sample` describes.

    Args:
        key: One PRNG key, or one per row. Step n uses `fold_in(key, n)`. With a key per row, a
            row's tokens do not depend on its slot or its neighbours.
        step_fn: `(state, tokens[B]) -> (logits[B, V], state)`. A finished row is fed token 0. If
            it is a pytree, like `jax.tree_util.Partial(fn, weights)`, its arrays are traced.
            Arrays that it only closes over are compiled in, and later changes go unseen.
        state: Any pytree of arrays, as the prefill left it.
        logits: float[B, V], from the prefill.
        max_new_tokens: The static length N of the output.
        eos_ids: An id, int[E] or int[B, E], padded with -1.
        stop: int[B, S, L], each row's stop sequences, padded with -1. They match new tokens only.
        token_limits: int[B], a lower limit than N for some rows.
        min_new_tokens: int[B], the tokens that must come before an EOS, or before the end of a
            stop sequence. The token limit overrides it.
        prompt_tokens: int[B, P], padded with -1, for the repetition penalty.
        repetition: As in `apply_penalties`.
        frequency: As in `apply_penalties`.
        presence: As in `apply_penalties`.
        processor: `(own_state, logits[B, V], tokens[B, N], lengths[B]) -> (logits, own_state)`,
            called before each draw with the output so far.
        processor_state: The processor's first state.
        implementation: As in `sample`.
        **sampling: The settings of `sample`.

    Returns:
        A `Generation`. A row with bad logits or bad traced parameters finishes with
        `Finish.ERROR` and keeps the tokens that it had. The others go on.

    Example:
        A model that counts, with 3 as its EOS:

        >>> import jax, jaxdecode
        >>> def step_fn(state, tokens):
        ...     return jax.nn.one_hot(tokens + 1, 8), state
        >>> logits = jax.nn.one_hot(jax.numpy.array([2, 4]), 8)
        >>> result = jaxdecode.generate(
        ...     jax.random.key(0), step_fn, None, logits, max_new_tokens=3, eos_ids=3, temperature=0
        ... )
        >>> result.tokens.tolist(), [jaxdecode.Finish(f).name for f in result.finish.tolist()]
        ([[2, 3, -1], [4, 5, 6]], ['EOS', 'LENGTH'])
    """
    check = Checks("generate")
    logits = check_prefill(check, logits)
    size = check.static_int("max_new_tokens", max_new_tokens, low=1)
    stop = np.zeros((0, 0), int) if stop is None else stop
    prompt_tokens = () if prompt_tokens is None else prompt_tokens
    rules = _Rules(
        never_empty(check_eos_ids(check, eos_ids)),
        never_empty(check.ints("stop", stop, "... S L", low=-1)),
        check.ints("token_limits", size if token_limits is None else token_limits, low=0),
        check.ints("min_new_tokens", min_new_tokens, low=0),
    )
    given = {"repetition": repetition, "frequency": frequency, "presence": presence}
    penalties = check_penalties(check, **given)
    # Penalties that are off would only widen the logits to float32, which a processor can see.
    widens = processor is not None and any(value is not None for value in given.values())
    sampler = _Sampler(
        check.keys("key", key),
        never_empty(check.ints("prompt_tokens", prompt_tokens, "... P")),
        penalties if widens or jax.tree.leaves(penalties) else None,
        None if processor is None else Callback.of(check, "processor", processor),
        check_sampling(check, logits.shape[-1], sampling),
        size,
        check.choice("implementation", implementation, IMPLEMENTATIONS),
    )
    model = Callback.of(check, "step_fn", step_fn)
    return _generate(model, sampler, rules, logits, state, processor_state)


class _Rules(NamedTuple):
    eos_ids: jax.Array
    stop: jax.Array
    limits: jax.Array
    min_new_tokens: jax.Array


class _Output(NamedTuple):
    tokens: jax.Array
    lengths: jax.Array
    logprobs: jax.Array
    finish: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Everything between the model's logits and the next tokens."""

    key: jax.Array
    prompt_tokens: jax.Array
    penalties: Penalties | None
    processor: Callback | None
    settings: Settings
    max_new_tokens: int = dataclasses.field(metadata={"static": True})
    implementation: Any = dataclasses.field(metadata={"static": True})

    def draw(
        self, step: jax.Array, logits: jax.Array, output: _Output, rules: _Rules, own_state: Any
    ) -> tuple[_Output, jax.Array, Any]:
        """The longer output, the tokens to feed the model, and the processor's state."""
        if self.penalties is not None:
            penalties = as_keywords(self.penalties)
            logits = apply_penalties(logits, self.prompt_tokens, output.tokens, **penalties)
        logits = ban_eos(logits, rules.eos_ids, output.lengths < rules.min_new_tokens)
        if self.processor is not None:
            args = (own_state, logits, output.tokens, output.lengths)
            logits, own_state = call_for_logits(
                "generate", "processor", self.processor, logits.shape, *args
            )
        fold_in = jax.vmap(jax.random.fold_in, (0, None)) if self.key.ndim else jax.random.fold_in
        options = {**as_keywords(self.settings), "implementation": self.implementation}
        tokens = sample(fold_in(self.key, step), logits, **options)
        chances = logprobs(logits, tokens, **options)
        return *each_row(_append, output, rules, tokens, chances), own_state


@jit_when_eager
def _generate(
    model: Callback, sampler: _Sampler, rules: _Rules, logits: jax.Array, state: Any, own_state: Any
) -> Generation:
    batch, size = len(logits), sampler.max_new_tokens
    rules = _Rules(
        jnp.broadcast_to(rules.eos_ids, (batch, *rules.eos_ids.shape[-1:])),
        jnp.broadcast_to(rules.stop, (batch, *rules.stop.shape[-2:])),
        jnp.broadcast_to(jnp.minimum(rules.limits, size), (batch,)),
        jnp.broadcast_to(rules.min_new_tokens, (batch,)),
    )
    finish = jnp.where(rules.limits > 0, Finish.RUNNING.value, Finish.LENGTH.value)
    finish = jnp.where((rules.limits < 0) | (rules.min_new_tokens < 0), Finish.ERROR.value, finish)
    empty = _Output(
        jnp.full((batch, size), -1, jnp.int32),
        jnp.zeros(batch, jnp.int32),
        jnp.zeros((batch, size), jnp.float32),
        finish.astype(jnp.int32),
    )

    def any_running(carry: tuple[Any, ...]) -> jax.Array:
        _, _, output, _, _ = carry
        return (output.finish == Finish.RUNNING.value).any()

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, state, output, tokens, own_state = carry
        new_logits, state = call_for_logits(
            "generate", "step_fn", model, logits.shape, state, tokens
        )
        return step + 1, state, *sampler.draw(step, new_logits, output, rules, own_state)

    # With the first draw outside it, the loop ends on a draw, and carries no logits.
    start = (jnp.int32(1), state, *sampler.draw(jnp.int32(0), logits, empty, rules, own_state))
    _, state, output, _, own_state = while_loop(any_running, advance, start)
    return Generation(**output._asdict(), state=state, processor_state=own_state)


def _append(
    row: _Output, rules: _Rules, token: jax.Array, logprob: jax.Array
) -> tuple[_Output, jax.Array]:
    """Adds a token to one row, unless it has finished. Also returns the token to feed it."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    here = drew & (jnp.arange(len(row.tokens), dtype=jnp.int32) == row.lengths)
    tokens = jnp.where(here, token, row.tokens)
    reason = finish_reason(
        tokens[None],
        row.lengths[None] + 1,
        eos_ids=rules.eos_ids[None],
        stop=rules.stop[None],
        limits=rules.limits,
        min_new_tokens=rules.min_new_tokens,
    )
    finish = jnp.where(running, reason[0], row.finish)
    row = _Output(
        tokens, row.lengths + jnp.int32(drew), jnp.where(here, logprob, row.logprobs), finish
    )
    return row, jnp.where(finish == Finish.RUNNING.value, token, 0)
