"""An eager loop sees today's weights, wherever its callbacks keep them, and compiles once."""

import contextlib
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.util import skip_without_flax

KEY, LOGITS = jax.random.key(0), np.eye(1, 5, dtype=np.float32)
GLOBALS = types.SimpleNamespace()


def says(token):
    return jnp.tile(jnp.eye(5)[token], (5, 1))


def generate(step_fn, **options):
    return jaxdecode.generate(
        KEY, step_fn, None, LOGITS, max_new_tokens=2, temperature=0, **options
    ).tokens[0, 1]


def beam_search(step_fn, **options):
    return jaxdecode.beam_search(
        step_fn, None, LOGITS, num_beams=1, max_new_tokens=2, **options
    ).tokens[0, 0, 1]


class Model:
    def step(self, state, tokens):
        def layer(x, _):  # With a custom derivative, whose rule is a new object in each trace.
            return jax.nn.relu(x + self.weights[tokens]), None

        return jax.lax.scan(jax.checkpoint(layer), jnp.zeros((1, 5)), length=2)[0], state

    def process(self, state, logits, tokens, lengths):
        return logits + 9 * self.weights[:1], state


def reads_a_global(state, tokens):
    return jnp.asarray(GLOBALS.weights)[tokens], state


@contextlib.contextmanager
def counting_compiles():
    events = []

    def listen(event, seconds, **_):
        events.extend(
            [event] * event.endswith(("mlir_module_duration", "backend_compile_duration"))
        )

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@parameterized.parameters(generate, beam_search)
class EagerTest(parameterized.TestCase):
    def assert_follows(self, run, update):
        weights = [says(token) for token in (1, 2, 3)]
        update(weights[0])
        self.assertEqual(run(), 1)
        for token in (2, 3):
            update(weights[token - 1])
            with counting_compiles() as events:
                got = run().item()
            self.assertEqual((got, events), (token, []))

    @pytest.mark.quick
    def test_a_method_a_global_and_a_processor(self, loop):
        model = Model()
        self.assert_follows(lambda: loop(model.step), lambda w: setattr(model, "weights", w))
        self.assert_follows(
            lambda: loop(reads_a_global), lambda w: setattr(GLOBALS, "weights", np.array(w))
        )
        fixed = jax.tree_util.Partial(lambda w, state, tokens: (w[tokens], state), says(4))
        self.assert_follows(
            lambda: loop(fixed, processor=model.process), lambda w: setattr(model, "weights", w)
        )

    def test_an_nnx_module(self, loop):
        skip_without_flax()
        from flax import nnx

        embed = nnx.Embed(5, 5, rngs=nnx.Rngs(0))
        self.assert_follows(
            lambda: loop(lambda state, tokens: (embed(tokens), state)), embed.embedding.set_value
        )

    @pytest.mark.quick
    def test_a_python_number_or_another_formula_is_seen_too(self, loop):
        for token in (1, 2):
            for sign, best in ((jnp.negative, token), (jnp.abs, 4)):

                def step_fn(state, _, token=token, sign=sign):
                    return sign(jnp.square(jnp.arange(5.0) - float(token)) + jnp.arange(5.0) / 9)[
                        None
                    ], state

                self.assertEqual(loop(step_fn), best)

    @pytest.mark.quick
    def test_a_method_in_a_partial_is_traced_again(self, loop):
        model = Model()
        self.assert_follows(
            lambda: loop(jax.tree_util.Partial(model.step)), lambda w: setattr(model, "weights", w)
        )

    @pytest.mark.quick
    def test_a_host_callback_compiles_once(self, loop):
        def step_fn(state, tokens):
            jax.debug.callback(lambda _: None, tokens)
            return model.weights[tokens], state

        model = types.SimpleNamespace()
        self.assert_follows(lambda: loop(step_fn), lambda w: setattr(model, "weights", w))

    @pytest.mark.quick
    def test_old_weights_are_freed(self, loop):
        def step_fn(state, tokens):
            return jnp.sin(model.weights)[tokens], state

        model = types.SimpleNamespace(weights=says(1))
        loop(step_fn)
        old, model.weights = weakref.ref(model.weights), None
        gc.collect()
        self.assertIsNone(old())


if __name__ == "__main__":
    absltest.main()
