"""Sampling a batch of sequences in one `lax.while_loop`."""

import dataclasses
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.automata.automaton import Automaton, check_guide
from jaxdecode.constraints.combined import Constraints
from jaxdecode.constraints.registry import LoopKeywords
from jaxdecode.constraints.signatures import takes_constraints
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, check_eos_ids, check_prefill, never_empty
from jaxdecode.core.rows import each_row
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.loops.callbacks import Callback, Processor, StepFn, call_for_logits
from jaxdecode.loops.carry import while_loop
from jaxdecode.loops.draw import Output, Sampler, step
from jaxdecode.loops.eager import jit_when_eager
from jaxdecode.loops.stopping import Finish, StopRules
from jaxdecode.ops.next_token import Reported, check_report
from jaxdecode.sampling.settings import Sampling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generation:
    """The result of `generate`. A field that was not asked for is None.

    Attributes:
        tokens: int32[B, N], the new tokens with their EOS or stop sequence, padded with `pad_id`.
        lengths: int32[B], how many there are.
        logprobs: float32[B, N], each token's under the distribution that `report` names. Padded
            with 0.
        finish: int32[B], why each row ended, as a `Finish`.
        state: The model's last state. The final step's tokens have not been fed to it, and the
            part of a row that finished earlier is unspecified.
        processor_state: The processor's last state.
        top_tokens: int32[B, N, top_n], as in `NextToken`. Padded with -1.
        top_logprobs: float32[B, N, top_n], likewise. Padded with -inf.
        kept: int32[B, N, max_kept], likewise. Padded with -1.
        kept_count: int32[B, N], likewise. Padded with 0.
    """

    tokens: jax.Array
    lengths: jax.Array
    logprobs: jax.Array | None
    finish: jax.Array
    state: Any
    processor_state: Any
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    kept: jax.Array | None = None
    kept_count: jax.Array | None = None


class GenerateKeywords(Sampling, LoopKeywords):
    """For type checkers."""


@suggests_keywords
@takes_constraints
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
    prompt_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    automaton: Automaton | None = None,
    automaton_index: ArrayLike = 0,
    processor: Processor | None = None,
    processor_state: Any = None,
    report: Reported = "filtered",
    top_n: int = 0,
    max_kept: int = 0,
    pad_id: ArrayLike = -1,
    implementation: Implementation = "auto",
    **sampling: Unpack[GenerateKeywords],
) -> Generation:
    """Samples from a model until every row has finished, in one compiled loop.

    Each step applies the bias, the penalties, DRY, the bans, a forced token and the processor, in
    turn, and then draws as `next_token` does. The model is not called after the last draw. Every
    array below is traced, and may be one value for all rows. So a new value of the same shape never
    recompiles, unless it is a Python number that moves to or from off or greedy.

    Args:
        key: One PRNG key, or one per row. Step n uses `fold_in(key, n)`. With a key per row, a
            row's tokens do not depend on its slot or its neighbours.
        step_fn: `(state, tokens[B]) -> (logits[B, V], state)`. A finished row is fed token 0. An
            eager call traces it again, to see the arrays that it now closes over, unless it is
            jitted or is a pytree of its arrays, like `jax.tree_util.Partial(fn, weights)`.
        state: Any pytree of arrays, as the prefill left it.
        logits: float[B, V], from the prefill.
        max_new_tokens: The static length N of the output.
        eos_ids: An id, int[E] or int[B, E], padded with -1.
        stop: int[B, S, L], each row's stop sequences, ragged or padded with -1. They match new
            tokens only.
        token_limits: int[B], a lower limit than N for some rows.
        prompt_tokens: int[B, P], padded with -1, for `repetition` and the constraints.
        repetition: As in `apply_penalties`.
        frequency: As in `apply_penalties`.
        presence: As in `apply_penalties`.
        **constraints
        automaton: An `Automaton`, which each row's output must follow. A row with no EOS ids ends
            with `Finish.STOP` in an accepting state that has no edge.
        automaton_index: int[B], each row's automaton in a stack, or -1 for none.
        processor: `(own_state, logits[B, V], tokens[B, N], lengths[B]) -> (logits, own_state)`,
            called before each draw with the output so far.
        processor_state: The processor's first state.
        report: As in `next_token`. `"filtered"` comes after the constraints, the processor and
            the filters, and `"raw"` before them all.
        top_n: As in `next_token`.
        max_kept: As in `next_token`.
        pad_id: Fills `tokens` after a row has ended. A processor still sees -1.
        implementation: As in `sample`.
        **sampling: The settings of `sample`.

    Returns:
        A `Generation`. A row with bad logits, bad traced parameters or every token banned
        finishes with `Finish.ERROR` and keeps the tokens that it had. The others go on.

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
    stops = StopRules(
        never_empty(check_eos_ids(check, eos_ids)),
        never_empty(check.sequences("stop", () if stop is None else stop, "... S L")),
        check.ints("token_limits", size if token_limits is None else token_limits, low=0),
    )
    penalties = {"repetition": repetition, "frequency": frequency, "presence": presence}
    constraints = Constraints.checked(check, sampling, prompt_tokens, **penalties)
    backend = Backend.resolve(check, implementation, logits)
    guide, index = check_guide(check, automaton, automaton_index, backend)
    sampler = Sampler(
        check_sampling(check, logits.shape[-1], sampling),
        constraints,
        guide,
        None if processor is None else Callback.of(check, "processor", processor),
        check_report(check, logits.shape[-1], report, top_n, max_kept),
        backend,
    )
    loop = _Loop(
        check.keys("key", key),
        Callback.of(check, "step_fn", step_fn),
        sampler,
        stops,
        index,
        check.ints("pad_id", pad_id),
        size,
    )
    return _generate(loop, logits, state, processor_state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Loop:
    """What stays the same from step to step."""

    key: jax.Array
    model: Callback
    sampler: Sampler
    stops: StopRules
    automaton_index: jax.Array | None
    pad_id: jax.Array
    size: int = dataclasses.field(metadata={"static": True})


class _Carry(NamedTuple):
    steps: jax.Array
    output: Output
    reports: dict[str, jax.Array]  # The fields of `NextToken` but the token, each [B, N, ...].
    fed: jax.Array  # The tokens that the model gets next.
    state: Any
    processor_state: Any


@jit_when_eager
def _generate(loop: _Loop, logits: jax.Array, state: Any, processor_state: Any) -> Generation:
    batch, size = len(logits), loop.size
    eos_ids, stop, limits = loop.stops
    stops = StopRules(
        jnp.broadcast_to(eos_ids, (batch, *eos_ids.shape[-1:])),
        jnp.broadcast_to(stop, (batch, *stop.shape[-2:])),
        jnp.broadcast_to(jnp.minimum(limits, size), (batch,)),
    )
    finish = jnp.where(stops.limits > 0, Finish.RUNNING.value, Finish.LENGTH.value)
    invalid = (stops.limits < 0) | jnp.logical_not(loop.sampler.constraints.is_valid())
    finish = jnp.where(invalid, Finish.ERROR.value, finish).astype(jnp.int32)
    fold_in = jax.vmap(jax.random.fold_in, (0, None)) if loop.key.ndim else jax.random.fold_in

    def draw(c: _Carry, logits: jax.Array) -> _Carry:
        key = fold_in(loop.key, c.steps)
        output, drawn, own = step(key, logits, c.output, loop.sampler, stops, c.processor_state)
        new = {name: getattr(drawn, name) for name in c.reports}
        place = jnp.where(output.lengths > c.output.lengths, c.output.lengths, size)
        fed = jnp.where(output.finish == Finish.RUNNING.value, drawn.token, 0)
        reports = each_row(_put, c.reports, new, place)
        return _Carry(c.steps + 1, output, reports, fed, c.state, own)

    def advance(c: _Carry) -> _Carry:
        new_logits, state = call_for_logits(
            "generate", "step_fn", loop.model, logits.shape, c.state, c.fed
        )
        return draw(c._replace(state=state), new_logits)

    zeros = jnp.zeros(batch, jnp.int32)
    guide, index = loop.sampler.guide, loop.automaton_index
    states = None if guide is None or index is None else guide.start(jnp.broadcast_to(index, batch))
    output = Output(jnp.full((batch, size), -1, jnp.int32), zeros, finish, states)
    blank = {name: x for name, x in loop.sampler.report.blank().items() if name != "token"}
    reports = {name: jnp.full((batch, size, *x.shape), x.flat[0]) for name, x in blank.items()}
    # With the first draw outside it, the loop ends on a draw, and carries no logits.
    start = draw(_Carry(jnp.int32(0), output, reports, zeros, state, processor_state), logits)
    end = while_loop(lambda c: (c.output.finish == Finish.RUNNING.value).any(), advance, start)
    tokens, lengths, finish, _ = end.output
    return Generation(
        tokens=jnp.where(tokens >= 0, tokens, loop.pad_id.reshape(-1, 1)),
        lengths=lengths,
        logprobs=end.reports.pop("logprob", None),
        finish=finish,
        state=end.state,
        processor_state=end.processor_state,
        **end.reports,
    )


def _put(
    reports: dict[str, jax.Array], new: dict[str, jax.Array], place: jax.Array
) -> dict[str, jax.Array]:
    """Writes one row's newest entries, unless `place` is past its end."""
    return jax.tree.map(lambda rows, row: rows.at[place].set(row, mode="drop"), reports, new)
