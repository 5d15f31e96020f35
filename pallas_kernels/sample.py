"""Sampling in two kernels: the summary, then a block per row that runs `sampling.sampler` on it.

The summary reads the logits once. The row's block reads its settings and key as the caller has
them, and makes its own random bits, so nothing is launched to prepare them. With top-k it reads up
to about k groups of 128 logits again. Otherwise it reads the group that it draws from. Only if the
summary cannot show that the token passes top-p does it read the groups that hold a better token.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling.ranking import Cut
from jaxdecode.sampling.row import Row
from jaxdecode.sampling.settings import SamplingSettings
from pallas_kernels import tiles
from pallas_kernels.crew import Crew
from pallas_kernels.row import KernelRow, own_key, own_scalars
from pallas_kernels.selector import Scratch, launch_selection
from pallas_kernels.summary import summarise_for
from pallas_kernels.tiles import Ref


def sample(logits: jax.Array, keys: noise.Key, settings: SamplingSettings) -> jax.Array:
    def select_token(
        row: Row, settings: SamplingSettings, index: jax.Array, keys: noise.Key
    ) -> jax.Array:
        return sampler.sample(row, settings, own_key(keys, index))

    weighted = settings.top_p is not None
    return _map_rows(select_token, jnp.int32, logits, settings, keys, weighted=weighted)


def cutoff(logits: jax.Array, settings: SamplingSettings) -> sampler.Cutoff:
    def select_cut(row: Row, settings: SamplingSettings, _: jax.Array) -> sampler.Cutoff:
        return sampler.cutoff(row, settings)

    dtypes: Any = jnp.float32, Cut._make([jnp.int32] * 2), jnp.float32
    return _map_rows(select_cut, sampler.Cutoff(*dtypes), logits, settings, weighted=True)


def _map_rows(
    function: Callable[..., Any],
    dtypes: Any,
    logits: jax.Array,
    settings: SamplingSettings,
    *others: Any,
    weighted: bool,
) -> Any:
    """Stores the scalars `function(row, settings, index, *others)` for each row.

    `weighted` says whether its selections need the masses of their cuts.
    """
    x = tiles.at_least_a_block(logits, -jnp.inf)
    summary = summarise_for(x, settings)

    def select(
        index: jax.Array, x: Ref, inputs: Any, outputs: Any, scratch: Scratch, crew: Crew
    ) -> None:
        summary, settings, others = inputs
        settings = own_scalars(settings, index)
        row = KernelRow(x, summary, index, scratch, crew, logits.shape[1], settings, weighted)
        results = function(row, settings, index, *others)
        for output, result in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
            output[index] = result

    select.__name__ = function.__name__
    out_type = jax.tree.map(lambda dtype: jax.ShapeDtypeStruct((len(x),), dtype), dtypes)
    kernel = launch_selection(select, out_type, {"row": len(x)}, summary[0].shape[1])
    return kernel(x, (summary, settings, others))
