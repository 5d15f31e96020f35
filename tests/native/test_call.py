"""How the native call meets JAX: export, meshes, threads and malformed calls."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

import jaxdecode
from jaxdecode.native.custom_call import custom_call
from tests.step_cases import assert_same_step, random_case
from tests.util import awkward_logits, make_mesh

pytestmark = [pytest.mark.native, pytest.mark.quick]

X = awkward_logits(0, 8, 300)
OPS = {
    "sample": lambda x: jaxdecode.sample(jax.random.key(0), x, top_k=5, top_p=0.9),
    "next_token": lambda x: jaxdecode.next_token(
        jax.random.key(0), x, **random_case(0, 1, 300)[2], top_n=2
    ),
    "kept": lambda x: jaxdecode.next_token(jax.random.key(0), x, top_p=0.9, max_kept=3),
    "logprobs": lambda x: jaxdecode.logprobs(x, 0, top_p=0.9),
    "top_k": lambda x: jaxdecode.top_k(x, 3),
    "beam_top_k": lambda x: jaxdecode.beam_top_k(x.reshape(8, 2, -1), [0.0, -1.0], 3),
    "min_p_filter": lambda x: jaxdecode.min_p_filter(x, 0.5),
}


class CallTest(parameterized.TestCase):
    @parameterized.parameters(list(OPS))
    def test_auto_calls_it_on_each_devices_own_rows(self, name):
        mesh = make_mesh((4,), ("rows",), (AxisType.Auto,))
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
        program = jax.jit(OPS[name]).lower(x).compile()
        self.assertIn('custom_call_target="jaxdecode_', program.as_text())
        self.assertNotRegex(program.as_text(), "all-gather|all-reduce|all-to-all")
        got = program(x)
        self.assertEqual({y.sharding.spec[0] for y in jax.tree.leaves(got)}, {"rows"})
        assert_same_step(got, OPS[name](X))

    @parameterized.parameters(True, False)
    def test_an_exported_program_holds_plain_jax(self, runs_first):
        step = jax.jit(lambda x: jaxdecode.top_k(x, 3 + runs_first, implementation="native"))
        if runs_first:
            step(X)
        exported = jax.export.export(step)(X)
        self.assertNotIn("@jaxdecode_", exported.mlir_module())
        self.assertIn("@jaxdecode_top_k", step.lower(X).as_text())
        assert_same_step(jax.export.deserialize(exported.serialize()).call(X), step(X))

    def test_another_platform_gets_plain_jax(self):
        lowered = jax.jit(OPS["top_k"]).trace(X).lower(lowering_platforms=("tpu",))
        self.assertNotIn("@jaxdecode_", lowered.as_text())

    def test_without_jit(self):
        with jax.disable_jit():
            got = OPS["sample"](X)
        np.testing.assert_array_equal(got, OPS["sample"](X))

    def test_calls_from_many_threads(self):
        def step(seed):
            keys, logits, edits, settings = random_case(seed % 4, 16, (20_000, 33_333)[seed % 2])
            with jax.default_device(jax.devices("cpu")[seed % 2]):
                return jax.device_get(jaxdecode.next_token(keys, logits, **edits, **settings))

        expected = list(map(step, range(4)))
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for seed, got in enumerate(pool.map(step, range(48))):
                jax.tree.map(np.testing.assert_array_equal, got, expected[seed % 4])

    @parameterized.parameters(0, 64)
    def test_xla_holds_no_scratch_for_it(self, max_kept):
        keys, logits, edits, settings = random_case(0, 32, 50257, jnp.bfloat16)
        if max_kept:  # With bans too, a row that overflows takes a branch in XLA.
            edits = {k: x for k, x in edits.items() if k not in ("bitmask", "bias_ids", "bias")}
        step = jax.jit(functools.partial(jaxdecode.next_token, top_n=5, max_kept=max_kept))
        program = step.lower(keys, logits, **edits, **settings).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, logits[0].nbytes)

    @parameterized.parameters(
        ({"typical_p": np.ones(8, np.float32)}, 1, "an argument that this build lacks"),
        ({"typical_first": True}, 1, "an argument that this build lacks"),
        ({"top_k": np.ones(8, np.float32)}, 1, "top_k has the wrong dtype"),
        ({"words": np.ones((8, 3), np.uint32)}, 1, "words has the wrong width"),
        ({}, 2, "token has the wrong width"),
    )
    def test_a_malformed_call_is_an_error(self, arguments, width, message):
        results = {"token": jax.ShapeDtypeStruct((8, width), jnp.int32)}
        call = jax.jit(lambda x: custom_call("next_token", {"logits": x, **arguments}, results))
        with self.assertRaisesRegex(Exception, f"jaxdecode: .*{message}"):
            jax.block_until_ready(call(X))


if __name__ == "__main__":
    absltest.main()
