"""Beam search around any model function, in one `lax.while_loop`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.constraints.combined import Constraints
from jaxdecode.constraints.min_new_tokens import MinNewTokens
from jaxdecode.constraints.registry import LoopKeywords
from jaxdecode.constraints.signatures import takes_constraints
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, never_empty
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.loops.arguments import check_prefill
from jaxdecode.loops.beam.advance import (
    BeamResult,
    BeamState,
    EarlyStopping,
    advance,
    beam_finalize,
    start_beams,
)
from jaxdecode.loops.beam.edits import constrain
from jaxdecode.loops.beam.reorder import ByAxes, ByFunction, check_axes, repeat_rows
from jaxdecode.loops.callbacks import Callback, Processor, StepFn, call_for_logits
from jaxdecode.loops.carry import while_loop
from jaxdecode.loops.eager import jit_when_eager


@suggests_keywords
@takes_constraints
def beam_search(
    step_fn: StepFn,
    state: Any,
    logits: ArrayLike,
    *,
    num_beams: int,
    max_new_tokens: int,
    eos_ids: ArrayLike = (),
    length_penalty: ArrayLike = 1.0,
    early_stopping: EarlyStopping = False,
    prompt_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    processor: Processor | None = None,
    processor_state: Any = None,
    renormalize: bool = False,
    state_axes: Any = 0,
    processor_state_axes: Any = 0,
    reorder_fn: Callable[[Any, jax.Array], Any] | None = None,
    implementation: Implementation = "auto",
    **keywords: Unpack[LoopKeywords],
) -> BeamResult:
    """Finds the beams that transformers would, in one compiled loop.

    Requests finish independently. The model sees `B * K` rows, where row `b * K + k` is beam k of
    request b, and is not called after the last step. The constraints act on each beam's logprobs,
    which by default are not renormalised. A beam whose every token is banned is dropped.

    Args:
        step_fn: `(state, tokens[B * K]) -> (logits[B * K, V], state)`. A row with no live beam is
            fed token 0. Its arrays are found as in `generate`.
        state: Any pytree of arrays, as one prefill per request left it. It is expanded to
            `B * K` rows, and reordered before each call of `step_fn`.
        logits: float[B, V], from the prefill.
        num_beams: The static number K of beams per request.
        max_new_tokens: The static length N of the output. It ends a beam as an EOS does.
        eos_ids: An id, int[E] or int[B, E], padded with -1.
        length_penalty: Per request. A beam's score is its summed logprobs over
            `(new tokens, EOS included) ** length_penalty`.
        early_stopping: When a request with K finished beams is done. True: at once. False: when
            its best live beam, scored at its present length, does not beat the worst of them.
            `"never"`: the same, but scored at length N if the penalty is positive.
        prompt_tokens: As in `generate`.
        repetition: As in `generate`.
        frequency: As in `generate`.
        presence: As in `generate`.
        **constraints
        processor: `(own_state, logprobs[B * K, V], tokens[B * K, N], lengths[B * K]) ->
            (logprobs, own_state)`, called before each step, after the constraints.
        processor_state: The processor's first state, with B rows. It follows the beams as `state`
            does.
        renormalize: Whether a log-softmax follows the constraints and the processor, as with
            transformers' `renormalize_logits`. Static.
        state_axes: The batch axis of each leaf of `state`, or None for a leaf that has none, as a
            prefix of the tree like `vmap`'s `in_axes`. Scalars never have one.
        processor_state_axes: The same for `processor_state`.
        reorder_fn: `(state, rows[B * K]) -> state`, in place of `state_axes`: new row i continues
            old row `rows[i]`. Its first call expands the B rows of the prefill.
        implementation: As in `beam_top_k`.

    Returns:
        A `BeamResult`. With fewer possible outputs than beams, the rest are unfilled. A request is
        not `ok` if a live beam's logits hold NaN or +inf, or if every beam runs out of tokens.

    Example:
        >>> import jax.numpy as jnp, jaxdecode
        >>> logits = jnp.log(jnp.array([[0.6, 0.4]]))
        >>> def step_fn(state, tokens):
        ...     return 3 * jnp.eye(2)[tokens], state  # It likes to repeat itself.
        >>> result = jaxdecode.beam_search(step_fn, None, logits, num_beams=3, max_new_tokens=2)
        >>> result.tokens.tolist()
        [[[0, 0], [1, 1], [0, 1]]]
    """
    check = Checks("beam_search")
    logits = check_prefill(check, logits)
    penalties = {"repetition": repetition, "frequency": frequency, "presence": presence}
    constraints = Constraints.checked(check, keywords, prompt_tokens, **penalties)
    minimum: ArrayLike = 0
    if processor is None and renormalize is False:
        match constraints.rules:
            case (MinNewTokens(min_new_tokens=minimum),):
                # Alone, it can drop EOS from the candidates, and so needs no copy of the logits.
                constraints = dataclasses.replace(constraints, rules=())
    beams = start_beams(
        check, num_beams, max_new_tokens, eos_ids, length_penalty, early_stopping, minimum
    )
    beams = dataclasses.replace(beams, eos_ids=never_empty(beams.eos_ids))
    search = _Search(
        constraints,
        Callback.of(check, "step_fn", step_fn),
        check_axes(check, "state", state, state_axes, len(logits))
        if reorder_fn is None
        else ByFunction(Callback.of(check, "reorder_fn", reorder_fn)),
        None if processor is None else Callback.of(check, "processor", processor),
        check_axes(check, "processor_state", processor_state, processor_state_axes, len(logits)),
        Backend.resolve(check, implementation, logits),
        check.flag("renormalize", renormalize),
    )
    return _beam_search(search, beams, logits, state, processor_state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Search:
    constraints: Constraints
    model: Callback
    model_rows: ByAxes | ByFunction
    processor: Callback | None
    processor_rows: ByAxes
    backend: Backend = dataclasses.field(metadata={"static": True})
    renormalize: bool = dataclasses.field(metadata={"static": True})

    def step(self, beams: BeamState, logits: jax.Array, own_state: Any) -> tuple[BeamState, Any]:
        has_edits = self.constraints.rules or jax.tree.leaves(self.constraints.penalties)
        if self.processor is None and not has_edits:
            return advance(beams, logits, True, self.backend), own_state
        _, num_beams, size = beams.tokens.shape
        logprobs, forced = constrain(_log_softmax(logits), beams, self.constraints)
        logprobs = logprobs if forced is None else forced.before_processor(logprobs)
        if self.processor is not None:
            tokens = beams.tokens.reshape(len(logits), size)
            args = own_state, logprobs, tokens, repeat_rows(beams.length, num_beams)
            logprobs, own_state = call_for_logits(
                "beam_search", "processor", self.processor, logits.shape, *args
            )
        logprobs = logprobs if forced is None else forced.after_processor(logprobs)
        beams = advance(beams, logprobs, self.renormalize, self.backend)
        if self.processor is not None:
            own_state = self.processor_rows.reorder(own_state, beams.parents)
        return beams, own_state


@jit_when_eager
def _beam_search(
    search: _Search, beams: BeamState, logits: jax.Array, state: Any, own_state: Any
) -> BeamResult:
    batch, num_beams = beams.scores.shape
    logits = repeat_rows(logits, num_beams)
    if (valid := search.constraints.is_valid()) is not True:
        scores = jnp.where(jnp.reshape(valid, (-1, 1)), beams.scores, jnp.nan)
        beams = dataclasses.replace(beams, scores=scores)

    def next_step(carry: tuple[Any, BeamState, Any]) -> tuple[Any, BeamState, Any]:
        state, beams, own_state = carry
        args = (search.model_rows.reorder(state, beams.parents), beams.next_tokens.reshape(-1))
        new_logits, state = call_for_logits(
            "beam_search", "step_fn", search.model, logits.shape, *args
        )
        return state, *search.step(beams, new_logits, own_state)

    own_state = search.processor_rows.expand(own_state, batch, num_beams)
    start = (
        search.model_rows.expand(state, batch, num_beams),
        *search.step(beams, logits, own_state),
    )
    _, beams, _ = while_loop(lambda carry: ~carry[1].done.all(), next_step, start)
    return beam_finalize(beams)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """As in `beam_top_k`, a beam with every token banned offers nothing, and is not an error."""
    banned = (logits == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits.astype(jnp.float32)))
