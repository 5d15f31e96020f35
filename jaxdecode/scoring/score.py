"""Logprobs and entropy from hidden states, without storing the logits."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxdecode.core import custom_vmap, launch
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import check_axis, on_each_shard, row_specs, vocabulary_size
from jaxdecode.ops.penalties import check_bitmask
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import WHOLE, AxisName, VocabularySplit, vary
from jaxdecode.scoring.chunked_score import Plan, Rows, Scores, score_rows
from jaxdecode.scoring.head import Head
from jaxdecode.scoring.logprobs import as_given, check_tokens
from jaxdecode.scoring.replay import check_kept

# A chunk of D / 2 rows takes half the memory of the head's gradient. Below this range the loop
# waits on the head's bytes, and above it nothing is gained.
_CHUNKS = 256, 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Score:
    """The result of `score`.

    Attributes:
      logprob: float32, with a value for each token. It is 0 for -1.
      entropy: float32 `[...]`, in nats. It is 0 for a row whose every token is -1.
    """

    logprob: jax.Array
    entropy: jax.Array


@suggests_keywords
def score(
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    *,
    head_bias: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    kept: ArrayLike | None = None,
    chunk: int | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> Score:
    """What `logprobs` and `entropy` give for the logits `hidden @ head`, a chunk of rows at a time.

    The logits are summed in float32, biased, capped and then masked. Reverse-mode gradients reach
    `hidden`, `head`, `head_bias`, `soft_cap` and `temperature`. The head's is summed in float32.
    It has no forward mode and no second derivatives.

    Args:
      hidden: `[..., D]`. A row whose token is -1 or -100 is skipped, and may hold anything.
      head: `[D, V]`.
      tokens: `[...]`, one id per row. For N ids a row, pass `hidden[..., None, :]` and
        `tokens[..., N]`.
      head_bias: `[V]`, added to the logits.
      soft_cap: Positive. The logits become `soft_cap * tanh(logits / soft_cap)`, but -inf stays.
      bitmask: int32 or uint32 `[..., W]`, as in `apply_token_mask`.
      kept: int `[..., K]`, the survivors to replay, as in `logprobs`. A row that lists few of them
        multiplies only those columns of the head.
      chunk: How many rows have logits at one time, on each device. The default is D / 2, but from
        256 to 2,048. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary of `head` and `head_bias`, if
        one does. Ids and the bitmask cover the whole vocabulary, on every shard.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`, for the cut.
      **sampling: The settings of `sample`. With `kept`, only `temperature`.

    Returns:
      A `Score`. As in `logprobs`, a bad row or an id outside the vocabulary gets NaN, with zero
      gradient.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> hidden, head = jnp.ones((2, 4)), jnp.zeros((4, 8))
      >>> result = jaxdecode.score(hidden, head, [3, -1], kept=[3, 5])
      >>> jnp.exp(result.logprob).tolist(), jnp.exp(result.entropy).tolist()
      ([0.5, 1.0], [2.0, 1.0])
    """
    check = Checks("score")
    hidden, head = check.floats("hidden", hidden, "... D"), check.logits("head", head, "D V")
    backend = Backend.resolve(check, implementation, hidden, axis_name)
    size = vocabulary_size(backend, head)
    tokens, settings = check_tokens(check, tokens), check_sampling(check, size, sampling)
    operands = _Operands(
        hidden,
        tokens,
        check_kept(check, kept, settings, tokens),
        None if bitmask is None else check_bitmask(check, bitmask, size),
        None if soft_cap is None else check.positive("soft_cap", soft_cap),
        settings,
    )
    bias = None if head_bias is None else check.floats("head_bias", head_bias, "V")
    check_axis("score", axis_name, head, *jax.tree.leaves(operands))
    if chunk is None:
        chunk = min(max(len(head) // 2, _CHUNKS[0]), _CHUNKS[1])
    # The products are traced again by `vmap` and `grad`, which may be outside the caller's setting.
    precision = jax.config.values["jax_default_matmul_precision"]
    plan = Plan(check.static_int("chunk", chunk, low=1), backend, precision)
    leaves, tree = jax.tree.flatten((operands, head, bias))
    logprob, entropy = custom_vmap.call(_Call(plan, tree), *leaves)
    return Score(as_given(logprob), entropy)


class _Operands(NamedTuple):
    """Those that have batch axes, which broadcast."""

    hidden: jax.Array  # [..., D]
    tokens: jax.Array  # [..., N]
    kept: jax.Array | None  # [..., K]
    bitmask: jax.Array | None  # [..., W]
    soft_cap: jax.Array | None  # [...]
    settings: SamplingSettings  # [...]

    @property
    def ranks(self) -> list[int]:
        """For each leaf, how many of its last axes belong to one row."""
        lists = jax.tree.leaves((self.hidden, self.tokens, self.kept, self.bitmask))
        return [1] * len(lists) + [0] * len(jax.tree.leaves((self.soft_cap, self.settings)))

    @property
    def batch(self) -> tuple[int, ...]:
        pairs = zip(jax.tree.leaves(self), self.ranks, strict=True)
        return jnp.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))


@dataclasses.dataclass(frozen=True)
class _Call:
    """A function of the leaves of the operands, the head and its bias."""

    plan: Plan
    tree: launch.Tree

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        return list(_on_mesh(self.plan, *self.tree.unflatten(leaves)))

    def mapped(self, is_mapped: Sequence[bool], *leaves: jax.Array) -> Sequence[jax.Array]:
        """The new axis joins the rows, unless each index has a head of its own."""
        operands: _Operands = self.tree.unflatten(leaves)[0]
        ranks = operands.ranks
        if any(is_mapped[len(ranks) :]):
            return jax.vmap(self, tuple(0 if m else None for m in is_mapped))(*leaves)
        batch_rank = operands.hidden.ndim - 1 - is_mapped[0]
        aligned = list(leaves[: len(ranks)])
        for i, rank in enumerate(ranks):
            if is_mapped[i]:  # It may lack some batch axes, which go after the new one.
                missing = 1 + batch_rank + rank - leaves[i].ndim
                aligned[i] = lax.expand_dims(leaves[i], range(1, 1 + missing))
        if not is_mapped[0]:
            aligned[0] = aligned[0][None]
        return custom_vmap.call(self, *aligned, *leaves[len(ranks) :])


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(plan: Plan, operands: _Operands, head: jax.Array, bias: jax.Array | None) -> Scores:
    """On an Explicit mesh, each device scores its own rows with its own part of the vocabulary."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((operands, head, bias))]
    split = [s for s in shardings if any(axis is not None for axis in s.spec)]
    if not split:
        return _on_device(plan, operands, head, bias)
    axis_name = None
    if plan.backend.vocabulary == WHOLE:
        axis_name = jax.typeof(head).sharding.spec[1]
        backend = dataclasses.replace(plan.backend, vocabulary=VocabularySplit(axis_name))
        plan = dataclasses.replace(plan, backend=backend)
    leaves, tree = jax.tree.flatten(operands)
    rows, specs = row_specs(leaves, operands.ranks, taken=axis_name)
    of_bias = None if bias is None else PartitionSpec(axis_name)
    in_specs = jax.tree.unflatten(tree, specs), PartitionSpec(None, axis_name), of_bias
    local = functools.partial(_on_device, plan)
    return on_each_shard(local, split[0].mesh, in_specs, PartitionSpec(*rows))(operands, head, bias)


def _on_device(plan: Plan, operands: _Operands, head: jax.Array, bias: jax.Array | None) -> Scores:
    batch, tokens, bitmask = operands.batch, operands.tokens, operands.bitmask
    axes = plan.backend.vocabulary.row_axes(*jax.tree.leaves((operands, head, bias)))

    def each_row(tree: launch.Tree, rank: int) -> launch.Tree:
        def spread(x: jax.Array) -> jax.Array:
            return launch.fold(jnp.broadcast_to(x, batch + x.shape[x.ndim - rank :]), len(batch))

        return vary(jax.tree.map(spread, tree), axes)

    mask_index = None
    if bitmask is not None:  # Broadcast, it could take gigabytes.
        mask_index = jnp.arange(math.prod(bitmask.shape[:-1])).reshape(bitmask.shape[:-1])
        bitmask = launch.fold(bitmask, bitmask.ndim - 1)
    rows = Rows(
        *each_row((operands.hidden, tokens, operands.kept), 1),
        *each_row((mask_index, operands.soft_cap, operands.settings), 0),
    )
    logprob, entropy = score_rows(plan, rows, Head(head.T, bias), bitmask)
    return logprob.reshape(*batch, tokens.shape[-1]), entropy.reshape(batch)
