"""A vocabulary split over devices gives what one device does."""

import functools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode
from tests.step_cases import random_case
from tests.util import FULL, KERNEL, awkward_logits, make_mesh, wide

KEY = jax.random.key(0)
WIDTH = 1400  # Split 2, 4 or 8 ways, groups straddle shards.
LOGITS = awkward_logits(0, 12, WIDTH)
LOGITS[9, : WIDTH // 2] = -np.inf
LOGITS[10, WIDTH - 3] = np.nan
LOGITS[11] = 0
SAMPLING = {
    "temperature": np.array([0.8, 1, 1.5, 3, 5, 4, 50, 1, 0, 1, 1, 1]),
    "top_k": np.array([50, 0, 0, 200, 300, 400, 0, 0, 0, 0, 0, 0]),
    "top_p": np.array([0.9, 0.6, 1, 1, 1, 0.8, 0.001, 1, 1, 0.9, 1, 0.0101]),
    "min_p": np.array([0, 0, 0.05, 0.001, 0, 0, 0, 0, 0, 0, 0, 0]),
}


def selections(x, **kw):
    beams = x.reshape(6, 2, -1)
    return {
        "top_k": jaxdecode.top_k(x, 200, **kw),
        "beam_top_k": jaxdecode.beam_top_k(beams, [0.0, 0.0], 9, **kw),
        "raw_beams": jaxdecode.beam_top_k(beams, [0.0, 3.0], 9, normalize=False, **kw),
    }, jaxdecode.min_p_filter(jnp.exp(x), 0.01, **kw)


def draws(x, **kw):
    return jaxdecode.sample(KEY, x, **SAMPLING, **kw), ()


def reordered_draws(x, **kw):
    return jaxdecode.sample(KEY, x, **SAMPLING, min_p_first=True, top_p_first=True, **kw), ()


def distribution(x, **kw):
    def total(x):
        values = jaxdecode.logprobs(x, np.arange(12) * 100, temperature=2.0, min_p=1e-5, **kw)
        return values.sum(), values

    gradient, values = jax.grad(total, has_aux=True)(x)
    top = jaxdecode.top_logprobs(x, 3, **SAMPLING, **kw)
    return (values, top), (gradient, jaxdecode.filter_logits(x, **SAMPLING, **kw))


def whole_step(x, **kw):
    edits = random_case(0, 12, WIDTH)[2]
    asked = {"top_n": 3, "max_kept": 70}
    raw = jaxdecode.next_token(KEY, x, report="raw", temperature=0, **edits, **asked, **kw)
    return (jaxdecode.next_token(KEY, x, **edits, **SAMPLING, **asked, **kw), raw), ()


def replay(x, **kw):
    kept = np.int32([[0, 701, 1399, 701]] * 11 + [[-1] * 4])

    def total(x):
        scores = jaxdecode.logprobs(x, 1399, kept=kept, **kw)
        values = (
            scores,
            jaxdecode.entropy(x, kept=kept, **kw),
            jaxdecode.entropy(x, min_p=0.1, **kw),
        )
        return sum(values).sum(), values

    return jax.grad(total, has_aux=True)(x)[::-1]


@functools.cache
def on_one_device(function):
    return jax.jit(function)(LOGITS)


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(wide(a), wide(b), rtol=1e-5, atol=1e-5)


def split(function, shards, x=LOGITS, **kw):
    """`function` returns what is the same on every shard, then what is split like its input."""
    mesh = make_mesh((shards,), ("v",), implementation=kw.get("implementation"))
    function = jax.shard_map(
        functools.partial(function, axis_name="v", **kw),
        mesh=mesh,
        in_specs=P(None, "v"),
        out_specs=(P(), P(None, "v")),
    )
    return jax.jit(function)(jax.device_put(x, NamedSharding(mesh, P(None, "v"))))


class ShardedVocabularyTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{function.__name__}_{shards}", function, shards)
        for function, usual in (
            (selections, (2, 8)),
            (draws, (2, 4, 8)),
            (reordered_draws, (2,)),
            (distribution, (4,)),
            (whole_step, (4,)),
            (replay, (2,)),
        )
        for shards in ((2, 4, 8) if FULL else usual)
    )
    @pytest.mark.ci
    @pytest.mark.usual("selections")
    @pytest.mark.quick("draws_2")
    @pytest.mark.ci("reordered_draws_2")
    @pytest.mark.full("draws_4")
    def test_shard_map(self, function, shards):
        assert_same(split(function, shards), on_one_device(function))

    @parameterized.named_parameters(
        (f"{function.__name__}_{KERNEL}", function)
        for function in ((selections, draws, distribution) if FULL else (draws,))
    )
    @pytest.mark.ci("interpret")
    def test_shards_use_the_kernels(self, function):
        assert_same(split(function, 2, implementation=KERNEL), on_one_device(function))

    @parameterized.named_parameters(
        (f.__name__, f) for f in (selections, draws, whole_step, replay)
    )
    @pytest.mark.ci
    @pytest.mark.quick("whole_step")
    def test_explicit_sharding_of_rows_and_vocabulary(self, function):
        mesh = make_mesh((2, 4), ("rows", "v"))
        with jax.set_mesh(mesh):
            x = jax.device_put(LOGITS, P("rows", "v"))
            compiled = jax.jit(function).lower(x).compile()
        assert_same(compiled(x), on_one_device(function))
        self.assertNotRegex(compiled.as_text(), rf"\[[\d,]*\b{WIDTH}\]")

    @parameterized.parameters([8, 1024] if FULL else [8])
    @pytest.mark.ci
    def test_shards_of_one_token_or_of_whole_groups(self, width):
        def function(x, **kw):
            tokens = jaxdecode.sample(KEY, x, top_k=np.arange(12) % 4, top_p=0.9, **kw)
            return (tokens, jaxdecode.top_k(x, 5, **kw)), ()

        assert_same(split(function, 8, LOGITS[:, :width]), function(LOGITS[:, :width]))

    def test_errors_say_how_to_pad(self):
        with self.assertRaisesRegex(ValueError, "sample: axis_name='model' is not .* with -inf"):
            jaxdecode.sample(KEY, LOGITS, axis_name="model")
        whole = jax.shard_map(
            lambda x: jaxdecode.top_k(x, 1, axis_name="v"),
            mesh=make_mesh((3,), ("v",)),
            in_specs=P(),
            out_specs=P(),
        )
        with self.assertRaisesRegex(ValueError, "does not split .* does not divide.* with -inf"):
            whole(jnp.asarray(LOGITS))

    def test_a_key_that_differs_by_shard_is_refused(self):
        def function(x, axis_name):
            key = jax.random.fold_in(KEY, jax.lax.axis_index(axis_name))
            return jaxdecode.sample(key, x, axis_name=axis_name), ()

        with self.assertRaisesRegex(ValueError, "sample: an argument with no vocabulary axis"):
            split(function, 2)

    @pytest.mark.quick
    def test_export_on_one_device(self):
        """docs/distributed.md exports a step on several."""

        def step(x):
            beams = jaxdecode.beam_init(12, num_beams=1, max_new_tokens=2)
            return draws(x)[0], jaxdecode.top_k(x, 2), jaxdecode.beam_step(beams, x)

        blob = jax.export.export(jax.jit(step))(LOGITS).serialize()
        tokens, best, beams = jax.export.deserialize(blob).call(LOGITS)
        assert_same(tokens, on_one_device(draws)[0])
        np.testing.assert_array_equal(best.indices[:10, 0], LOGITS[:10].argmax(-1))
        np.testing.assert_array_equal(beams.next_tokens[:10, 0], LOGITS[:10].argmax(-1))

    @pytest.mark.ci
    def test_two_processes(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.core.sharding_worker", str(port), str(rank)],
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
            )
            for rank in range(2)
        ]
        for worker in workers:
            self.addCleanup(worker.kill)
        for worker in workers:
            output, _ = worker.communicate(timeout=240)
            self.assertEqual(output.splitlines()[-1], str(on_one_device(draws)[0].tolist()))


if __name__ == "__main__":
    absltest.main()
