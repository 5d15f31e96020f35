"""An automaton with a backend, as its methods and the loops walk it."""

import dataclasses
import functools

import jax

from jaxdecode.core.backend import Backend
from jaxdecode.core.op import Op
from jaxdecode.sampling.automaton import Place, Tables
from jaxdecode.xla import automaton as xla


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guide:
    """Its methods take checked arrays, whose batch axes broadcast."""

    tables: Tables
    vocab_size: int = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    def start(self, index: jax.Array) -> jax.Array:
        return _start(index, self.tables.starts)

    def allowed(
        self, states: jax.Array, eos_ids: jax.Array, kind: jax.Array | None = None
    ) -> jax.Array:
        """The bitmask of all the edges, or of those of one kind of `Edges`."""
        operands = states, eos_ids, kind, self.tables
        return _allowed(*operands, vocab_size=self.vocab_size, backend=self.backend)

    def follow(self, states: jax.Array, tokens: jax.Array) -> Place:
        operands = states, tokens, self.tables
        return _follow(*operands, vocab_size=self.vocab_size, backend=self.backend)

    def look_up(self, tokens: jax.Array, index: jax.Array, eos_ids: jax.Array) -> jax.Array:
        operands = tokens, self.start(index), eos_ids, self.tables
        return _look_up(*operands, vocab_size=self.vocab_size)


_op = functools.partial(Op, shares=True)
_start = _op("automaton_start", "index[] starts[n]", xla.start)
_look_up = _op("automaton_lookup", "tokens[N] states[] eos_ids[E] tables[n]", xla.look_up)
_follow = _op(
    "automaton_follow",
    "states[] tokens[] tables[n]",
    xla.follow,
    native="jaxdecode.native.ops:follow",
)
_allowed = _op(
    "automaton_allowed",
    "states[] eos_ids[E] kind[] tables[n]",
    xla.allowed,
    native="jaxdecode.native.ops:allowed",
)
