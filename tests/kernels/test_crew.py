"""Several warpgroups in a block: a crew's jobs, and the faults that the emulator must catch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

from jaxdecode.bench import compiled
from tests import KERNELS_SUPPORTED
from tests.ptx.launch import compile_kernel
from tests.ptx.memory import Fault

pytestmark = [pytest.mark.kernel, pytest.mark.compiler]
if KERNELS_SUPPORTED:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import threads, tiles
    from pallas_kernels.crew import Crew
    from pallas_kernels.lists import Lister

X = np.random.default_rng(0).integers(0, 1000, 512, np.int32)


def setUpModule():
    if reason := compiled.unavailable():
        pytest.skip(reason)


def run(body, size, *scratch):
    out = jax.ShapeDtypeStruct((size,), jnp.int32)
    kernel = compile_kernel(tiles.launch(body, out, {"block": 1}, scratch, warpgroups=4), X)
    return kernel([X], [out])[0][0]


def warpgroup():
    return lax.axis_index(tiles.WARPGROUP_AXIS)


def own_places():
    return tiles.lanes() + warpgroup() * 128


def relay(wait):
    """The first warpgroup stores, and the third loads, after each has called `wait`."""

    def body(_, x, out, stage):
        lanes = tiles.lanes()
        pl.when(warpgroup() == 0)(lambda: threads.scatter(stage, lanes, threads.gather(x, lanes)))
        wait()
        pl.when(warpgroup() == 2)(lambda: threads.scatter(out, lanes, threads.gather(stage, lanes)))

    return run(body, 128, plgpu.SMEM((128,), jnp.int32))


def pair_meets(first, number):
    pl.when((warpgroup() == first) | (warpgroup() == first + 1))(
        lambda: threads.wider_barrier(number, 256)
    )


class CrewTest(parameterized.TestCase):
    def test_jobs_get_the_leaders_scalars_and_answer_it(self):
        def body(_, x, out, mail, lister):
            crew = Crew(3, mail)

            def lead():
                whole = tiles.total(tiles.load_lanes(x, 0))
                half, is_odd = whole.astype(jnp.float32) / 2, whole & 1 == 1

                def count(team):
                    above = threads.gather(x, team.lanes()).astype(jnp.float32) * 64 > half
                    return lister.prefix_sum(above.astype(jnp.int32), team)[1]

                def write(team):
                    value = jnp.where(is_odd, -above, above)
                    threads.scatter(out, team.lanes(), team.lanes() + value)

                above = crew.run(count)
                crew.run(write)

            crew.lead(lead)

        whole = X[:128].sum()
        expected = np.arange(384) + (X[:384] * 128 > whole).sum() * (-1) ** whole
        np.testing.assert_array_equal(run(body, 384, Crew.scratch(), Lister.scratch()), expected)


class EmulatorTest(parameterized.TestCase):
    def test_a_warpgroups_own_barrier_does_not_hold_the_others(self):
        np.testing.assert_array_equal(relay(lambda: threads.wider_barrier(0, 512)), X[:128])
        with self.assertRaisesRegex(Fault, "race.*another warpgroup"):
            relay(threads.barrier)

    def test_order_passes_through_a_chain_of_barriers(self):
        got = relay(lambda: (pair_meets(0, 8), pair_meets(1, 9)))
        np.testing.assert_array_equal(got, X[:128])
        with self.assertRaisesRegex(Fault, "race.*another warpgroup"):
            relay(lambda: (pair_meets(1, 9), pair_meets(0, 8)))

    def test_teams_cannot_share_a_barrier(self):
        with self.assertRaisesRegex(Fault, "two teams share barrier 8"):
            relay(lambda: (pair_meets(0, 8), threads.wider_barrier(8, 512)))

    def test_a_barrier_that_one_misses(self):
        with self.assertRaisesRegex(Fault, "deadlock"):
            relay(lambda: pl.when(warpgroup() < 3)(lambda: threads.wider_barrier(0, 512)))

    def test_pallas_reductions_share_their_scratch(self):
        def body(_, x, out):
            whole = tiles.total(threads.gather(x, own_places()))
            threads.scatter(out, own_places(), tiles.fill(0) + whole)

        with self.assertRaisesRegex(Fault, "race.*another warpgroup"):
            run(body, 512)
