"""The whole step in one call: the edits, the draw, its logprob, the top n and the survivors."""

import math
from collections.abc import Sequence
from typing import TypeVar, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks, never_empty
from jaxdecode.core.history import History
from jaxdecode.core.op import dispatch
from jaxdecode.core.rows import each_row
from jaxdecode.core.rule import Rule, checked_rules
from jaxdecode.core.settings import check_penalties, check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.penalties import check_bitmask, check_optional_bias, needed_edits
from jaxdecode.ops.sample import row_keys
from jaxdecode.ops.step.effects import any_has, by_row
from jaxdecode.ops.step.fused import NextToken, Reported, check_report, draw, with_bans_listed
from jaxdecode.ops.step.sequence import NEED_THE_ROW, draw_under
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import WHOLE, AxisName
from jaxdecode.xla.repeats import newest_first

T = TypeVar("T")

_HISTORIES = ("prompt_tokens", "output_tokens")


@suggests_keywords
def next_token(
    key: jax.Array,
    logits: ArrayLike,
    *,
    bitmask: ArrayLike | None = None,
    bias_ids: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    prompt_tokens: ArrayLike | None = None,
    output_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    rules: Sequence[Rule | None] | None = (),
    report: Reported = "filtered",
    top_n: int = 0,
    max_kept: int = 0,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> NextToken:
    """Edits the logits, draws a token from each row, and reports on the draw.

    The token is what `sample` gives for the same key after `apply_logit_bias`, `apply_penalties`
    and `apply_token_mask`, in that order. An argument that is left out adds nothing to the compiled
    program.

    Args:
      key: One PRNG key, or one per row, as in `sample`.
      logits: `[..., V]`.
      bitmask: int32 or uint32 `[..., W]`, as in `apply_token_mask`.
      bias_ids: int `[..., M]`, as in `apply_logit_bias`.
      bias: float `[..., M]`, or a scalar for all.
      prompt_tokens: int `[..., P]`, as in `apply_penalties`.
      output_tokens: int `[..., N]`, likewise.
      repetition: As in `apply_penalties`.
      frequency: As in `apply_penalties`.
      presence: As in `apply_penalties`.
      rules: `Rule`s, which act in their order, and see those two lists of tokens as the history.
        None may have `stops`. One that has `logits` or `keeps` gathers a split vocabulary.
      report: The distribution that `logprob` and the top n describe. `"filtered"` is the one drawn
        from. `"raw"` is the softmax of `logits`, before any edit or temperature. None computes
        neither. Static.
      top_n: How many of the likeliest tokens to report, from 0 to V. Static.
      max_kept: How many ids of the tokens that passed the filters to record in `kept`, so that a
        trainer can score the draw among the same tokens. A row with more can be scored too, but
        that reads all of its logits. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does. Ids and the
        bitmask cover the whole vocabulary, on every shard.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`.

    Returns:
      A `NextToken`.

    Example:
      >>> import jax, jaxdecode
      >>> result = jaxdecode.next_token(
      ...     jax.random.key(0), [9.0, 1.0, 2.0, 3.0], bitmask=[0b1110], bias_ids=[1], bias=99.0,
      ...     top_k=2, top_n=1, max_kept=3,
      ... )
      >>> result.token.tolist(), result.logprob.tolist(), result.kept.tolist()
      (1, 0.0, [1, 3, -1])
    """
    check = OpChecks("next_token")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    size = vocabulary_size(backend, logits)
    penalties = check_penalties(
        check, repetition=repetition, frequency=frequency, presence=presence
    )
    given = zip(_HISTORIES, (prompt_tokens, output_tokens), ("... P", "... N"), strict=True)
    histories = {name: check.ints(name, x, shape) for name, x, shape in given if x is not None}
    edits = Edits(
        None if bitmask is None else check_bitmask(check, bitmask, size),
        *check_optional_bias(check, bias_ids, bias),
        **histories,
    )
    settings, key = check_sampling(check, size, sampling), check.keys("key", key)
    asked = check_report(check, size, report, top_n, max_kept)
    own = checked_rules(check, rules, lacks=["stops"])
    return _next_token(key, logits, settings, edits, penalties, own, report=asked, backend=backend)


@dispatch
def _next_token(
    key: jax.Array,
    logits: jax.Array,
    settings: SamplingSettings,
    given: Edits,
    penalties: Penalties,
    rules: list[Rule],
    *,
    report: Report,
    backend: Backend,
) -> NextToken:
    keys, edits = row_keys(key, logits.shape[:-1]), needed_edits(given, penalties)
    if not rules:
        drawn = draw(keys, logits, settings, edits, penalties, report, backend)
        return with_bans_listed(drawn, logits, settings, edits, penalties, backend)
    histories = given.prompt_tokens, given.output_tokens
    tokens = [jnp.full(1, -1, jnp.int32) if ids is None else never_empty(ids) for ids in histories]
    batch, size = logits.shape[:-1], vocabulary_size(backend, logits)
    if backend.vocabulary != WHOLE and any_has(rules, *NEED_THE_ROW):
        [logits], backend = backend.vocabulary.concatenate(jnp.float32(logits)), backend.local

    def as_rows(tree: T, rank: int, axes: int | None = None) -> T:
        """With one axis for the batch, of size 1 in an array that all rows share."""

        def fold(x: jax.Array) -> jax.Array:
            core = x.shape[x.ndim - rank if axes is None else axes :]
            if math.prod(x.shape[: x.ndim - len(core)]) == 1:
                return x.reshape(1, *core)
            return jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)

        return jax.tree.map(fold, tree)

    (prompt, output), keys, logits, edits = as_rows((tokens, keys, logits, edits), 1)
    settings, penalties = as_rows((settings, penalties), 0)
    output, length = each_row(_compacted, jnp.broadcast_to(output, (len(logits), output.shape[1])))
    history = History(prompt, output, length, jnp.full((1, 1), -1, jnp.int32), size, _noise=keys)
    stacks = as_rows(by_row(rules), 0, axes=1)
    drawn = draw_under(stacks, history, keys, logits, settings, edits, penalties, report, backend)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), drawn)


def _compacted(output: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens and then -1, and their number."""
    return newest_first(output[::-1])[:-1], (output >= 0).sum(dtype=jnp.int32)
