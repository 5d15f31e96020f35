"""next_token, against the separate ops and the float64 oracle."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.core import limits
from tests.oracles import step as oracle
from tests.oracles.sampling import survivors
from tests.oracles.selection import ranking
from tests.step_cases import (
    BIAS,
    EVERY_EDIT,
    PENALTIES,
    assert_same_step,
    random_case,
    separately_edited,
)
from tests.util import FULL, IMPLEMENTATIONS, KERNEL, each_implementation

KEY = jax.random.key(0)
# The interpreter compiles each kernel again for each shape, so its tests share this one.
ROWS, WIDTH, TOP_N, MAX_KEPT = 4, 1001, 5, 20
ASKED = {"top_n": TOP_N, "max_kept": MAX_KEPT}
MIXES = {
    "every_edit": (EVERY_EDIT, "filtered", np.float32),
    "every_edit_raw": (EVERY_EDIT, "raw", jnp.bfloat16),
    "no_edit": ((), "filtered", jnp.bfloat16),
    "no_edit_raw": ((), "raw", np.float16),
    "bitmask": (("bitmask",), "filtered", jnp.bfloat16),
    "bias": (BIAS, "filtered", np.float16),
    "repetition": (("prompt_tokens", "repetition"), "filtered", jnp.bfloat16),
    "frequency": ((*PENALTIES[:2], "frequency"), "raw", np.float32),
}


def row_of(tree, row):
    return {name: value[row] if np.ndim(value) else value for name, value in tree.items()}


class NextTokenTest(parameterized.TestCase):
    def assert_right(self, got, keys, logits, edits, settings, report="filtered"):
        logits = logits.astype(np.float32)  # So that the separate ops compile once.
        edited = separately_edited(logits, edits)
        token = jaxdecode.sample(keys, edited, **settings)
        described, filters = (logits, {}) if report == "raw" else (edited, settings)
        top = jaxdecode.top_logprobs(described, got.top_tokens.shape[1], **filters)
        alive = np.asarray(jaxdecode.filter_logits(edited, **settings)) > -np.inf
        kept = np.full(got.kept.shape, -1, np.int32)
        for row, count in enumerate(alive.sum(1)):
            if count <= kept.shape[1]:
                kept[row, :count] = ranking(np.asarray(edited)[row])[:count]
        logprob = jaxdecode.logprobs(described, token, **filters)
        count = alive.sum(1, dtype=np.int32)
        overflowed = count > kept.shape[1]  # test_overflow.py reads those rows.
        np.testing.assert_array_equal(overflowed, got.kept[:, 0] < -1)
        kept[overflowed] = np.minimum(got.kept, -1)[overflowed]
        assert_same_step(got, jaxdecode.NextToken(token, logprob, *top[::-1], kept, count))

        for row in np.flatnonzero(np.asarray(token) >= 0):
            x, own = oracle.edited(logits[row], **row_of(edits, row)), row_of(settings, row)
            np.testing.assert_allclose(np.float64(edited)[row], x, 1e-5, 1e-5)
            inner, outer = (survivors(x, **own, slack=slack) for slack in (-1e-5, 1e-5))
            self.assertTrue((inner <= alive[row]).all() and (alive[row] <= outer).all())
            expected = oracle.logprobs(x, alive[row], own.get("temperature", 1))
            if report == "raw":
                expected = oracle.logprobs(logits[row], True)
            np.testing.assert_allclose(got.logprob[row], expected[token[row]], 2e-5, 2e-5)
            best = -np.sort(-expected)[: got.top_tokens.shape[1]]
            np.testing.assert_allclose(got.top_logprobs[row], best, 2e-5, 2e-5)

    @parameterized.named_parameters(
        (f"{name}_{implementation}", *mix, implementation)
        for i, (name, mix) in enumerate(MIXES.items())
        for implementation in IMPLEMENTATIONS
        if FULL or implementation != "interpret" or i < 3
    )
    @pytest.mark.full("xla", "interpret")
    @pytest.mark.ci("every_edit_interpret", "every_edit_raw_interpret", "every_edit_raw_xla")
    @pytest.mark.ci("no_edit_xla", "bitmask_xla")
    @pytest.mark.usual("every_edit_xla")
    def test_random_mixes(self, names, report, dtype, implementation):
        for seed in range(2 if implementation == "interpret" else 12):
            keys, logits, edits, settings = random_case(seed, ROWS, WIDTH, dtype, names)
            options = edits | settings | ASKED | {"implementation": implementation}
            got = jaxdecode.next_token(keys, logits, **options, report=report)
            self.assert_right(got, keys, logits, edits, settings, report)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_edits_that_overturn_the_order(self, implementation):
        keys, logits, edits, settings = random_case(0, ROWS, WIDTH)
        logits = np.random.default_rng(0).normal(size=logits.shape).astype(np.float32)
        worst, best = logits.argmin(1), logits.argmax(1)
        edits["bitmask"][:], edits["bias_ids"][:] = -1, -1
        edits["bias_ids"][0, :2], edits["bias"][0, :2] = worst[0], 40
        edits["output_tokens"][1], edits["frequency"][1] = best[1], 2
        # A ban outlasts any bias, and hides a NaN.
        edits["bias_ids"][2, 0], edits["bias"][2, 0], logits[2, 1] = 0, np.inf, np.nan
        edits["bitmask"][2, 0] = ~0b11
        options = edits | settings | ASKED | {"implementation": implementation}
        got = jaxdecode.next_token(keys, logits, **options)
        self.assert_right(got, keys, logits, edits, settings)
        self.assertEqual((got.token[0], got.logprob[0]), (worst[0], 0))
        self.assertNotIn(best[1], got.top_tokens[1])
        self.assertGreater(got.token[2], 1)

    @each_implementation
    @pytest.mark.quick
    @pytest.mark.ci("interpret")
    def test_a_bad_row_spoils_only_itself(self, implementation):
        keys, logits, edits, settings = random_case(1, ROWS, WIDTH)
        clean = jaxdecode.next_token(keys, logits, **edits, **settings, **ASKED)
        edits["bitmask"][0], edits["repetition"][1], logits[2] = 0, -1, np.nan
        options = jax.device_put(edits | settings) | ASKED | {"implementation": implementation}
        got = jaxdecode.next_token(keys, logits, **options)
        bad = jaxdecode.NextToken(-1, 0, -1, np.nan, -1, 0)
        assert_same_step(got, jax.tree.map(lambda x, value: x.at[:3].set(value), clean, bad))

    @parameterized.named_parameters(
        (f"{words}_{name}", words, name) for words in (2, 5) for name in IMPLEMENTATIONS
    )
    @pytest.mark.ci("xla", "interpret")
    @pytest.mark.full("5_interpret")
    def test_a_bitmask_of_any_length(self, words, implementation):
        options = {"report": None, "temperature": 0, "implementation": implementation}
        bitmask = np.full(words, 2**32 - 1, np.uint32)
        got = jaxdecode.next_token(KEY, np.arange(100.0), bitmask=bitmask, **options)
        self.assertEqual(got, jaxdecode.NextToken(min(32 * words, 100) - 1))

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_raw_logprobs_of_a_greedy_draw(self, implementation):
        options = {"temperature": 0, "top_n": 2, "implementation": implementation}
        got = jaxdecode.next_token(KEY, np.log([0.2, 0.5, 0.3]), report="raw", **options)
        np.testing.assert_allclose(np.exp([got.logprob, *got.top_logprobs]), [0.5, 0.5, 0.3], 1e-6)

    @parameterized.named_parameters([(KERNEL,) * 2])
    @pytest.mark.ci("interpret")
    def test_more_biases_than_the_kernel_takes(self, implementation):
        def call(**how):
            edits = {"bias_ids": [1, 2], "bias": 9.0, "temperature": 0}
            return jaxdecode.next_token(KEY, [3.0, 1, 2], **edits, report="raw", top_n=1, **how)

        with mock.patch.object(limits, "_MAX_BIASES", 1):
            assert_same_step(call(implementation=implementation), call(implementation="xla"))
            program = jax.make_jaxpr(functools.partial(call, implementation=implementation))()
        self.assertIn("name=edit", str(program))

    @parameterized.parameters((50257, 300), (1, 3))
    def test_other_sizes(self, width, max_kept):
        keys, logits, edits, settings = random_case(0, 8, width, jnp.bfloat16)
        got = jaxdecode.next_token(keys, logits, **edits, **settings, top_n=1, max_kept=max_kept)
        self.assert_right(got, keys, logits, edits, settings)

    @parameterized.parameters(
        {}, {"min_p": 0.1}, {"top_p": 0.6}, {"top_k": 7, "top_p": 0.9, "top_p_first": True}
    )
    def test_settings_that_are_left_out(self, **settings):
        keys, logits, _, _ = random_case(0, ROWS, WIDTH)
        got = jaxdecode.next_token(keys, logits, **settings, **ASKED)
        self.assert_right(got, keys, logits, {}, settings)

    def test_what_is_not_asked_for_is_none(self):
        keys, logits, _, _ = random_case(0, ROWS, WIDTH)
        got = jax.eval_shape(lambda: jaxdecode.next_token(keys, logits, report=None, max_kept=2))
        self.assertEqual([x is None for x in vars(got).values()], [0, 1, 1, 1, 0, 0])
        got = jax.eval_shape(lambda: jaxdecode.next_token(keys[:0], logits[:0]))
        self.assertEqual([x.shape for x in jax.tree.leaves(got)], [(0,), (0,)])

    def test_empty_and_shared_lists(self):
        logits, nothing = np.float32([[[4, 3, 1]], [[4, 1, 3]]]), np.zeros((2, 1, 0), np.int32)
        edits = {"bias_ids": nothing, "bias": 1.0, "prompt_tokens": [0], "output_tokens": nothing}
        got = jaxdecode.next_token(KEY, logits, **edits, repetition=2.0, temperature=0)
        self.assertEqual(got.token.tolist(), [[1], [2]])
        self.assertEqual(jaxdecode.next_token(KEY, [1.0], bitmask=[], temperature=0).token, -1)

    @parameterized.parameters(("filtered", 70), ("raw", 70), ("filtered", 8000))
    @pytest.mark.ci
    def test_gradients_are_those_of_the_separate_ops(self, report, width):
        keys, logits, edits, settings = random_case(0, ROWS, width)

        def total(logprob, top):
            return logprob.sum() + jnp.where(top > -jnp.inf, top, 0).sum()

        def fused(x, bias):
            options = edits | settings | {"bias": bias, "top_n": 2, "report": report}
            got = jaxdecode.next_token(keys, x, **options)
            return total(got.logprob, got.top_logprobs)

        def separate(x, bias):
            edited = separately_edited(x, edits | {"bias": bias})
            token = jaxdecode.sample(keys, edited, **settings)
            x, filters = (x, {}) if report == "raw" else (edited, settings)
            top = jaxdecode.top_logprobs(x, 2, **filters).logprobs
            return total(jaxdecode.logprobs(x, token, **filters), top)

        got, expected = (jax.grad(f, (0, 1))(logits, edits["bias"]) for f in (fused, separate))
        assert_same_step(got, expected)
        self.assertTrue(np.isfinite(got[0]).all() and got[0].any())

    @parameterized.parameters(
        (ValueError, "report must be 'filtered', 'raw' or None", {"report": "logits"}),
        (ValueError, "report must be", {"report": True}),
        (ValueError, "top_n must be 0 with report=None", {"report": None, "top_n": 1}),
        (ValueError, "top_n must be from 0 to 4", {"top_n": 5}),
        (ValueError, "max_kept must be at least 0", {"max_kept": -1}),
        (ValueError, "bias_ids and bias must be given together", {"bias": 1.0}),
        (ValueError, "bias must be of shape .* M = 2", {"bias_ids": [0, 1], "bias": [1.0]}),
        (ValueError, "bitmask must be of shape", {"bitmask": np.zeros((3, 1), np.int32)}),
        (TypeError, "bitmask must be int32 or uint32 .* To pack", {"bitmask": [True]}),
        (ValueError, "output_tokens must be of shape", {"output_tokens": 3}),
        (TypeError, "got an unexpected .* Did you mean 'top_n'", {"topn": 1}),
    )
    def test_bad_arguments(self, error, message, arguments):
        with self.assertRaisesRegex(error, f"next_token: {message}"):
            jaxdecode.next_token(KEY, np.zeros((2, 4)), **arguments)


if __name__ == "__main__":
    absltest.main()
