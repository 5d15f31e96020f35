"""A Python `top_k` of up to 256 compiles only the race, and changes no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import jaxdecode
from jaxdecode.bench import compiled
from tests.hard_rows import hard_rows
from tests.oracles import sampling
from tests.ptx.launch import emulated
from tests.util import IMPLEMENTATIONS, make_mesh

WIDTH, KEY = 8324, jax.random.key(0)
ROWS = np.float32([*hard_rows(WIDTH).values(), np.full(WIDTH, -np.inf), np.full(WIDTH, np.nan)])
EACH_ROW = {
    name: np.resize(np.float32(values), len(ROWS))
    for name, values in {
        "temperature": [1, 4, 0, 0.7],
        "top_p": [0.9, 1, 0.5],
        "min_p": [0, 0.02, 0, 1e-4, 0],
    }.items()
}
# The ends of both sizes of list, and each order of the filters.
CASES = {
    "one": (1, {"temperature": 2.0}),
    "usual": (64, EACH_ROW),
    "top_p_first": (65, EACH_ROW | {"top_p_first": True}),
    "min_p_first": (256, EACH_ROW | {"min_p_first": True}),
}


def step(logits, **options):
    drawn = jaxdecode.next_token(KEY, logits, report="filtered", top_n=3, max_kept=8, **options)
    return jaxdecode.sample(KEY, logits, **options), drawn


class PythonTopKTest(parameterized.TestCase):
    def check(self, case, implementation, logits=ROWS):
        k, settings = CASES[case]
        run = functools.partial(step, top_k=k, **settings, implementation=implementation)
        got, expected = jax.jit(run)(logits), step(ROWS, top_k=np.int32(k), **settings)
        for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
            near = 0 if ours.dtype == jnp.int32 else 1e-5
            np.testing.assert_allclose(ours, theirs, rtol=near, atol=near)
        np.testing.assert_array_equal(np.asarray(got[0])[-2:], -1)
        for row, token in zip(ROWS[:-2], np.asarray(got[0]), strict=False):
            row = np.where(abs(row) < np.finfo(np.float32).tiny, 0, np.float64(row))
            self.assertTrue(sampling.survivors(row, top_k=k)[token])

    @parameterized.named_parameters(
        (f"{case}_{name}", case, name) for case in CASES for name in IMPLEMENTATIONS
    )
    @pytest.mark.ci("top_p_first", "min_p_first")
    @pytest.mark.full("interpret", "min_p_first_xla")
    @pytest.mark.ci("usual_interpret")
    def test_it_acts_as_a_traced_one(self, case, implementation):
        self.check(case, implementation)

    @parameterized.named_parameters((case, case) for case in ("usual", "top_p_first"))
    @pytest.mark.ci("top_p_first")
    def test_on_a_split_vocabulary(self, case):
        with jax.set_mesh(make_mesh((4,), ("v",), (jax.sharding.AxisType.Explicit,))):
            self.check(case, "xla", jax.device_put(ROWS, P(None, "v")))

    @parameterized.parameters((50, False), (256, False), (257, True), (np.int32(50), True))
    def test_xla_needs_no_branch_or_loop(self, k, branches):
        def draw(logits):
            return jaxdecode.sample(KEY, logits, top_k=k, **EACH_ROW, implementation="xla")

        program = str(jax.make_jaxpr(draw)(ROWS))
        self.assertEqual("cond[" in program or "while[" in program, branches)

    @pytest.mark.kernel
    @pytest.mark.compiler
    @pytest.mark.ci
    def test_in_the_emulator(self):
        if reason := compiled.unavailable():
            self.skipTest(reason)
        with emulated() as log:
            self.check("usual", "interpret")
        self.assertNotEmpty(log)
