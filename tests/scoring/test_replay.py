"""entropy, and logprobs over the ids that a draw kept: values, gradients and memory."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.scoring import sums
from tests.oracles import step as oracle
from tests.oracles.sampling import survivors
from tests.util import awkward_logits, each_implementation

ROWS, WIDTH = 6, 40
TEMPERATURE = np.float32([0.7, 1, 2, 0, 1.3, 1])
FILTERS = {"top_k": np.int32([5, 0, 0, 0, 9, 0]), "top_p": np.float32([1, 0.8, 1, 1, 0.9, 1])}


def both(logits, temperature, tokens, **options):
    options["temperature"] = temperature
    values = jaxdecode.logprobs(logits, tokens, **options), jaxdecode.entropy(logits, **options)
    return jnp.stack(values, axis=-1)


def weighted(*args, **options):
    return (both(*args, **options) @ jnp.float32([1, 0.5])).sum()


def random_replay(seed):
    """Lists with repeats, stray ids and an overflow. The scored token need not be in its list."""
    rng = np.random.default_rng(seed)
    logits = awkward_logits(seed, ROWS, WIDTH) + rng.uniform(0, 0.3, (ROWS, WIDTH))
    kept = rng.integers(-3, WIDTH + 3, (ROWS, 12), np.int32)
    kept[:, 0], kept[4], kept[1, 1:] = 0, -1, WIDTH
    tokens = np.where(np.isfinite(logits), rng.random(logits.shape), -1).argmax(1)
    tokens[3] = logits[3].argmax()
    return logits.astype(np.float32), tokens.astype(np.int32), kept


class ReplayTest(parameterized.TestCase):
    def assert_matches(self, logits, tokens, masks, **options):
        """`masks` has each row's survivors, for the logprob and for the entropy."""
        got = both(logits, TEMPERATURE, tokens, **options)
        slopes = jax.grad(weighted, (0, 1))(logits, TEMPERATURE, tokens, **options)
        for row, (scored, spread) in enumerate(masks):

            def expected(point, row=row, scored=scored, spread=spread):
                x, temperature = point[:-1], point[-1] * (TEMPERATURE[row] > 0)
                logprob = oracle.logprobs(x, scored, temperature)[tokens[row]]
                return np.array([logprob, oracle.entropy(x, spread, temperature)])

            point = np.float64([*logits[row], TEMPERATURE[row]])
            np.testing.assert_allclose(got[row], expected(point), 1e-5, 1e-5)
            gradient = oracle.slopes(expected, point) @ [1, 0.5]
            np.testing.assert_allclose([*slopes[0][row], slopes[1][row]], gradient, 1e-4, 1e-5)
        return slopes

    @each_implementation
    @pytest.mark.ci("interpret")
    @pytest.mark.quick("native")
    def test_kept_matches_the_oracle(self, implementation):
        for seed in range(1 if implementation == "interpret" else 5):
            logits, tokens, kept = random_replay(seed)
            masks = [
                (oracle.replayed(WIDTH, ids, token), oracle.replayed(WIDTH, ids))
                for ids, token in zip(kept, tokens, strict=True)
            ]
            self.assert_matches(logits, tokens, masks, kept=kept, implementation=implementation)

    def test_filters_match_the_oracle(self):
        for seed in range(5):
            logits = random_replay(seed)[0]
            rows = zip(logits, TEMPERATURE, *FILTERS.values(), strict=True)
            masks = [[survivors(*row)] * 2 for row in rows]
            self.assert_matches(logits, logits.argmax(1), masks, **FILTERS)

    @parameterized.parameters(True, False)
    @pytest.mark.ci
    def test_forward_mode_and_second_derivatives(self, replays):
        logits, tokens, kept = random_replay(0)
        options = {"kept": kept[0]} if replays else {}
        masks = [oracle.replayed(WIDTH, kept[0], t) | (not replays) for t in (tokens[0], -1)]

        def ours(x, temperature):
            return weighted(x, temperature, tokens[0], **options)

        def stock(x, temperature):
            scored, spread = (jax.nn.log_softmax(jnp.where(m, x / temperature, -99)) for m in masks)
            return scored[tokens[0]] - 0.5 * (jnp.exp(spread) * spread).sum()

        for derivative in (jax.jacfwd, jax.hessian):
            got, expected = (
                jax.jit(derivative(f, (0, 1)))(logits[0] / 4, 0.7) for f in (ours, stock)
            )
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), got, expected)

    def test_the_trainer_cuts_a_sampled_token(self):
        rollout, trainer = np.log([0.899, 0.101]), np.log([0.901, 0.099])
        kept = jaxdecode.next_token(jax.random.key(0), rollout, top_p=0.9, max_kept=2).kept
        self.assertEqual(jaxdecode.logprobs(trainer, 1, top_p=0.9), -np.inf)
        np.testing.assert_allclose(jaxdecode.logprobs(trainer, 1, kept=kept), np.log(0.099), 1e-6)

    def test_replay_on_noisy_logits_is_finite(self):
        rng = np.random.default_rng(0)
        logits = (rng.uniform(1, 4, (8, 64, 1)) * rng.normal(size=(8, 64, 300))).astype(np.float32)
        drawn = jaxdecode.next_token(jax.random.key(0), logits, top_p=0.8, max_kept=64)
        overflowed = np.asarray(drawn.kept_count) > 64
        self.assertTrue(0 < overflowed.mean() < 0.5)
        same = jaxdecode.logprobs(logits, drawn.token, kept=drawn.kept)
        np.testing.assert_allclose(same[~overflowed], drawn.logprob[~overflowed], atol=1e-5)
        noisy = logits + rng.normal(scale=0.2, size=logits.shape)
        self.assertFalse(np.isfinite(jaxdecode.logprobs(noisy, drawn.token, top_p=0.8)).all())
        self.assertTrue(np.isfinite(jaxdecode.logprobs(noisy, drawn.token, kept=drawn.kept)).all())

    @pytest.mark.ci
    def test_bad_rows_and_padding_have_zero_gradient(self):
        logits = np.float32([[0, 1, np.nan], [0, 1, np.nan], [0, 1, 2], [np.nan] * 3, [0, 1, 2]])
        tokens, kept = np.int32([0, 0, 3, -1, 0]), [[0, 1], [0, 2], [0, 1], [-1, -1], [0, 1]]
        temperature = jnp.float32([1, 1, 1, 1, -1])

        def score(x):
            options = {"kept": kept, "temperature": temperature}
            spread = jaxdecode.entropy(x, where=(tokens >= 0) & (tokens < 3), **options)
            return jnp.stack([jaxdecode.logprobs(x, tokens, **options), spread])

        np.testing.assert_array_equal(
            score(logits)[:, 1:], [[np.nan, np.nan, 0, np.nan], [np.nan, 0, 0, np.nan]]
        )
        for differentiate in (jax.jacfwd, jax.jacrev):
            jacobian = np.array(differentiate(score)(logits))
            self.assertTrue(np.isfinite(jacobian).all() and jacobian[:, 0, 0, :2].all())
            jacobian[:, 0, 0, :2] = 0
            self.assertFalse(jacobian.any())

    def test_entropy_beside_a_finite_mask(self):
        logits = np.float32([2, 1, 0, np.finfo(np.float32).min])
        expected = oracle.slopes(lambda t: oracle.entropy([2, 1, 0], True, t[0]), np.array([0.7]))
        for differentiate in (jax.jacfwd, jax.jacrev):
            slope = differentiate(lambda t: jaxdecode.entropy(logits, temperature=t))(0.7)
            np.testing.assert_allclose(slope, expected[0], 1e-4)

    def test_the_gradient_of_a_likely_token_survives_bfloat16(self):
        gradient = jax.grad(jaxdecode.logprobs)(jnp.bfloat16([8, 0]), 0)
        np.testing.assert_allclose(np.float64(gradient), np.array([1, -1]) / (1 + np.e**8), 2**-7)

    def test_only_a_scored_overflow_reads_the_whole_row(self):
        passes, measure = [], sums.best_members

        def counted(*args):
            jax.debug.callback(lambda: passes.append(None))
            return measure(*args)

        self.enter_context(mock.patch.object(sums, "best_members", counted))
        logits, kept = np.zeros((2, 1, 11), np.float32), np.int32([[[1, 2]], [[-1, -1]]])

        @jax.jit
        @jax.vmap
        def score(x, tokens, kept):
            spread = jaxdecode.entropy(x, kept=kept, where=tokens >= 0)
            return jaxdecode.logprobs(x, tokens, kept=kept) - spread

        for last, expected, count in ((-1, 0, 0), (5, -2 * np.log(11), 2)):
            got = score(logits, np.int32([[1], [last]]), kept)
            np.testing.assert_allclose(got[:, 0], [-2 * np.log(2), expected], 1e-6)
            jax.effects_barrier()
            self.assertLen(passes, count)

    @parameterized.product(max_kept=(0, 64), width=(50257, 151936))
    @pytest.mark.ci
    def test_the_gradient_stores_nothing_as_wide_as_the_logits(self, max_kept, width):
        logits = jax.ShapeDtypeStruct((4, 64, width), jnp.bfloat16)
        tokens = jax.ShapeDtypeStruct(logits.shape[:2], jnp.int32)
        kept = jax.ShapeDtypeStruct((*tokens.shape, max_kept), jnp.int32) if max_kept else None

        def loss(x, tokens, kept):
            return weighted(x, 0.7, tokens, kept=kept)

        residuals = jax.eval_shape(
            lambda x, *r: jax.vjp(lambda x: loss(x, *r), x)[1], logits, tokens, kept
        )
        wide = {x.dtype for x in jax.tree.leaves(residuals) if x.size >= logits.size}
        self.assertEqual(wide, {logits.dtype})
        if jax.default_backend() != "cpu":
            return  # tests/kernels/test_compiled.py has the scratch of an accelerator's compiler.
        program = jax.jit(jax.value_and_grad(loss)).lower(logits, tokens, kept).compile()
        share = 0.25 if jax.__version_info__ >= (0, 11) else 1.25  # 0.10 copies them in bfloat16.
        self.assertLess(program.memory_analysis().temp_size_in_bytes, share * logits.size * 2)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "logprobs: top_p must be left out when kept"):
            jaxdecode.logprobs([1.0, 2.0], 0, kept=[0], top_p=0.9)
        with self.assertRaisesRegex(ValueError, r"entropy: kept must be of shape \[..., K\]"):
            jaxdecode.entropy([1.0, 2.0], kept=[[0], [1]])
        with self.assertRaisesRegex(TypeError, "entropy: where must be bool"):
            jaxdecode.entropy([1.0, 2.0], where=1)


if __name__ == "__main__":
    absltest.main()
