"""The loop that `generate` runs whole, and `stream` in pieces."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.rows import each_row
from jaxdecode.loops import text_stops
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import while_loop
from jaxdecode.loops.step import DrawOptions, Output, Texts, step
from jaxdecode.loops.stopping import Finish, Stops
from jaxdecode.scoring.result import Score


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generation:
    """What `generate`, `stream` and `Batcher.run` give. A field that was not asked for is None.

    Attributes:
        tokens: int32[B, N], the new tokens with their EOS or stop sequence, padded with `pad_id`.
        lengths: int32[B], how many there are.
        logprobs: float32[B, N], each token's under the distribution that `report` names. Padded
            with 0.
        finish: int32[B], why each row ended, as a `Finish`.
        state: The model's last state. A row's last token has not been fed to it, unless the row
            ended in an error. A row that finished early has been fed `finished_token` since.
        processor_state: The processor's last state.
        top_tokens: int32[B, N, top_n], as in `NextToken`. Padded with -1.
        top_logprobs: float32[B, N, top_n], likewise. Padded with -inf.
        kept: int32[B, N, max_kept], likewise. Padded with -1.
        kept_count: int32[B, N], likewise. Padded with 0.
        stop_index: int32[B], the place in `stop` of the one that ended each row, or -1. It comes
            with a `vocabulary`, and from `Batcher.run`.
        prompt: A `Score` of `[B, P]`, if a request of `Batcher.run` has `prompt_logprobs`. The
            other rows are padding.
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
    stop_index: jax.Array | None = None
    prompt: Score | None = None


class States(NamedTuple):
    """The caller's pytrees."""

    model: Any
    processor: Any


class LoopProgress(NamedTuple):
    steps: jax.Array
    output: Output
    reports: dict[str, jax.Array]  # The fields of `NextToken` but the token, each [B, N, ...].
    fed: jax.Array  # The tokens that the model gets next.

    @property
    def is_running(self) -> jax.Array:
        return (self.output.finish == Finish.RUNNING.value).any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loop:
    """What stays the same from step to step."""

    key: jax.Array
    model: Callback
    options: DrawOptions
    stops: Stops
    texts: Texts | None
    automaton_index: jax.Array | None
    pad_id: jax.Array
    finished_token: jax.Array
    size: int = dataclasses.field(metadata={"static": True})
    tells_stop: bool = dataclasses.field(metadata={"static": True})

    def start(self, states: States, logits: jax.Array) -> tuple[States, LoopProgress]:
        """The first draw. With that outside it, the loop ends on a draw, and carries no logits."""
        batch, limits = len(logits), self._stops(len(logits)).limits
        finish = jnp.where(limits > 0, Finish.RUNNING.value, Finish.LENGTH.value)
        invalid = (limits < 0) | jnp.logical_not(self.options.ruleset.is_valid())
        finish = jnp.where(invalid, Finish.ERROR.value, finish).astype(jnp.int32)
        guide, index, places = self.options.guide, self.automaton_index, None
        if guide is not None and index is not None:
            places = guide.start(jnp.broadcast_to(index, batch))
        zeros = jnp.zeros(batch, jnp.int32)
        output = Output(
            jnp.full((batch, self.size), -1, jnp.int32),
            zeros,
            finish,
            places,
            tails=self.texts and jnp.asarray(text_stops.blank(batch)),
            stop_index=zeros - 1 if self.tells_stop else None,
        )
        reports = {
            name: jnp.full((batch, self.size, *x.shape), x.flat[0])
            for name, x in self.options.report.blank().items()
            if name != "token"
        }
        return self._draw(states, LoopProgress(jnp.int32(0), output, reports, zeros), logits)

    def run(
        self, states: States, progress: LoopProgress, until: jax.Array | None = None
    ) -> tuple[States, LoopProgress]:
        """Goes on to the end, or `until` so many steps have been taken in all."""
        shape = len(progress.fed), self.options.ruleset.vocab_size

        def goes_on(carry: tuple[States, LoopProgress]) -> jax.Array:
            _, progress = carry
            return progress.is_running & (True if until is None else progress.steps < until)

        def advance(carry: tuple[States, LoopProgress]) -> tuple[States, LoopProgress]:
            states, progress = carry
            logits, state = call_for_logits(
                self.options.backend.caller,
                "step_fn",
                self.model,
                shape,
                states.model,
                progress.fed,
            )
            return self._draw(states._replace(model=state), progress, logits)

        op = self.options.backend.caller
        return while_loop(op, goes_on, advance, (states, progress), lambda carry: carry[0])

    def result(self, states: States, progress: LoopProgress) -> Generation:
        (tokens, lengths, finish, *_), reports = progress.output, dict(progress.reports)
        return Generation(
            tokens=jnp.where(tokens >= 0, tokens, self.pad_id.reshape(-1, 1)),
            lengths=lengths,
            logprobs=reports.pop("logprob", None),
            finish=finish,
            state=states.model,
            processor_state=states.processor,
            stop_index=progress.output.stop_index,
            prompt=None,
            **reports,
        )

    def _draw(
        self, states: States, last: LoopProgress, logits: jax.Array
    ) -> tuple[States, LoopProgress]:
        fold_in = jax.vmap(jax.random.fold_in, (0, None)) if self.key.ndim else jax.random.fold_in
        key, stops = fold_in(self.key, last.steps), self._stops(len(logits))
        output, drawn, own = step(
            key, logits, last.output, self.options, stops, states.processor, texts=self.texts
        )
        new = {name: getattr(drawn, name) for name in last.reports}
        place = jnp.where(output.lengths > last.output.lengths, last.output.lengths, self.size)
        fed = jnp.where(output.finish == Finish.RUNNING.value, drawn.token, self.finished_token)
        reports = each_row(_put, last.reports, new, place)
        return states._replace(processor=own), LoopProgress(last.steps + 1, output, reports, fed)

    def _stops(self, batch: int) -> Stops:
        eos_ids, stop, limits = self.stops
        return Stops(
            jnp.broadcast_to(eos_ids, (batch, *eos_ids.shape[-1:])),
            jnp.broadcast_to(stop, (batch, *stop.shape[-2:])),
            jnp.broadcast_to(jnp.minimum(limits, self.size), (batch,)),
        )


def _put(
    reports: dict[str, jax.Array], new: dict[str, jax.Array], place: jax.Array
) -> dict[str, jax.Array]:
    """Writes one row's newest entries, unless `place` is past its end."""
    return jax.tree.map(lambda rows, row: rows.at[place].set(row, mode="drop"), reports, new)
