"""The CPU reads 16-bit logits in place. XLA is apt to widen them all, ahead of a loop."""

import jax
from absl.testing import absltest

import jaxdecode


class ScratchTest(absltest.TestCase):
    def test_no_float32_copy_of_the_batch(self):
        def draw(logits, top_k, top_p):
            return jaxdecode.sample(jax.random.key(0), logits, top_k=top_k, top_p=top_p)

        logits = jax.ShapeDtypeStruct((32, 151936), "bfloat16")
        settings = (jax.ShapeDtypeStruct((32,), dtype) for dtype in ("int32", "float32"))
        with jax.default_device(jax.devices("cpu")[0]):
            program = jax.jit(draw).lower(logits, *settings).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 4 * logits.size)
