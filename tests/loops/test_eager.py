"""An eager loop sees today's weights, wherever its callbacks keep them, and compiles once."""

import contextlib
import dataclasses
import functools
import gc
import types
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.tree_util import Partial

import jaxdecode
from jaxdecode.loops.eager import cache
from tests.util import skip_without_flax

KEY, LOGITS = jax.random.key(0), np.eye(1, 5, dtype=np.float32)
GLOBALS = types.SimpleNamespace()
MAPS = Path("/proc/self/maps")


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


class Callable:
    def __call__(self, _, state, tokens):
        return jnp.asarray(self.weights)[tokens], state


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

    def test_a_callable_object_in_a_partial_is_traced_again(self, loop):
        model, unused = Callable(), jnp.zeros(1)
        step_fn = Partial(model, unused)
        self.assert_follows(lambda: loop(step_fn), lambda w: setattr(model, "weights", w))

    def test_whatever_else_may_change_is_traced_again(self, loop):
        @dataclasses.dataclass(frozen=True)
        class Config:
            weights: object = dataclasses.field(default=None, compare=False)

        def through_config(config, _, state, tokens):
            return config.weights[tokens], state

        def update(weights):
            model.weights = GLOBALS.weights = vars(config)["weights"] = weights

        model, config, unused = Callable(), Config(), jnp.zeros(1)
        for step_fn in (
            Partial(through_config, config, unused),
            Partial(lambda *args: model(*args), unused),
            Partial(lambda _, *args: reads_a_global(*args), jax.nn.silu),
        ):
            self.assert_follows(lambda: loop(step_fn), update)  # noqa: B023

    @pytest.mark.quick
    def test_a_high_level_primitive_compiles_once(self, loop):
        def step_fn(state, tokens):
            return model.weights[jnp.nonzero(model.weights[tokens[0]], size=1)[0]], state

        model = types.SimpleNamespace()
        self.assert_follows(lambda: loop(step_fn), lambda w: setattr(model, "weights", w))

    @pytest.mark.quick
    def test_new_functions_of_equal_code_compile_nothing(self, loop):
        for wrap in WRAPPERS:
            box = []
            self.assert_follows(lambda: loop(wrap(box[-1])), box.append)  # noqa: B023

    @pytest.mark.quick
    def test_a_jitted_function_or_a_pytree_is_traced_once(self, loop):
        def step_fn(weights, state, tokens):
            GLOBALS.traces.append(None)
            return weights[tokens], state

        GLOBALS.traces = traces = []
        self.assertEqual(loop(Partial(step_fn, says(1))), 1)
        traces.clear()
        self.assertEqual((loop(Partial(step_fn, says(2))), traces), (2, []))
        with jax.default_matmul_precision("bfloat16"):
            self.assertEqual(loop(Partial(step_fn, says(3))), 3)
        self.assertNotEmpty(traces)

    @pytest.mark.quick
    def test_each_call_runs_its_own_host_callback(self, loop):
        def run():
            own, weights = [], box[-1]

            def step_fn(state, tokens):
                jax.debug.callback(own.append, tokens)
                return jax.pure_callback(lambda: weights[:1], LOGITS), state

            token = loop(step_fn)
            self.assertLen(own, 1)
            return token

        box = []
        self.assert_follows(run, lambda w: box.append(np.array(w)))

    def test_under_a_transformation(self, loop):
        tokens = jax.vmap(lambda w: loop(closure(w)))(jnp.stack([says(1), says(2)]))
        self.assertEqual(tokens.tolist(), [1, 2])


def closure(weights):
    return lambda state, tokens: (jnp.asarray(weights)[tokens], state)


def with_a_rule_and_a_callback(weights):
    @jax.custom_jvp
    def look_up(tokens):
        jax.debug.callback(lambda _: weights.shape, tokens)
        return weights[tokens]

    look_up.defjvp(lambda primals, _: (weights[primals[0]], weights[primals[0]]))
    return lambda state, tokens: (look_up(tokens), state)


def calls_a_jitted_closure(weights):
    jitted = jax.jit(closure(weights))
    return lambda state, tokens: jitted(state, tokens)


def callable_object(weights):
    model = Callable()
    model.weights = weights
    return Partial(model, None)


WRAPPERS = (
    closure,
    callable_object,
    lambda w: jax.jit(closure(w)),
    lambda w: Partial(lambda w, state, tokens: (w[tokens], state), w),
    lambda w: Partial(lambda _, *args: closure(w)(*args), jnp.zeros(1)),
)


def stream(step_fn):
    *_, last = jaxdecode.stream(KEY, step_fn, None, LOGITS, max_new_tokens=2, temperature=0)
    return last.tokens[0, 1]


def batcher_of(step_fn, max_len=4):
    def model_fn(step_fn, params, cache, batch):
        return step_fn(cache, batch.tokens)

    sizes = {"max_slots": 1, "max_len": max_len, "token_budget": 1, "vocab_size": 5}
    model = Partial(model_fn, step_fn) if isinstance(step_fn, Partial) else None
    model = model or functools.partial(model_fn, step_fn)
    return jaxdecode.Batcher(model, lambda _, x: x, None, None, decode_shape=False, **sizes)


def first_token(batcher):
    batcher.submit(jaxdecode.Request([0], 1, temperature=0))
    return batcher.step().events[0].token


def serve(step_fn):
    return first_token(batcher_of(step_fn))


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(generate, beam_search, stream, serve)
    @pytest.mark.quick
    def test_nothing_of_the_callers_stays_alive(self, loop):
        more = (calls_a_jitted_closure, with_a_rule_and_a_callback) * (loop is generate)
        for index, wrap in enumerate((*WRAPPERS, *more)):
            weights = jnp.tile(says(2), (100, 1))  # Too large for JAX to copy into a program.
            step_fn = wrap(weights)
            self.assertEqual(loop(step_fn), 2)
            watched = weakref.ref(weights), weakref.ref(step_fn)
            del weights, step_fn
            gc.collect()
            self.assertEqual([ref() for ref in watched], [None, None], index)

    @pytest.mark.ci
    @absltest.skipUnless(MAPS.exists(), "needs Linux")
    def test_old_programs_give_back_their_memory_maps(self):
        def maps_after(sizes):
            for size in sizes:
                step_fn = closure(np.tile(says(1), (size, 1)))
                self.assertEqual(
                    [generate(step_fn), first_token(batcher_of(step_fn, size))], [1, 1]
                )
            gc.collect()
            return len(MAPS.read_bytes().splitlines())

        with mock.patch.object(cache, "MAX_PROGRAMS", 3):
            full = maps_after([2, 3])
            self.assertLess(maps_after(range(4, 9)), full + 100)  # They would add over 1,000.


class WeightsOfTheMomentTest(parameterized.TestCase):
    @pytest.mark.quick
    def test_a_batcher_has_those_that_it_was_built_with(self):
        model, batchers = Callable(), []
        for token in (1, 2, 3):
            model.weights = np.array(says(token))
            batchers.append(batcher_of(functools.partial(model, None)))
            model.weights[:] = says(4)
        self.assertEqual(first_token(batchers[0]), 1)
        with counting_compiles() as events:
            self.assertEqual((list(map(first_token, batchers)), events), ([1, 2, 3], []))

    def test_a_batchers_pytree_too_reads_the_others_when_it_is_built(self):
        GLOBALS.weights = says(1)
        batcher = batcher_of(Partial(lambda _, *args: reads_a_global(*args), jnp.zeros(1)))
        GLOBALS.weights = says(2)
        self.assertEqual(first_token(batcher), 1)

    @parameterized.parameters(*WRAPPERS, calls_a_jitted_closure)
    @pytest.mark.quick
    def test_a_stream_copies_numpy_weights(self, wrap):
        # JAX would use an array in place if it is as large and as aligned as this one.
        room = np.zeros(5016, np.float32)
        weights = room[-room.ctypes.data % 64 // 4 :][:5000].reshape(-1, 5)
        weights[:] = says(1)[0]
        step_fn = wrap(weights)
        pieces = jaxdecode.stream(KEY, step_fn, None, LOGITS, max_new_tokens=3, temperature=0)
        next(pieces)
        weights[:] = says(2)[0]
        self.assertEqual(list(pieces)[-1].tokens.tolist(), [[0, 1, 1]])


if __name__ == "__main__":
    absltest.main()
