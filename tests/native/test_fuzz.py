"""Seeded random bits in every traced argument. CI runs this under the sanitizers too.

Each result must be possible, and the same bits at every vector width and number of threads. The
Python sampler must draw the same tokens.
"""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.native import library
from tests.native import vector_widths
from tests.oracles import selection
from tests.util import DTYPES, FULL, wide

pytestmark = pytest.mark.native

ROWS, SEEDS = 48, 40 if FULL else 4
# Rising, so that scratch, which only grows, has no spare room to hide an overrun.
WIDTHS = (1, 2, 19, 64, 65, 127, 128, 129, 1000, 16385, 40000)
INT_MAX = 2**31 - 1


def spoilt(rng, values, specials, share):
    chosen = rng.choice(specials, values.shape)
    return np.where(rng.random(values.shape) < share, chosen, values)


def random_logits(rng, width, dtype):
    """Each row has a scale, and perhaps ties, bans, special values or wholly random bits."""

    def some(share):
        return rng.random((ROWS, 1)) < share

    x = rng.normal(size=(ROWS, width)) * rng.choice([0, 1e-39, 1e-6, 1, 4, 1e4, 1e38], (ROWS, 1))
    x = np.where(some(0.3), x.round(), x)
    x = spoilt(rng, x, [-np.inf], rng.choice([0, 0, 0.5, 0.999, 1], (ROWS, 1)))
    x = spoilt(rng, x, [np.nan, -np.nan, np.inf, -0.0], some(0.1) * 2 / width).astype(dtype)
    return np.where(some(0.05), np.frombuffer(rng.bytes(x.nbytes), dtype).reshape(x.shape), x)


def random_options(rng, width):
    def reals(usual, *shape):
        odd = [np.nan, np.inf, -np.inf, -1, 0, 1e-45, 1e-37, 1 - 2**-24, 1, 3e38]
        return np.float32(spoilt(rng, rng.choice(usual, (ROWS, *shape)), odd, 0.04))

    def ints(*shape):
        odd = [-INT_MAX - 1, -1, 0, 1, 256, 257, width - 1, width, width + 127, INT_MAX]
        return np.int32(spoilt(rng, rng.integers(width + 1, size=(ROWS, *shape)), odd, 0.4))

    words = rng.integers(2**32, size=(ROWS, max(width // 32, 1)), dtype=np.uint32)
    settings = {
        "temperature": reals([0.3, 1, 30]),
        "top_k": ints(),
        "top_p": reals([1, 0.999, 0.5, 0.001]),
        "min_p": reals([0, 0, 1e-6, 0.2]),
    }
    edits = {
        "bitmask": np.where(rng.random((ROWS, 1)) < 0.5, words, 2**32 - 1),
        "bias_ids": ints(3),
        "bias": reals([-3, 5], 3),
        "prompt_tokens": ints(9),
        "output_tokens": ints(5),
        **{name: reals([0.5, 1.3]) for name in ("repetition", "frequency", "presence")},
    }
    return settings, edits


@functools.partial(jax.jit, static_argnums=0)
def every_op(reordered, key, x, scores, settings, edits):
    width, order = x.shape[1], {"min_p_first": reordered, "top_p_first": reordered}
    asked = {"top_n": min(width, 3), "max_kept": 40, **settings, **order}
    return {
        "plain": jaxdecode.next_token(key, x, **asked),
        "edited": jaxdecode.next_token(key, x, **asked, **edits, report="raw"),
        "entropy": jaxdecode.entropy(x, **settings, **order),
        "top_k": jaxdecode.top_k(x, min(width, 300 if reordered else 9)),
        "beams": jaxdecode.beam_top_k(x.reshape(-1, 2, width), scores, 7, normalize=reordered),
        "draft": jaxdecode.verify_draft(
            key[::2] if key.ndim else key,
            x.reshape(-1, 2, width),
            edits["bias_ids"][::2, :1],
            abs(x[::2, None]),
        ),
        "min_p": jaxdecode.min_p_filter(x, settings["min_p"]),
    }


@np.errstate(all="ignore")
def random_call(index, seed):
    rng, width = np.random.default_rng([index, seed]), WIDTHS[index]
    x = random_logits(rng, width, DTYPES[index % len(DTYPES)])
    scores = spoilt(rng, rng.normal(size=(ROWS // 2, 2)), [np.nan, np.inf, -np.inf, -3e38], 0.1)
    arguments = jax.random.key(seed), x, np.float32(scores), *random_options(rng, width)
    return x, lambda: jax.device_get(every_op(index % 2 == 0, *arguments))


def digest(results):
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(results))).hexdigest()


class FuzzTest(parameterized.TestCase):
    @parameterized.named_parameters((str(width), index) for index, width in enumerate(WIDTHS))
    @np.errstate(all="ignore")
    @pytest.mark.quick("1000")
    def test_random_calls(self, index):
        self.addCleanup(library.limit_vector_bits, 512)
        for seed in range(SEEDS):
            x, call = random_call(index, seed)
            digests = set()
            for bits in vector_widths():
                library.limit_vector_bits(bits)
                self.assertEqual(library.vector_bits(), bits)
                digests.add(digest(got := call()))
            self.assertLen(digests, 1)
            self.assert_possible(wide(x), got)

    @parameterized.parameters(2, 3)
    @np.errstate(all="ignore")
    @pytest.mark.ci
    def test_short_rows_have_the_same_bits_alone_as_in_a_block(self, index):
        width, reordered = WIDTHS[index], index % 2 == 0
        for seed in range(10 * SEEDS):
            rng = np.random.default_rng([index, seed])
            x, keys = (
                random_logits(rng, width, np.float32),
                jax.random.split(jax.random.key(seed), ROWS),
            )
            scores, options = (
                np.float32(rng.normal(size=(ROWS // 2, 2))),
                random_options(rng, width),
            )
            among = jax.device_get(every_op(reordered, keys, x, scores, *options))
            for i in range(ROWS // 2):

                def part(a, i=i):
                    return a[2 * i : 2 * i + 2] if len(a) == ROWS else a[i : i + 1]

                alone = every_op(reordered, *jax.tree.map(part, (keys, x, scores, *options)))
                jax.tree.map(np.testing.assert_array_equal, alone, jax.tree.map(part, among))

    @absltest.skipUnless(sys.platform == "linux", "needs /proc")
    def test_every_width_of_this_cpu_is_built(self):
        flags = Path("/proc/cpuinfo").read_text().split()
        wider = [bits for bits, flag in {256: "avx2", 512: "avx512f"}.items() if flag in flags]
        self.assertEqual(vector_widths(), [128, *wider])

    @parameterized.named_parameters(
        ("tiny_rows", 6, jnp.bfloat16, False, 48),
        ("rows_of_a_block", 64, np.float32, True, 96),
        ("short_rows", 129, np.float32, False, 192),  # Over 9,000 rows.
        ("reordered", 1000, jnp.bfloat16, True, 48),
        ("long_rows", 16385, np.float16, False, 8),
    )
    @np.errstate(all="ignore")
    @pytest.mark.ci("tiny_rows", "reordered", "long_rows")
    def test_the_python_sampler_draws_the_same_tokens(self, width, dtype, reordered, seeds):
        order = {"min_p_first": reordered, "top_p_first": reordered}
        step = jax.jit(
            functools.partial(jaxdecode.next_token, **order), static_argnames="implementation"
        )
        drawn = 0
        for seed in range(seeds):
            rng = np.random.default_rng([width, seed])
            x, (settings, edits) = random_logits(rng, width, dtype), random_options(rng, width)
            # Half of two tokens that nearly tie is within rounding of a cut, where both are right.
            settings["top_p"][settings["top_p"] == 0.5] = 0.5371
            native, xla = (
                jax.device_get(step(jax.random.key(seed), x, **settings, **edits, implementation=i))
                for i in ("native", "xla")
            )
            np.testing.assert_array_equal(native.token, xla.token, f"seed {seed}")
            np.testing.assert_allclose(native.logprob, xla.logprob, atol=1e-3)
            drawn += (native.token >= 0).sum()
        self.assertGreater(drawn, seeds * ROWS / 3)

    def assert_possible(self, x, got):
        width = x.shape[1]
        for step in (got["plain"], got["edited"]):
            for ids in (step.token, step.top_tokens):
                self.assertTrue(((ids >= -1) & (ids < width)).all())
            np.testing.assert_array_equal(step.token >= 0, step.kept_count > 0)
            fits = (step.kept_count > 0) & (step.kept_count <= step.kept.shape[1])
            np.testing.assert_array_equal((step.kept >= 0).sum(1)[fits], step.kept_count[fits])
            self.assertTrue((step.kept == step.token[:, None]).any(1)[fits].all())
        plain, drew = got["plain"], got["plain"].token >= 0
        self.assertTrue(drew.any() and np.isfinite(x[drew, plain.token[drew]]).all())
        self.assertTrue(np.isfinite(plain.logprob).all() and (plain.logprob <= 0).all())
        np.testing.assert_array_equal(np.isnan(got["entropy"]), ~drew)
        self.assertTrue((got["entropy"][drew] >= 0).all())
        self.assertTrue((got["entropy"][drew] <= np.log(plain.kept_count[drew]) + 1e-5).all())
        self.assertFalse((drew & ~(x < np.inf).all(1)).any())
        self.assertTrue((got["draft"].tokens < width).all())
        indices = got["top_k"].indices
        np.testing.assert_array_equal(indices, selection.top_k(x, indices.shape[1])[1])
        self.assertTrue((got["beams"].tokens < width).all() and (got["beams"].parents < 2).all())

    @parameterized.parameters(1, 33, 128)
    def test_random_calls_on_an_automaton(self, width):
        """Its tables are traced too, so they may hold anything."""
        rng, odd = np.random.default_rng(width), [-INT_MAX - 1, -2, -1, width, 999, INT_MAX]
        good = jaxdecode.Automaton.from_sequences(
            rng.integers(width, size=(200, 3)), vocab_size=width
        )
        for share in (0, 0.01, 0.3):
            automaton = jax.tree.map(lambda x, s=share: np.int32(spoilt(rng, x, odd, s)), good)
            states = np.int32(spoilt(rng, rng.integers(-2, 40, 500), odd, 0.1))
            ids = jnp.int32(spoilt(rng, rng.integers(width, size=(500, 2)), odd, 0.2))
            masks = np.asarray(automaton.bitmask(states, eos_ids=ids))
            bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
            following = automaton.advance(states, ids[:, 0])
            if share == 0:
                self.assertTrue(bits.any() and not bits[:, width:].any())
                np.testing.assert_array_equal(
                    following, good.advance(states, ids[:, 0], implementation="xla")
                )
            self.assertEqual(np.asarray(following).shape, states.shape)

    @parameterized.parameters(1, 7)
    @pytest.mark.ci
    def test_any_number_of_threads(self, threads):
        """XLA takes the size of its pool from these variables."""
        size = dict.fromkeys(("NPROC", "PJRT_NPROC"), str(threads))
        script = f"from {__name__} import *; print(digest(random_call(len(WIDTHS) - 1, 0)[1]()))"
        other = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | size | {"JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
            check=True,
        )
        self.assertEqual(other.stdout.strip(), digest(random_call(len(WIDTHS) - 1, 0)[1]()))


if __name__ == "__main__":
    absltest.main()
