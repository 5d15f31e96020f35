"""`stream` is `generate` in pieces, and `finished_token` keeps a row's state for another turn."""

import gc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P
from numpy.testing import assert_array_equal

import jaxdecode
from jaxdecode import Finish
from tests.batcher.cached_model import compilations
from tests.loops import table_model
from tests.util import make_mesh

ROWS, VOCAB, STEPS, KEY = 8, 7, 9, jax.random.key(0)
TABLE = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


def counting(count, logits, tokens, lengths):
    return logits.at[:, 1].add(0.1 * count), count + 1


def summing(table, total, tokens):
    return table[tokens], total + tokens


def with_a_table(step_fn=None, state=None, **options):
    step_fn = step_fn or jax.tree_util.Partial(summing, jnp.asarray(TABLE))
    state = jnp.zeros(2, jnp.int32) if state is None else state
    return (KEY, step_fn, state, TABLE[:2]), {"max_new_tokens": STEPS} | options


class StreamTest(parameterized.TestCase):
    def test_every_piece_is_a_prefix_of_generates_result(self):
        no_fives = {n: {t: t % 2 for t in (1, 2, 3, 4, 6)} for n in range(2)}
        automaton = jaxdecode.Automaton.from_transitions(
            no_fives, start=0, accepting=[1], vocab_size=VOCAB
        )
        options = {"eos_ids": 0, "stop": [[1, 2], [3, 3]], "presence": 0.5, "automaton": automaton}
        options |= {"processor": jax.jit(counting), "processor_state": jnp.float32(0)}
        options |= {"top_p": 0.9, "top_n": 2, "max_kept": 3, "pad_id": 6, "max_new_tokens": STEPS}
        step_fn, reasons = jax.jit(table_model.step_fn), set()
        for seed in range(4):
            model = (
                step_fn,
                *table_model.prefill(table_model.random_tables(seed, ROWS, VOCAB, STEPS)),
            )
            expected = jaxdecode.generate(KEY, *model, **options)
            reasons |= set(expected.finish.tolist())
            for every in (1, 2, 4, STEPS, 2**31 - 1):
                *earlier, last = jaxdecode.stream(KEY, *model, every=every, **options)
                jax.tree.map(assert_array_equal, last, expected)
                self.assertLen(earlier, (int(expected.lengths.max()) - 1) // every)
                for n, piece in enumerate(earlier, 1):
                    self.check_piece(piece, jax.device_get(expected), n * every)
        self.assertContainsSubset({Finish.EOS, Finish.STOP, Finish.LENGTH}, reasons)

    def check_piece(self, piece, whole, steps):
        self.assertEqual((piece.state, piece.processor_state), (None, None))
        assert_array_equal(piece.lengths, np.minimum(whole.lengths, steps))
        assert_array_equal(piece.finish, np.where(whole.lengths > steps, 0, whole.finish))
        assert_array_equal(piece.tokens, np.where(np.arange(STEPS) < steps, whole.tokens, 6))
        assert_array_equal(np.asarray(piece.kept)[:, :steps], whole.kept[:, :steps])

    @parameterized.parameters("partial", "closure", "weak", "explicit", "auto")
    @pytest.mark.quick
    def test_it_compiles_nothing_after_its_second_piece(self, kind):
        table, state = jnp.asarray(TABLE), 0 if kind == "weak" else None
        if kind in ("explicit", "auto"):
            mesh = make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, kind.title()),))
            self.enterContext(jax.set_mesh(mesh))

        def step_fn(total, tokens):
            if kind in ("explicit", "auto"):  # Its state takes on a sharding.
                move = jax.reshard if kind == "explicit" else jax.lax.with_sharding_constraint
                total = move(total, P("x"))
            return table[tokens], total + (tokens.sum() if kind == "weak" else tokens)

        args, options = with_a_table(None if kind == "partial" else step_fn, state)
        pieces = jaxdecode.stream(*args, **options)
        next(pieces), next(pieces)
        with compilations() as compiled:
            *_, last = pieces
            *_, again = jaxdecode.stream(*args, **options, every=3)
        self.assertEmpty(compiled)
        for result in (last, again):
            jax.tree.map(assert_array_equal, result, jaxdecode.generate(*args, **options))

    @parameterized.parameters(0, np.int32(0))  # A Python number changes its type in the loop.
    def test_it_keeps_the_weights_that_it_was_called_with(self, state):
        model = types.SimpleNamespace(table=jnp.asarray(TABLE))
        args, options = with_a_table(lambda n, ids: (model.table[ids], n + ids.sum()), state)
        expected, pieces = jaxdecode.generate(*args, **options), jaxdecode.stream(*args, **options)
        model.table = -model.table
        assert_array_equal(list(pieces)[-1].tokens, expected.tokens)

    def test_numpy_weights_are_uploaded_once(self):
        def closure(total, tokens):
            return summing(jnp.asarray(TABLE), total, tokens)

        for step_fn in (closure, jax.tree_util.Partial(summing, TABLE)):
            args, options = with_a_table(step_fn)
            pieces = jaxdecode.stream(*args, **options)
            with jax.transfer_guard_host_to_device("disallow"):
                self.assertLen(list(pieces), STEPS)

    def test_bad_arguments_raise_at_the_call(self):
        args, options = with_a_table()
        for changes, message in (
            ({"every": 0}, "every must be at least 1"),
            ({"top_p": 2}, "top_p must be from 0 to 1"),
            ({"evry": 2}, "Did you mean 'every'"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), f"stream: .*{message}"):
                jaxdecode.stream(*args, **options, **changes)
        with self.assertRaisesRegex(TypeError, "stream: missing .* 'max_new_tokens'"):
            jaxdecode.stream(*args)
        with self.assertRaisesRegex(TypeError, "stream: its arguments must be concrete"):
            jax.jit(lambda key: list(jaxdecode.stream(key, *args[1:], **options)))(KEY)

    def test_a_finished_row_is_fed_finished_token(self):
        def counts_real_tokens(count, tokens):
            return jnp.asarray(TABLE)[tokens], count + jnp.int32(tokens >= 0)

        args, options = with_a_table(counts_real_tokens, token_limits=[3, STEPS])
        for more, expected in (({}, [8, 8]), ({"finished_token": -1}, [2, 8])):
            assert_array_equal(jaxdecode.generate(*args, **options, **more).state, expected)


@pytest.mark.quick
class MemoryTest(parameterized.TestCase):
    SHAPE = 2, 12345

    def buffers(self):
        arrays = [x for x in jax.live_arrays() if x.shape == self.SHAPE and not x.is_deleted()]
        return {x.unsafe_buffer_pointer() for x in arrays}

    @parameterized.parameters(jax.jit, lambda step_fn: step_fn)
    def test_one_copy_is_updated_in_place_and_freed_early(self, wrap):
        def step_fn(state, tokens):
            return jnp.asarray(TABLE)[tokens], (state[0].at[:, 0].add(1), state[1])

        gc.collect()
        cache = jnp.zeros(self.SHAPE)
        args, options = with_a_table(wrap(step_fn), (cache, cache))
        own, pieces, seen = self.buffers(), jaxdecode.stream(*args, **options), set()
        for _ in range(4):
            next(pieces)
            seen |= self.buffers()
        self.assertLen(seen - own, 2)
        del pieces
        self.assertEqual(self.buffers(), own)
        self.assertFalse(cache.any())


if __name__ == "__main__":
    absltest.main()
