"""Top-k in two launches: the summary, then a block per row that selects from it.

The logits are read once. Selection reads the summary, and about k groups of 128 again.
"""

import jax
import jax.numpy as jnp

from pallas_kernels import tiles
from pallas_kernels.portable.ranking import INF_KEY, largest
from pallas_kernels.selector import Scratch, Selector
from pallas_kernels.summary import summarise
from pallas_kernels.tiles import Ref


def top_k(x: jax.Array, *, k: int) -> tuple[jax.Array, jax.Array]:
    rows = x.shape[0]
    x = tiles.at_least_a_block(x, -jnp.inf)  # Padding loses every tie, by its id.

    def select_top_k(
        row: jax.Array, x: Ref, maxima: Ref, values: Ref, indices: Ref, scratch: Scratch
    ) -> None:
        def write(rank: jax.Array, index: jax.Array, value: jax.Array) -> None:
            values[row, rank] = value.astype(values.dtype)
            indices[row, rank] = index

        selector = Selector(x, maxima, scratch, row)
        top = largest(selector.heads(0)[0])
        selector.emit(k, selector.shortlist(k, top, floor=-INF_KEY), write)

    out_type = jax.ShapeDtypeStruct((rows, k), x.dtype), jax.ShapeDtypeStruct((rows, k), jnp.int32)
    return tiles.launch(select_top_k, out_type, {"row": rows}, [Scratch.of(k)])(x, *summarise(x))
