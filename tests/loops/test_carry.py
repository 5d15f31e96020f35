"""The states that a loop carries must keep their types, and its error names who changed them."""

import functools

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jaxdecode

KEY, LOGITS, CACHE = jax.random.key(0), jnp.zeros((2, 4)), jnp.zeros((2, 3))
LOOPS = {
    "generate": functools.partial(jaxdecode.generate, KEY),
    "stream": lambda *model, **keywords: list(jaxdecode.stream(KEY, *model, **keywords)),
    "beam_search": functools.partial(jaxdecode.beam_search, num_beams=1),
}


def run(loop, change, state, **keywords):
    def step_fn(state, tokens):
        return LOGITS, change(state)

    return LOOPS[loop](step_fn, state, LOGITS, max_new_tokens=3, **keywords)


def grown(cache):
    return jnp.pad(cache, ((0, 0), (0, 1)))


class ChangedStateTest(parameterized.TestCase):
    @parameterized.parameters(*LOOPS)
    def test_a_cache_that_grows(self, loop):
        message = rf"^{loop}: step_fn's new state\['kv'\] must be float32\[2, 3\].*\[2, 4\]"
        with self.assertRaisesRegex(ValueError, message):  # The count may become a float.
            run(loop, lambda s: {"i": s["i"] + 0.5, "kv": grown(s["kv"])}, {"i": 0, "kv": CACHE})

    def test_another_dtype(self):
        with self.assertRaisesRegex(ValueError, "step_fn's new state must be float32.*got float16"):
            run("generate", jnp.float16, CACHE)

    def test_another_structure(self):
        with self.assertRaisesRegex(ValueError, "step_fn's new state must be a pytree like"):
            run("generate", list, (CACHE,))

    @parameterized.parameters("generate", "beam_search")
    def test_a_processors_state(self, loop):
        hook = {"processor": lambda own, x, *_: (x, grown(own)), "processor_state": CACHE}
        with self.assertRaisesRegex(ValueError, f"^{loop}: processor's new state must be"):
            run(loop, lambda state: state, CACHE, **hook)

    def test_changes_that_settle_at_once_are_allowed(self):
        def counts(own, logits, *_):
            return logits, jnp.int32(1) if own is None else own + 1

        result = run("generate", lambda n: n + jnp.float32(0.5), 0, processor=counts)
        self.assertEqual((result.state.item(), result.processor_state.item()), (1.0, 3))


if __name__ == "__main__":
    absltest.main()
