"""The loops give the same tokens however their prefill and their steps are sharded."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from tests.util import make_mesh

pytestmark = pytest.mark.quick

ROWS, WIDTH, EOS = 4, 512, 3
TABLE = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32)
TABLE[:, EOS] += 3
WHOLE, BY_ROWS, BY_BOTH = P(), P("d", None), P("d", "v")
# How the prefill's logits are sharded, and how a step's are.
SHARDINGS = {
    "rows": (BY_ROWS, BY_ROWS),
    "rows_and_vocabulary": (BY_BOTH, BY_BOTH),
    "whole_then_rows": (WHOLE, BY_ROWS),
    "rows_then_whole": (BY_ROWS, WHOLE),
}


def logits_after(tokens, spec):
    if spec is None:
        return jnp.asarray(TABLE)[tokens]
    return jnp.asarray(TABLE).at[tokens].get(out_sharding=spec)


def model(spec):
    def step_fn(total, tokens):
        logits = logits_after(tokens, spec)
        return logits, total + logits.max(-1)

    return step_fn


def unchanged(state, logits, tokens, lengths):
    return logits, state


def generate(logits, spec):
    options = {"eos_ids": EOS, "min_new_tokens": 2, "stop": [[1, 2]], "presence": 0.5}
    options |= {"top_n": 2, "max_kept": 2, "pad_id": 0}
    key, state = jax.random.key(0), jnp.zeros(len(logits))
    return jaxdecode.generate(
        key, model(spec), state, logits, max_new_tokens=6, temperature=0, **options
    ).tokens


def beam_search(logits, spec):
    options = {"eos_ids": EOS, "min_new_tokens": 2, "processor": unchanged}
    state = jnp.zeros(len(logits))
    return jaxdecode.beam_search(
        model(spec), state, logits, num_beams=2, max_new_tokens=4, **options
    ).tokens


@functools.cache
def on_one_device(loop):
    return np.asarray(jax.jit(lambda logits: loop(logits, None))(TABLE[:ROWS]))


class MeshTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{loop.__name__}_{name}", loop, *specs)
        for loop in (generate, beam_search)
        for name, specs in SHARDINGS.items()
    )
    def test_explicit(self, loop, prefill, step):
        expected = on_one_device(loop)
        self.assertIn(EOS, expected)
        with jax.set_mesh(make_mesh((2, 2), ("d", "v"))):
            got = jax.jit(lambda logits: loop(logits, step))(jax.device_put(TABLE[:ROWS], prefill))
        np.testing.assert_array_equal(got, expected)

    @parameterized.parameters(generate, beam_search)
    def test_the_mesh_comes_from_the_arguments_alone(self, loop):
        sharding = jax.NamedSharding(make_mesh((2,), ("d",)), BY_ROWS)
        got = loop(jax.device_put(TABLE[:ROWS], sharding), sharding)
        np.testing.assert_array_equal(got, on_one_device(loop))

    @parameterized.product(loop=("generate", "beam_search"), spec=(BY_ROWS, BY_BOTH))
    def test_no_eos_and_no_stops(self, loop, spec):
        with jax.set_mesh(make_mesh((2, 2), ("d", "v"))):
            arguments = model(spec), jnp.zeros(ROWS), jax.device_put(TABLE[:ROWS], spec)
            if loop == "beam_search":
                got = jaxdecode.beam_search(*arguments, num_beams=1, max_new_tokens=2)
            else:
                options = {"max_new_tokens": 2, "temperature": 0}
                got = jaxdecode.generate(jax.random.key(0), *arguments, **options)
        first = TABLE[:ROWS].argmax(-1)
        expected = np.stack([first, TABLE[first].argmax(-1)], axis=1)
        np.testing.assert_array_equal(np.reshape(np.asarray(got.tokens), (ROWS, 2)), expected)

    @parameterized.parameters("generate", "beam_search")
    def test_a_shared_prefill_and_no_stops_under_shard_map(self, loop):
        def run(bias):
            def step_fn(state, tokens):
                return logits_after(tokens, None) + bias, state

            arguments = step_fn, None, TABLE[:1]
            if loop == "beam_search":
                return jaxdecode.beam_search(*arguments, num_beams=1, max_new_tokens=2).tokens[0]
            options = {"max_new_tokens": 2, "temperature": 0, "repetition": 1.2}
            return jaxdecode.generate(jax.random.key(0), *arguments, **options).tokens

        biases = 99 * np.eye(WIDTH, dtype=np.float32)[[7, 8]]
        with jax.set_mesh(make_mesh((2,), ("d",))):
            got = jax.jit(jax.shard_map(run, out_specs=P("d")))(jax.device_put(biases, BY_ROWS))
        first = TABLE[0].argmax()
        np.testing.assert_array_equal(got, [[first, 7], [first, 8]])

    @parameterized.parameters((BY_ROWS, True, 0), (BY_BOTH, False, 0), (BY_BOTH, True, 1))
    def test_a_head_that_splits_its_logits(self, spec, in_context, max_draft):
        mesh, traces = make_mesh((2, 2), ("d", "v")), []

        def head_fn(table, hidden):
            traces.append(None)
            return jax.reshard(hidden, jax.NamedSharding(mesh, spec))

        table = jax.device_put(TABLE, jax.NamedSharding(mesh, WHOLE))
        sizes = {"max_slots": ROWS, "max_len": 8, "token_budget": 2, "vocab_size": WIDTH}
        with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
            batcher = jaxdecode.Batcher(
                lambda table, cache, batch: (table[batch.tokens], cache),
                head_fn,
                table,
                None,
                **sizes,
                max_draft=max_draft,
            )
            batcher.submit(jaxdecode.Request([5, 6, 7], 2, temperature=0))
            tokens = [event.token for _ in range(3) for event in batcher.step().events]
        self.assertEqual(tokens, [TABLE[7].argmax(), TABLE[TABLE[7].argmax()].argmax()])
        self.assertLen(traces, 1)


if __name__ == "__main__":
    absltest.main()
