import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import sampling as oracle
from tests.util import IMPLEMENTATIONS, awkward_logits

KEY = jax.random.key(0)
DRAWS, DRAFTS, WIDTH = 12000, 2, 5
RNG = np.random.default_rng(0)
# Markov models: the row for each previous token. Every chain starts after token 0.
TARGET = RNG.normal(size=(WIDTH, WIDTH)).astype(np.float32)
DRAFTERS = {
    "good": jax.nn.softmax(TARGET + 0.3 * RNG.normal(size=TARGET.shape)),
    "bad": jax.nn.softmax(-2 * TARGET),
    "deterministic": np.eye(WIDTH)[TARGET.argmax(-1)],
}


def certain(*tokens):
    return np.where(np.eye(WIDTH)[list(tokens)] > 0, 0, -np.inf)


class VerifyDraftTest(parameterized.TestCase):
    @parameterized.product(
        drafter=list(DRAFTERS), sampling=[{}, {"temperature": 1.5, "top_k": 4, "top_p": 0.8}]
    )
    def test_keeps_the_joint_distribution(self, drafter, sampling):
        rng = np.random.default_rng(1)
        q = np.asarray(DRAFTERS[drafter], np.float64)
        p = np.stack([oracle.probabilities(row, **sampling) for row in TARGET])

        def step(table, previous):
            return (rng.random((DRAWS, 1)) > table[previous].cumsum(-1)[:, :-1]).sum(-1)

        context = np.zeros((DRAWS, DRAFTS + 1), int)
        for i in range(DRAFTS):
            context[:, i + 1] = step(q, context[:, i])
        probs = None if drafter == "deterministic" else q[context[:, :-1]]
        got = jaxdecode.verify_draft(KEY, TARGET[context], context[:, 1:], probs, **sampling)
        tokens = np.array(got.tokens)
        np.testing.assert_array_equal(got.count, (tokens >= 0).sum(-1))
        # Let the target finish each chain. All three tokens must then look like its own.
        for i in range(1, DRAFTS + 1):
            tokens[:, i] = np.where(tokens[:, i] < 0, step(p, tokens[:, i - 1]), tokens[:, i])
        joint = np.einsum("a,ab,bc->abc", p[0], p, p).ravel()
        self.assertLess(oracle.chi_square_z(tokens @ [WIDTH**2, WIDTH, 1], joint), 4.0)
        accepted = np.minimum(p[0], q[0]).sum()
        self.assertAlmostEqual(np.mean(got.count > 1), accepted, delta=0.02)

    @parameterized.named_parameters(
        (f"{'drawn' if drawn else 'fixed'}_{name}", name, drawn)
        for name in IMPLEMENTATIONS
        for drawn in (False, True)
    )
    @pytest.mark.ci("interpret")
    @pytest.mark.full("fixed_interpret")
    def test_cases(self, implementation, drawn):
        cases = [
            ([1, 2], [1, 2, 3]),
            ([1, 0], [1, 2, -1]),
            ([0, 2], [1, -1, -1]),  # The target gives the draft no probability.
            ([1, -1], [1, 2, -1]),
            ([-1, 2], [1, -1, -1]),
            ([1 + WIDTH, 2], [1, -1, -1]),
            ([1 - WIDTH, 2], [1, -1, -1]),
            ([1, 2], [-1, -1, -1]),  # It reaches a NaN.
            ([0, 2], [1, -1, -1]),  # It stops before one.
            ([1, 0], [1, 2, -1]),  # Greedy.
        ]
        drafts, expected = map(np.array, zip(*cases, strict=True))
        logits = np.tile(certain(1, 2, 3), (len(cases), 1, 1))
        logits[7:9, 1, 4] = np.nan
        logits[9] = np.exp(logits[9]) * 0.01
        got = jaxdecode.verify_draft(
            KEY,
            logits,
            drafts,
            np.full((len(cases), 2, WIDTH), 1 / WIDTH) if drawn else None,
            temperature=[1] * 9 + [0],
            implementation=implementation,
        )
        np.testing.assert_array_equal(got.tokens, expected)
        np.testing.assert_array_equal(got.count, (expected >= 0).sum(-1))

    def test_bad_draft_probabilities_spoil_their_row(self):
        probs = jnp.full((2, 1, WIDTH), 1 / WIDTH).at[0, 0, 3].set(jnp.nan)
        got = jaxdecode.verify_draft(KEY, np.stack([certain(1, 2)] * 2), [[1], [1]], probs)
        self.assertEqual(got.tokens.tolist(), [[-1, -1], [1, 2]])

    def test_a_draft_that_could_not_have_been_drawn_spoils_its_row(self):
        logits = np.tile(certain(1, 2, 3), (5, 1, 1))
        logits[0, 0, 0] = np.log(1e-23)
        drafts = [[0, 2], [1, 2], [1, 2], [0, 2], [1, 2]]
        probs = np.full((5, 2, WIDTH), 1 / WIDTH)
        probs[0, 0, 0] = probs[1, 0, 1] = probs[2, 1, 2] = 0
        probs[3, 1, 2] = probs[4, :, 4] = 0  # After a rejection, and at a token that was not drawn.
        got = jaxdecode.verify_draft(KEY, logits, drafts, probs)
        self.assertEqual(got.count.tolist(), [0, 0, 0, 1, 3])
        self.assertEqual(got.tokens.tolist(), [[-1] * 3] * 3 + [[1, -1, -1], [1, 2, 3]])

    @parameterized.parameters("one key", "a key per row", "split by the caller")
    def test_the_draft_may_use_the_same_key(self, how):
        p, q = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.6, 0.1, 0.25, 0.05])
        key = KEY if how == "one key" else jax.random.split(KEY, DRAWS)
        draft_key = jax.vmap(jax.random.split)(key)[:, 0] if how == "split by the caller" else key
        probs = np.tile(q, (DRAWS, 1, 1))
        draft = jaxdecode.sample(draft_key, np.log(probs[:, 0]))[:, None]
        got = jaxdecode.verify_draft(key, np.log(np.tile(p, (DRAWS, 2, 1))), draft, probs)
        self.assertLess(oracle.chi_square_z(got.tokens[:, 0], p), 4.0)

    @pytest.mark.native
    @pytest.mark.ci
    def test_native_and_xla_agree_on_long_rows(self):
        rng, logits = np.random.default_rng(2), awkward_logits(2, 600, 300).reshape(200, 3, 300)
        probs = np.array(jax.nn.softmax(logits[:, :2] + rng.normal(size=(200, 2, 300))))
        drafts = jaxdecode.sample(KEY, jnp.log(probs)).at[:20, 1].set(-1)
        probs[20:25, 0, -1] = -1e-3, -1e-40, np.inf, np.nan, -0.0
        probs[30:60] *= 1e3  # It leaves no residual.
        settings = {"temperature": rng.choice([0, 1, 3], 200), "top_p": rng.choice([1, 0.83], 200)}
        arguments = KEY, logits, drafts, probs.astype(jnp.bfloat16)
        native, xla = (
            jaxdecode.verify_draft(*arguments, **settings, implementation=name)
            for name in ("native", "xla")
        )
        np.testing.assert_array_equal(native.tokens, xla.tokens)
        self.assertEqual(set(native.count[30:].tolist()), {1, 2, 3})
        self.assertEqual(native.count[20:24].tolist(), [0, 0, 0, 0])

    def test_draws_from_the_target_if_the_draft_leaves_no_residual(self):
        p, probs = np.array([0.0, 0.2, 0.3, 0.5]), np.ones((DRAWS, 1, 4))
        with np.errstate(divide="ignore"):
            logits = np.log(np.tile(p, (DRAWS, 2, 1)))
        got = jaxdecode.verify_draft(KEY, logits, np.zeros((DRAWS, 1), int), probs)
        self.assertLess(oracle.chi_square_z(got.tokens[:, 0], p), 4.0)

    def test_can_be_called_in_a_function_that_is_differentiated(self):
        def loss(x):
            count = jaxdecode.verify_draft(KEY, x, [1], jax.nn.softmax(x[:1])).count
            return x.sum() * jnp.float32(count)

        np.testing.assert_array_equal(jax.grad(loss)(jnp.zeros((2, WIDTH))), 2)

    @parameterized.named_parameters(("fixed", None), ("drawn", np.zeros((0, WIDTH))))
    def test_no_drafts(self, probs):
        got = jaxdecode.verify_draft(KEY, certain(4), [], probs)
        self.assertEqual((got.tokens.tolist(), int(got.count)), ([4], 1))


if __name__ == "__main__":
    absltest.main()
