"""Where a chunk of a prompt may end: the rule behind `split_fuse` and `schedule_step`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import INT32_MAX


class Items(NamedTuple):
    """The items of one prompt in order, then at least one entry of `INT32_MAX` as padding."""

    starts: jax.Array
    ends: jax.Array

    def begun(self, position: jax.Array) -> jax.Array:
        """How many items start before `position`."""
        return jnp.searchsorted(self.starts, position, method="scan_unrolled").astype(jnp.int32)

    def ended(self, position: jax.Array) -> jax.Array:
        """How many items end by `position`, which is also the index of the first that does not."""
        count = jnp.searchsorted(self.ends, position, side="right", method="scan_unrolled")
        return jnp.minimum(count, self.ends.size - 1)


def gather_items(seq_len: jax.Array, starts: jax.Array, lens: jax.Array) -> tuple[Items, jax.Array]:
    """Drops the items of length 0, and says whether the rest lie in order within the prompt."""
    real = lens != 0
    size = lens.size + 1
    place = jnp.where(real, jnp.cumsum(real, dtype=jnp.int32) - 1, size)
    padding = jnp.full_like(lens, INT32_MAX, shape=size)
    items = Items(*(padding.at[place].set(x, mode="drop") for x in (starts, starts + lens)))
    within = (starts >= 0) & (lens > 0) & (lens <= seq_len - starts)
    in_order = items.ends[:-1] <= items.starts[1:]
    return items, (seq_len >= 0) & (within | ~real).all() & in_order.all()


def cut(
    items: Items, seq_len: jax.Array, position: jax.Array, budget: jax.Array | int, policy: str
) -> jax.Array:
    """The end of the chunk that starts at `position`. It is `position` if nothing fits."""
    end = position + jnp.minimum(budget, seq_len - position)
    if policy == "split":
        return end
    item = items.ended(end)
    moved = jnp.maximum(items.starts[item], position) if policy == "shrink" else items.ends[item]
    return jnp.where(items.starts[item] < end, moved, end)
