"""Loads and stores that differ by thread: the real ones, emulated, and the interpreter's twins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode.bench import compiled
from tests import KERNELS_SUPPORTED
from tests.ptx.launch import compile_kernel
from tests.ptx.memory import Fault

pytestmark = [pytest.mark.kernel, pytest.mark.quick]
if KERNELS_SUPPORTED:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import inline, intrinsics, threads, tiles

RNG = np.random.default_rng(0)
VALUES = RNG.integers(-(2**31), 2**31, 512, np.int32)
SHUFFLED = RNG.permutation(128).astype(np.int32)


def load(ref):
    return tiles.load_lanes(ref, 0)


def shared(*shape):
    return plgpu.SMEM(shape, jnp.int32)


def sum_of_run(_, x, starts, out):
    run = threads.gather_run(x, load(starts), length=8, step=4)
    out[...] = (run * (intrinsics.row_numbers(len(run)) + 1)).sum(0)


def permute(_, x, index, out, stage, *, barrier=True):
    threads.scatter(stage, load(index), load(x))
    if barrier:
        threads.barrier()
    threads.scatter(out, tiles.lanes(), threads.gather(stage, tiles.lanes()))


class Cases:
    """`run_block(body, *inputs)` runs one block, whose output is 128 int32s."""

    def test_gather(self):
        def body(_, x, index, out):
            out[...] = threads.gather(x, load(index))

        index = RNG.integers(0, 512, 128, np.int32)
        np.testing.assert_array_equal(self.run_block(body, VALUES, index), VALUES[index])

    def test_gather_run(self):
        starts = RNG.integers(0, 127, 128, np.int32) * 4
        expected = VALUES[starts[:, None] + np.arange(8)] @ np.arange(1, 9, dtype=np.int32)
        np.testing.assert_array_equal(self.run_block(sum_of_run, VALUES, starts), expected)

    def test_scatter(self):
        got = self.run_block(permute, VALUES, SHUFFLED, scratch=[shared(128)])
        np.testing.assert_array_equal(got[SHUFFLED], VALUES[:128])

    def test_scatter_bits_drops_what_falls_outside(self):
        def body(_, words, starts, out, stage):
            threads.scatter_bits(stage, load(starts), load(words), tiles.lanes() * 32)
            threads.barrier()
            out[...] = load(stage)

        words = VALUES[:128] & VALUES[128:256] & VALUES[256:384] & VALUES[384:]
        words[[15, 16]] = -1, 0
        counts = np.bitwise_count(words.view(np.uint32))
        starts = np.int32(counts.cumsum() - counts) - 20
        ids = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
        got = self.run_block(body, words, starts, scratch=[shared(128)])
        np.testing.assert_array_equal(got, ids[20:148])

    def test_scatter_add(self):
        def body(_, x, out, bins):
            bins[...] = jnp.zeros(bins.shape, jnp.int32)
            threads.scatter_add(bins, 1, load(x) & 7, load(x) >> 8)
            threads.barrier()
            out[...] = load(bins.at[1]) - load(bins.at[0])

        x = VALUES[:128]
        expected = np.bincount(x & 7, x >> 8, minlength=128)
        np.testing.assert_array_equal(self.run_block(body, x, scratch=[shared(2, 128)]), expected)

    def test_set_bits(self):
        def body(_, x, out, words):
            threads.scatter(words, tiles.lanes(), tiles.fill(1))
            threads.barrier()
            threads.set_bits(words, load(x) & 255, where=load(x) > 0)
            threads.barrier()
            out[...] = load(words)

        x, got = VALUES[:128], self.run_block(body, VALUES, scratch=[shared(128)])
        bits = np.flatnonzero(np.unpackbits(got.view(np.uint8), bitorder="little"))
        np.testing.assert_array_equal(bits, np.union1d(x[x > 0] & 255, 32 * np.arange(128)))

    def test_shuffle_and_population_count(self):
        def body(_, x, out):
            out[...] = intrinsics.population_count(intrinsics.shuffle(load(x), 5))

        expected = np.bitwise_count(VALUES.view(np.uint32))[np.arange(128) ^ 5]
        np.testing.assert_array_equal(self.run_block(body, VALUES), expected)

    def launch(self, body, scratch):
        return tiles.launch(body, jax.ShapeDtypeStruct((128,), jnp.int32), {"block": 1}, scratch)


class InterpretedTest(Cases, parameterized.TestCase):
    def run_block(self, body, *inputs, scratch=()):
        with inline.interpreted():
            return np.asarray(jax.jit(self.launch(body, scratch))(*inputs))


@pytest.mark.compiler
class EmulatedTest(Cases, parameterized.TestCase):
    def run_block(self, body, *inputs, scratch=()):
        if reason := compiled.unavailable():
            self.skipTest(reason)
        kernel = compile_kernel(self.launch(body, scratch), *inputs)
        return kernel(inputs, [np.empty(128, np.int32)])[0][0]

    @parameterized.parameters((2, "misaligned 16-byte"), (508, "out of b"), (-4, "out of b"))
    def test_a_bad_load_is_caught(self, start, message):
        with self.assertRaisesRegex(Fault, message):
            self.run_block(sum_of_run, VALUES, np.int32([0] * 127 + [start]))

    def test_a_store_out_of_bounds_is_caught(self):
        with self.assertRaisesRegex(Fault, "out of bounds.*shared memory"):
            self.run_block(permute, VALUES, SHUFFLED + 4096, scratch=[shared(128)])

    def test_a_missing_barrier_is_caught(self):
        def body(*refs):
            permute(*refs, barrier=False)

        with self.assertRaisesRegex(Fault, "no barrier"):
            self.run_block(body, VALUES, SHUFFLED, scratch=[shared(128)])
