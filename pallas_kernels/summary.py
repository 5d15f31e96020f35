"""The one pass over the logits: each group of 128 tokens becomes its maximum and its mass.

A group's mass is the sum of `exp((logit - maximum) / temperature)` over its tokens.

Grid: a block for each tile of 64 groups of each row, so that even one row fills many SMs. Four
threads share a group, and reduce it with two shuffles. A block reads its tile once, and writes
4 or 8 bytes a group. A row's summary is padded with -inf to a multiple of 128 groups.

A tile that would hang over the end of an aligned row is moved back inside it. Any other row goes
through shared memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.ranking import GROUP, from_ordinal, to_ordinal
from jaxdecode.sampling.settings import SamplingSettings
from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.overlay import UNEDITED, Overlay
from pallas_kernels.sweep import as_slab, read_run
from pallas_kernels.tiles import THREADS, WORD, Ref

_GROUPS = 64
_SLAB = 32  # Groups that an edge copies at a time. Each turn is a trip to memory.
_TILE = _GROUPS * GROUP
_QUADS = plgpu.Layout.WGMMA_UPCAST_4X  # Eight consecutive elements a thread: 16-byte loads.


def summarise(
    x: jax.Array,
    *settings: jax.Array,
    scale: Callable[..., Any] | None = None,
    phase: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array, ...]:
    """The maxima of `x[rows, V >= 128]`, and with `scale` the masses too.

    Args:
      x: The rows.
      *settings: Arrays that `scale` and `phase` read, as `scale(row, *refs)`.
      scale: A mass is the sum of `exp((x - maximum) * scale)`. Without it, a NaN is the maximum
        of its group; with it, that group's maximum is +inf.
      phase: How far into a group the row starts, for a shard.
    """
    rows, width = x.shape
    height = pl.cdiv(width + (GROUP - 1 if phase else 0), GROUP * THREADS)
    moves_back = width % GROUP == 0 and width >= _TILE and not phase

    def summary(row: jax.Array, tile: jax.Array, flat: Ref, tiled: Ref, *refs: Ref) -> None:
        inputs, outputs, stage = refs[: len(settings)], refs[len(settings) : -1], refs[-1]
        start = tile * _TILE - (phase(row, *inputs) if phase else 0)

        def reduced(values: jax.Array) -> list[jax.Array]:
            values = values.astype(jnp.float32)
            return _weigh(values, scale(row, *inputs)) if scale else [_rank(values)]

        def write(results: list[jax.Array]) -> None:
            for output, result in zip(outputs, results, strict=True):
                output[row, pl.ds(tile * _GROUPS, _GROUPS)] = result

        def inner() -> None:
            # A tiled load assumes alignment, so go by way of shared memory.
            layout = plgpu.Layout.WG_STRIDED((_TILE,), vec_size=1)
            values = plgpu.load(flat.at[row, pl.ds(start, _TILE)], layout=layout)
            stage[...] = values.reshape(_GROUPS, GROUP)

        if moves_back:
            first = jnp.minimum(tile * _GROUPS, width // GROUP - _GROUPS)
            results = reduced(tiles.load(tiled.at[row, pl.ds(first, _GROUPS)], _QUADS))
            own = [output.at[row, pl.ds(tile * _GROUPS, _GROUPS)] for output in outputs]
            back = tile * _GROUPS - first
            lax.cond(
                back == 0, lambda: write(results), lambda: _write_moved(results, back, stage, own)
            )
            return
        edge = functools.partial(_stage_edge, flat.at[row], start, stage)
        if width < _TILE:
            edge()
        else:
            lax.cond((start >= 0) & (start + _TILE <= width), inner, edge)
        write(reduced(tiles.load(stage, _QUADS)))

    return tiles.launch(
        summary,
        (jax.ShapeDtypeStruct((rows, height * THREADS), jnp.float32),) * (2 if scale else 1),
        grid={"row": rows, "tile": 2 * height},
        scratch=[
            plgpu.SMEM(*((_GROUPS,), jnp.float32) if moves_back else ((_GROUPS, GROUP), x.dtype))
        ],
        approx_math=True,
    )(x, x.reshape(rows, -1, GROUP) if moves_back else x, *settings)


def summarise_for(x: jax.Array, settings: SamplingSettings) -> tuple[jax.Array, ...]:
    """The summary that the sampler needs."""
    temperature = jax.tree.leaves(settings.temperature)
    return summarise(x, *temperature, scale=None if settings.greedy else _scale)


def summarise_edited(
    x: jax.Array, overlay: Overlay, temperature: jax.Array | None, *, raw: bool
) -> list[Any]:
    """The maxima and masses of `x` under `overlay`, and if `raw` those of `x` alone at scale 1.

    A thread takes the 32 neighbours that a word of a bitmask covers, so a tile is 32 groups.
    """
    rows, width = x.shape
    groups, per_tile = pl.cdiv(width, GROUP), THREADS * WORD // GROUP
    padded = pl.cdiv(groups, THREADS) * THREADS

    def summary_edited(row: jax.Array, tile: jax.Array, x: Ref, inputs: Any, outputs: Any) -> None:
        overlay, temperature = inputs
        first = (tile * THREADS + tiles.lanes()) * WORD
        wanted, first = first < width, jnp.minimum(first, groups * GROUP - WORD)
        logits = read_run((x.at[row],), first, WORD)
        slab = as_slab(logits, first, x.shape[1], -wanted.astype(jnp.int32), UNEDITED)
        edited = overlay.of_row(row).along(first, first - slab.first, slab.values)
        views = (edited, _scale(row, *jax.tree.leaves(temperature))), (slab.values, 1.0)
        for (values, scale), refs in zip(views, outputs, strict=False):
            results = _weigh_runs(slab.masked(values, -jnp.inf), scale)
            for ref, result in zip(refs, results, strict=True):
                own = ref.at[row, pl.ds(tile * per_tile, per_tile)]
                threads.scatter(own, tiles.lanes() >> 2, result, tiles.lanes() & 3 == 0)

    summary = (jax.ShapeDtypeStruct((rows, padded), jnp.float32),) * 2
    grid = {"row": rows, "tile": padded // per_tile}
    return tiles.launch(summary_edited, [summary] * (1 + raw), grid)(x, (overlay, temperature))


def load_summary(ref: Ref, row: jax.Array, turn: jax.Array | int = 0) -> jax.Array:
    """One row's maxima or masses as a tile, with its columns rotated by `turn`."""
    shape = ref.shape[1] // THREADS, THREADS
    columns = tiles.down((tiles.lanes() + turn) & (THREADS - 1), shape[0])
    return threads.gather(ref.at[row], intrinsics.row_numbers(shape[0]) * THREADS + columns)


def of_shard(
    logits: jax.Array, scale: jax.Array, phase: jax.Array, *, shifted: bool
) -> tuple[jax.Array, ...]:
    """Maxima and masses as `[rows, groups]`."""
    width = logits.shape[1]
    parts = summarise(
        tiles.at_least_a_block(logits, -jnp.inf),
        scale,
        phase,
        scale=lambda row, scales, _: scales[row],
        phase=(lambda row, _, phases: phases[row]) if shifted else None,
    )
    groups = pl.cdiv(width + (GROUP - 1 if shifted else 0), GROUP)
    return tuple(part[:, :groups] for part in parts)


def _write_moved(results: list[jax.Array], back: jax.Array, stage: Ref, outputs: list[Ref]) -> None:
    """For a tile that was moved `back` so many groups, which another block writes."""
    places = tiles.lanes() + back
    for result, output, blank in zip(results, outputs, (-jnp.inf, 0.0), strict=False):
        stage[...] = result
        values = threads.gather(stage, jnp.minimum(places, _GROUPS - 1))
        values = jnp.where(places < _GROUPS, values, blank)
        threads.scatter(output, tiles.lanes(), values, where=tiles.lanes() < _GROUPS)


def _stage_edge(row: Ref, start: jax.Array, stage: Ref) -> None:
    """Copies a tile that hangs over an end of the row, with -inf for what lies outside.

    A group that hangs over is read through a window moved back inside the row. Its tokens land
    in other columns, which neither a maximum nor a sum minds.
    """
    [width] = row.shape
    stage[...] = jnp.full(stage.shape, -jnp.inf, stage.dtype)

    @pl.loop(0, tiles.steps(lax.clamp(0, width - start, _TILE), _SLAB * GROUP))
    def _(slab: jax.Array) -> None:
        first = start + slab * (_SLAB * GROUP)
        windows = [lax.clamp(0, first + i * GROUP, width - GROUP) for i in range(_SLAB)]
        values = tiles.stack([tiles.load_lanes(row, window) for window in windows])
        firsts = first + intrinsics.row_numbers(len(values)) * GROUP
        ids = jnp.clip(firsts, 0, width - GROUP) + tiles.down(tiles.lanes(), _SLAB)
        own = (ids >= firsts) & (ids < firsts + GROUP)
        stage[pl.ds(slab * _SLAB, _SLAB)] = jnp.where(own, values, -jnp.inf)


def _scale(row: jax.Array, temperature: Ref | None = None) -> jax.Array | float:
    own = None if temperature is None else tiles.own_row(temperature, row)[...]
    return SamplingSettings(temperature=own).scale()


def _rank(values: jax.Array) -> jax.Array:
    return from_ordinal(to_ordinal(values).max(1))


def _weigh(values: jax.Array, scale: jax.Array | float) -> list[jax.Array]:
    best = values.max(1)
    shift = lax.broadcast_in_dim(jnp.where(best == -jnp.inf, 0.0, best), values.shape, (0,))
    mass = jnp.exp2((values - plgpu.layout_cast(shift, _QUADS)) * (scale / math.log(2))).sum(1)
    # The maximum may drop a NaN, but the sum does not.
    return [jnp.where(mass == mass, best, jnp.inf), mass]


def _weigh_runs(values: jax.Array, scale: jax.Array | float) -> list[jax.Array]:
    """`_weigh`, where a column is a thread's run, and four neighbouring threads share a group."""

    def across(combine: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        for distance in (1, 2):
            x = combine(x, intrinsics.shuffle(x, distance))
        return x

    best = across(jnp.maximum, values.max(0))
    shift = tiles.down(jnp.where(best == -jnp.inf, 0.0, best), len(values))
    mass = across(jnp.add, intrinsics.exp2((values - shift) * (scale / math.log(2))).sum(0))
    return [jnp.where(mass == mass, best, jnp.inf), mass]
