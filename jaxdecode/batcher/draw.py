"""The second of a step's two programs: it draws from the logits, and advances the slots.

It reads only the first `width` tokens of each slot, and writes only the new ones. So its cost
follows what the requests hold, and not `max_len`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.automata.guide import Guide
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.batcher import drafts
from jaxdecode.batcher.program import Forward, StepConfig
from jaxdecode.batcher.rules import Level, narrowed
from jaxdecode.batcher.slots import Array, SlotProgress, SlotRules, Slots, whole, window
from jaxdecode.loops.step import DrawOptions, Output, Texts, step
from jaxdecode.loops.stopping import Finish, Stops
from jaxdecode.loops.text_stops import spell
from jaxdecode.ops.step.fused import NextToken
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.edits import Penalties
from jaxdecode.scoring.result import Score


class Constrained(NamedTuple):
    """What limits the slots' tokens, from `Level.KEYWORDS` up."""

    rules: SlotRules
    bitmask: Array
    guide: Guide | None = None
    vocabulary: Vocabulary | None = None


class SlotResults(NamedTuple):
    """What a step did for each slot. Its new tokens are `counts` draws from `first` on."""

    seq_lens: Array  # With the drafts.
    first: Array
    counts: Array
    finish: Array  # After the last of them.
    stop_index: Array  # Likewise.
    trusted: Array  # Whether its next draft is worth a wider step.


class StepOutput(NamedTuple):
    """What the host reads after a step. Each array is a transfer, so it has few."""

    numbers: Array  # The fields of `SlotResults` and then the tokens, end to end.
    reported: dict[str, Array]  # The other fields of `NextToken` that the batcher reports.
    prompts: Score | None = None  # [T], if a prompt is being scored.

    @classmethod
    def of(cls, results: SlotResults, drawn: NextToken) -> "StepOutput":
        reported = {name: x for name, x in vars(drawn).items() if x is not None}
        numbers = [jnp.int32(x) for x in (*results, reported.pop("token"))]
        return cls(jnp.concatenate(numbers), reported)

    def unpacked(self, slots: int) -> tuple[Array, dict[str, Array]]:
        """`SlotResults` as `[fields, slots]`, and the fields of `NextToken`."""
        end = len(SlotResults._fields) * slots
        return self.numbers[:end].reshape(-1, slots), {"token": self.numbers[end:], **self.reported}


def draw(
    config: StepConfig,
    form: tuple[Level, int],
    ran: Forward,
    slots: Slots,
    progress: SlotProgress,
    limited: Constrained | None,
) -> tuple[SlotProgress, StepOutput]:
    """`form` is a level and a width. Above `Level.NONE`, every request must fit that width."""
    (level, width), (planned, waited, asked) = form, ran.plan
    samples = asked > 0
    if level is Level.NONE:
        seen = slots._replace(penalties=Penalties(), stop=slots.stop[:, :0])
    else:
        seen = slots._replace(prompt=window(slots.prompt, slots.prompt_len, width))
    if limited is not None:
        limited = limited._replace(rules=narrowed(limited.rules, width))
    guide, vocabulary = (limited.guide, limited.vocabulary) if limited else (None, None)
    states = None if guide is None else progress.state
    tails = None if vocabulary is None else progress.tail

    if ran.draft is None:
        draws = drafts.Draws.one_each(samples, progress)
        tokens = window(progress.output, progress.output_len, width) if level else progress.output
        before = Output(tokens, progress.output_len, _finish(samples), states, tails)
        output, drawn = _draw(config, ran.logits, seen, limited, before)
        first, counts = jnp.arange(len(asked), dtype=jnp.int32), asked
    else:
        guessed = progress._replace(draft=ran.draft)
        draws = drafts.Draws.of(asked, progress, config.max_draws)
        if limited is not None:
            limited = Constrained(*draws.of_owners(limited[:2]), guide, vocabulary)
        if guide is not None:
            states = draws.walked(guessed, lambda *x: guide.follow(*x).state, progress.state)
        if vocabulary is not None:
            tails = draws.walked(guessed, lambda *x: spell(*x, vocabulary), progress.tail)
        finish = _finish(draws.slots >= 0)
        before = Output(draws.outputs(guessed, width), draws.lengths, finish, states, tails)
        output, drawn = _draw(config, ran.logits, draws.of_owners(seen), limited, before)
        first, counts = draws.first, draws.kept(ran.draft, drawn.token, output.finish)
        output = jax.tree.map(lambda x: x[first + counts - 1], output)

    tokens = draws.appended(progress, drawn.token) if level else output.tokens
    progress = _advance(config, progress, planned, output, counts)
    progress, trusted = progress._replace(output=tokens, waited=waited), jnp.zeros_like(samples)
    if progress.draft is not None:
        firsts = jnp.where(samples, drawn.token[first], -1)
        draft = drafts.propose(slots, progress, firsts, config.vocab_size, width)
        progress = progress._replace(draft=draft)
        trusted = drafts.trusted(slots, progress)
    seq_lens = planned + jnp.maximum(asked - 1, 0)
    results = SlotResults(seq_lens, first, counts, output.finish, output.stop_index, trusted)
    return whole((progress, StepOutput.of(results, drawn)), slots.limit)


def _finish(draws: jax.Array) -> jax.Array:
    """A row that does not draw sits the step out, as a finished row does."""
    return jnp.where(draws, jnp.int32(Finish.RUNNING.value), Finish.LENGTH.value)


def _draw(
    config: StepConfig, logits: jax.Array, slots: Slots, limited: Constrained | None, before: Output
) -> tuple[Output, NextToken]:
    """Draws the token that follows `before`. Every argument has a row for each row of `logits`."""
    sampling = slots.sampling
    if logits.shape[1] > config.vocab_size:
        assert sampling.top_k is not None
        top_k = jnp.where(sampling.top_k < config.vocab_size, sampling.top_k, 0)
        sampling = dataclasses.replace(sampling, top_k=top_k)
    rules, bitmask, guide, vocabulary = limited or ((), None, None, None)
    # A request that only scores its prompt ends with no draw.
    finish = jnp.where(slots.limit > 0, before.finish, Finish.LENGTH.value)
    before = before._replace(finish=finish, stop_index=jnp.full_like(finish, -1))
    ruleset = RuleSet(rules, slots.penalties, slots.prompt, config.vocab_size, slots.prompt_len)
    output, drawn, _ = step(
        jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key_data), before.lengths),
        logits,
        before,
        DrawOptions(sampling, ruleset, guide, None, config.report, config.backend),
        Stops(slots.eos_ids, slots.stop, slots.limit),
        bitmask=bitmask,
        texts=None if vocabulary is None else Texts(slots.texts, vocabulary),
        replicate=True,  # The slots are whole on every device, however the head splits its rows.
    )
    return output, drawn


def _advance(
    config: StepConfig,
    progress: SlotProgress,
    planned: jax.Array,
    output: Output,
    counts: jax.Array,
) -> SlotProgress:
    """Counts each slot's `counts` new tokens, and frees the slots that they finish."""
    drew = counts > 0
    running = progress.running & ~(drew & (output.finish != Finish.RUNNING.value))
    # The cache past a rejected draft is written again.
    past_len = progress.past_len + planned + jnp.maximum(counts - 1, 0)
    if output.states is not None:
        progress = progress._replace(state=jnp.where(drew, output.states, progress.state))
    if output.tails is not None:
        progress = progress._replace(tail=jnp.where(drew[:, None], output.tails, progress.tail))
    return progress._replace(
        running=running,
        output_len=jnp.where(drew, output.lengths, progress.output_len),
        past_len=jnp.where(running | config.keeps_prefixes, past_len, 0),
    )
