"""Beam search around any model function, in one `lax.while_loop`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.automata.automaton import Automaton, check_guide
from jaxdecode.automata.guide import Guide
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, check_prefill, never_empty
from jaxdecode.core.rule import Rule
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.loops.beam.advance import (
    BeamResult,
    BeamState,
    EarlyStopping,
    beam_finalize,
    candidates_needed,
    continuations,
    extend,
    start_beams,
)
from jaxdecode.loops.beam.edits import constrain
from jaxdecode.loops.beam.guided import advance_guided, first_states
from jaxdecode.loops.beam.reorder import ByAxes, ByFunction, check_axes, repeat_rows
from jaxdecode.loops.callbacks import Callback, Processor, StepFn, call_for_logits
from jaxdecode.loops.carry import while_loop
from jaxdecode.loops.eager.program import jit_when_eager, on_device
from jaxdecode.ops.beam_top_k import BeamCandidates
from jaxdecode.ops.penalties import masked
from jaxdecode.ops.step.sequence import processed
from jaxdecode.rules.keywords.min_new_tokens import MinNewTokens
from jaxdecode.rules.keywords.registry import LoopKeywords
from jaxdecode.rules.keywords.signatures import takes_constraints
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.automaton import DEAD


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
    rules: Sequence[Rule | None] | None = (),
    automaton: Automaton | None = None,
    automaton_index: ArrayLike = 0,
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
        step_fn: `(state, tokens[B * K]) -> (logits[B * K, V], state)`. A row whose beam is not
            live, because it has ended or has no candidate, is fed token 0. Its arrays are found as
            in `generate`.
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
        rules: As in `generate`, but they act on logprobs, and none may have `keeps` or `stops`.
        automaton: As in `generate`. Only outputs that it accepts are returned.
        automaton_index: As in `generate`.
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
        A `BeamResult`. With fewer possible outputs than beams, the rest have length 0. A request is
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
    logits = check_prefill(check, on_device(logits))
    penalties = {"repetition": repetition, "frequency": frequency, "presence": presence}
    ruleset = RuleSet.checked(check, keywords, rules, prompt_tokens, penalties, ["keeps", "stops"])
    minimum: ArrayLike = 0
    backend = Backend.resolve(check, implementation, logits)
    guide, index = check_guide(check, automaton, automaton_index, backend)
    if processor is None and guide is None and renormalize is False:
        match ruleset.rules:
            case (MinNewTokens(min_new_tokens=minimum),):
                # Alone, it can drop EOS from the candidates, and so needs no copy of the logits.
                ruleset = dataclasses.replace(ruleset, rules=())
    beams = start_beams(
        check, num_beams, max_new_tokens, eos_ids, length_penalty, early_stopping, minimum
    )
    search = _Search(
        ruleset,
        guide,
        Callback.of(check, "step_fn", step_fn),
        check_axes(check, "state", state, state_axes, len(logits))
        if reorder_fn is None
        else ByFunction(Callback.of(check, "reorder_fn", reorder_fn)),
        None if processor is None else Callback.of(check, "processor", processor),
        check_axes(check, "processor_state", processor_state, processor_state_axes, len(logits)),
        backend,
        check.flag("renormalize", renormalize),
        candidates_needed(beams),
    )
    beams = dataclasses.replace(beams, eos_ids=never_empty(beams.eos_ids))
    return _beam_search(search, beams, index, logits, state, processor_state)


class _Carry(NamedTuple):
    beams: BeamState
    automaton_states: jax.Array | None  # [B, K]
    model_state: Any
    processor_state: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Search:
    ruleset: RuleSet
    guide: Guide | None
    model: Callback
    model_rows: ByAxes | ByFunction
    processor: Callback | None
    processor_rows: ByAxes
    backend: Backend = dataclasses.field(metadata={"static": True})
    renormalize: bool = dataclasses.field(metadata={"static": True})
    candidates: int = dataclasses.field(metadata={"static": True})

    def step(self, c: _Carry, logits: jax.Array, *, is_first: bool = False) -> _Carry:
        """On the first step, `logits` has a row only for each request's first beam."""
        beams, states, own_state, normalize = c.beams, c.automaton_states, c.processor_state, True
        has_edits = self.ruleset.rules or jax.tree.leaves(self.ruleset.penalties)
        batch, num_beams = beams.scores.shape
        if self.processor or has_edits or (self.guide and self.renormalize):
            logits = repeat_rows(logits, num_beams) if is_first else logits
            (logits, own_state), normalize = self._edited(c, logits), self.renormalize
        elif is_first:
            num_beams = 1
        logits = logits.reshape(batch, num_beams, logits.shape[1])

        def rank(scores: jax.Array, bitmask: jax.Array | None) -> BeamCandidates:
            scores, bitmask = jax.tree.map(lambda x: x[:, :num_beams], (scores, bitmask))
            x, bitmask = (logits, bitmask) if normalize else (masked(logits, bitmask), None)
            return continuations(x, scores, bitmask, self.candidates, normalize, self.backend)

        if self.guide is None or states is None:
            beams = extend(beams, rank(beams.scores, None))
        else:
            beams, states = advance_guided(self.guide, beams, states, rank)
        if self.processor is not None:
            own_state = self.processor_rows.reorder(own_state, beams.parents)
        return _Carry(beams, states, c.model_state, own_state)

    def _edited(self, c: _Carry, logits: jax.Array) -> tuple[jax.Array, Any]:
        """The logprobs after the constraints and the processor, and the processor's state."""
        beams, own_state, bitmask = c.beams, c.processor_state, None
        _, num_beams, size = beams.tokens.shape
        if self.guide is not None and c.automaton_states is not None:
            bitmask = self.guide.allowed(c.automaton_states, beams.eos_ids[:, None])
        logprobs, forced = constrain(_log_softmax(logits), beams, self.ruleset, bitmask)

        def process(logprobs: jax.Array) -> jax.Array:
            nonlocal own_state
            assert self.processor is not None
            tokens = beams.tokens.reshape(len(logits), size)
            args = own_state, logprobs, tokens, repeat_rows(beams.length, num_beams)
            logprobs, own_state = call_for_logits(
                "beam_search", "processor", self.processor, logits.shape, *args
            )
            return logprobs

        bitmask = None if bitmask is None else bitmask.reshape(len(logits), bitmask.shape[2])
        logprobs = processed(logprobs, forced, bitmask, self.processor and process)
        return logprobs, own_state


@jit_when_eager
def _beam_search(
    search: _Search,
    beams: BeamState,
    automaton_index: jax.Array | None,
    logits: jax.Array,
    state: Any,
    own_state: Any,
) -> BeamResult:
    batch, num_beams = beams.scores.shape
    shape = batch * num_beams, logits.shape[1]
    valid, states = search.ruleset.is_valid(), None
    if search.guide is not None and automaton_index is not None:
        states = first_states(search.guide, automaton_index, beams)
        valid &= states[:, 0] != DEAD
    if valid is not True:
        scores = jnp.where(jnp.reshape(valid, (-1, 1)), beams.scores, jnp.nan)
        beams = dataclasses.replace(beams, scores=scores)

    def next_step(c: _Carry) -> _Carry:
        state = search.model_rows.reorder(c.model_state, c.beams.parents)
        args = state, c.beams.next_tokens.reshape(-1)
        new_logits, state = call_for_logits("beam_search", "step_fn", search.model, shape, *args)
        return search.step(c._replace(model_state=state), new_logits)

    start = _Carry(
        beams,
        states,
        search.model_rows.expand(state, batch, num_beams),
        search.processor_rows.expand(own_state, batch, num_beams),
    )
    start = search.step(start, logits, is_first=True)
    end = while_loop(
        "beam_search",
        lambda c: ~c.beams.done.all(),
        next_step,
        start,
        lambda c: (c.model_state, c.processor_state),
    )
    return beam_finalize(end.beams)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """As in `beam_top_k`, a beam with every token banned offers nothing, and is not an error."""
    banned = (logits == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits.astype(jnp.float32)))
