"""Shares a block's sweeps among more warpgroups, since one leaves most of an SM's arithmetic idle.

The first warpgroup leads: it runs the kernel as if it were alone. The others wait at a barrier. For
a sweep, the leader writes a job's bit and scalars to shared memory, and waits while they run it:

    leader    ... post | wait ................ | read the result ...  post 0 |
    workers       wait | read, sweep, answer   | wait                        | end

So only the leader uses Pallas's reductions across warps, which keep their partial sums in one
buffer for the whole block. **A job must not call them**: it has `Lister` instead.

With no workers, and in the interpreter, the leader runs each job itself, as a team of one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import inline, threads, tiles
from pallas_kernels.tiles import THREADS, Index, Ref

T = TypeVar("T", bound=jax.Array | None)

# With the leader that is 512 threads, which may have 128 registers each.
_WORKERS = 3
# The leader holds a row's summary in registers. Past this many groups it needs more than 128.
_MOST_GROUPS = 2176
# Mosaic GPU numbers each warpgroup's own barrier from 1.
_BLOCK_BARRIER, _TEAM_BARRIER = 0, 8
_MAIL = 32  # Words: a job's bit, its result, and its scalars.
_JOB, _RESULT, _SCALARS = range(3)


class Team(NamedTuple):
    """The warpgroups that run a job, as one of them sees it."""

    size: int = 1
    member: Index = 0

    @property
    def threads(self) -> int:
        return self.size * THREADS

    def lanes(self) -> jax.Array:
        """Each thread's number in the team."""
        return tiles.lanes() + self.member * THREADS

    def barrier(self) -> None:
        if self.size == 1:
            threads.barrier()
        else:
            threads.wider_barrier(_TEAM_BARRIER, self.threads)


ALONE = Team()


def workers_for(groups: int) -> int:
    """How many warpgroups help a block that selects from rows of so many `groups`."""
    return 0 if inline.interpreting.value or groups > _MOST_GROUPS else _WORKERS


class Crew:
    """A block's warpgroups, while its kernel is traced."""

    def __init__(self, workers: int, mail: Ref) -> None:
        self.workers, self._mail = workers, mail
        self._jobs: list[Any] = []

    @staticmethod
    def scratch() -> Any:
        return plgpu.SMEM((_MAIL,), jnp.int32)

    def lead(self, kernel: Callable[[], None]) -> None:
        """Runs `kernel` on the leader, and the jobs that it posts on the workers."""
        if not self.workers:
            return kernel()

        def leader() -> None:
            kernel()
            self._post(0, [])

        warpgroup = lax.axis_index(tiles.WARPGROUP_AXIS)
        pl.when(warpgroup == 0)(leader)
        pl.when(warpgroup > 0)(lambda: self._serve(warpgroup - 1))

    def run(self, job: Callable[[Team], T]) -> T:
        """Runs a job, between two barriers. It may close over refs and scalars, but no vector.

        Its result is None, or an int32 that is the same in all the team's threads.
        """
        if not self.workers:
            threads.barrier()
            result = job(ALONE)
            threads.barrier()
            return result
        traced, result = jax.make_jaxpr(
            lambda member: job(Team(self.workers, member)), return_shape=True
        )(jnp.int32(0))
        self._jobs.append(traced)
        self._post(1 << len(self._jobs), [x for x in traced.consts if not _is_ref(x)])
        self._meet()
        return jax.tree.map(lambda _: self._mail[_RESULT], result)

    def _post(self, bit: int, scalars: list[jax.Array]) -> None:
        assert _SCALARS + len(scalars) <= _MAIL and not any(x.ndim for x in scalars)
        for place, value in [(_JOB, jnp.int32(bit)), *enumerate(scalars, _SCALARS)]:
            self._write(place, _as_word(value))
        self._meet()

    def _serve(self, member: jax.Array) -> None:
        def next_job() -> jax.Array:
            self._meet()
            return self._mail[_JOB]

        def run_job(bit: jax.Array) -> jax.Array:
            # A bit for each job, since a chain of equalities becomes a jump through a table.
            for own, traced in enumerate(self._jobs, 1):
                pl.when(bit >> own & 1 == 1)(functools.partial(self._work, traced, member))
            self._meet()
            return next_job()

        lax.while_loop(lambda bit: bit > 0, run_job, next_job())

    def _work(self, traced: Any, member: jax.Array) -> None:
        places = iter(range(_SCALARS, _MAIL))
        consts = [
            x if _is_ref(x) else _from_word(self._mail[next(places)], x.dtype)
            for x in traced.consts
        ]
        for result in jax.core.eval_jaxpr(traced.jaxpr, consts, member):
            pl.when(member == 0)(functools.partial(self._write, _RESULT, result))

    def _write(self, place: int, word: jax.Array) -> None:
        threads.scatter(self._mail, tiles.fill(place), tiles.fill(0) + word)

    def _meet(self) -> None:
        threads.wider_barrier(_BLOCK_BARRIER, (1 + self.workers) * THREADS)


def _is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _as_word(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32) if x.dtype == jnp.float32 else jnp.int32(x)


def _from_word(word: jax.Array, dtype: Any) -> jax.Array:
    if dtype == jnp.float32:
        return lax.bitcast_convert_type(word, dtype)
    return word != 0 if dtype == jnp.bool_ else word.astype(dtype)
