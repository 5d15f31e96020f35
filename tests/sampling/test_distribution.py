"""That draws have the right distribution. The kernels are held to these tokens elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import sampling as oracle

LIMIT = 4.0  # Standard deviations.
DRAWS, WIDTH = 8000, 600
LOGITS = np.round(np.random.default_rng(0).normal(size=WIDTH) * 1.5, 1).astype(np.float32)


def draw(seed, logits=LOGITS, **sampling):
    return jaxdecode.sample(jax.random.key(seed), np.tile(logits, (DRAWS, 1)), **sampling)


class SampleTest(parameterized.TestCase):
    SETTINGS = (
        {},
        {"temperature": 0.6},
        {"top_k": 20},
        {"top_k": 150, "temperature": 2.0},
        {"top_k": 300, "temperature": 5.0},
        {"top_p": 0.7},
        {"top_p": 0.01, "temperature": 30.0},  # Often runs out of rounds.
        {"min_p": 0.1},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "temperature": 1.3},
        {"top_k": 400, "top_p": 0.6, "temperature": 3.0},
        {"top_p": 0.8, "min_p": 0.05},
        {"top_p": 0.8, "min_p": 0.05, "min_p_first": True},
        {"top_k": 40, "top_p": 0.2, "top_p_first": True},
        {"top_k": 300, "top_p": 0.9, "temperature": 3.0, "top_p_first": True},
    )

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    @pytest.mark.ci("xla")
    def test_chi_square(self, implementation):
        # Arrays, so that settings share a compiled program.
        off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        for sampling in self.SETTINGS:
            traced = sampling | {name: np.array(sampling.get(name, off[name])) for name in off}
            tokens = draw(1, **traced, implementation=implementation)
            probs = oracle.probabilities(LOGITS, **sampling)
            self.assertLess(oracle.chi_square_z(tokens, probs), LIMIT, sampling)

    def test_chi_square_catches_a_skewed_sampler(self):
        probs = oracle.probabilities(LOGITS)
        self.assertGreater(oracle.chi_square_z(draw(1, temperature=1.15), probs), LIMIT)
        self.assertGreater(oracle.chi_square_z(draw(1, top_p=0.95), probs), LIMIT)

    def test_a_token_on_the_top_p_boundary_is_not_favoured(self):
        logits = np.where(np.arange(WIDTH) % 150 == 0, 0, -np.inf).astype(np.float32)
        for top_p in (0.5, 0.50001):
            probs = oracle.probabilities(logits, top_p=top_p)
            self.assertLess(oracle.chi_square_z(draw(2, logits, top_p=top_p), probs), LIMIT)

    @parameterized.parameters({}, {"top_p": 0.6})
    def test_groups_that_share_a_column(self, **sampling):
        """Past 16,384 tokens, a draw picks a column of groups and then a group within it."""
        ids = np.add.outer(np.add.outer([0, 16384, 32768], [0, 128]), [0, 1, 2]).ravel()
        logits = np.full(33000, -np.inf, np.float32)
        logits[ids] = LOGITS[: len(ids)] / 2
        batch = jnp.tile(logits, (500, 1))
        tokens = [jaxdecode.sample(jax.random.key(i), batch, **sampling) for i in range(12)]
        self.assertLess(
            oracle.chi_square_z(tokens, oracle.probabilities(logits, **sampling)), LIMIT
        )

    @parameterized.named_parameters(("xla", "xla", 10), ("native", "native", 40))
    @pytest.mark.ci("xla")
    def test_a_long_faint_tail_gets_its_share(self, implementation, batches):
        """Each tail token is too faint to move a float32 sum that holds the best one."""
        logits = jnp.full((500, 2**17 + 1), -17.0, jnp.bfloat16).at[:, 0].set(0)
        keys = jax.random.split(jax.random.key(3), batches)
        tokens = np.stack(
            [jaxdecode.sample(k, logits, implementation=implementation) for k in keys]
        )
        tail = 2**17 * np.exp(-17.0)
        expected = tokens.size * tail / (1 + tail)
        self.assertLess(abs((tokens > 0).sum() - expected), LIMIT * np.sqrt(expected))
        self.assertGreater(len(np.unique(tokens // 128)), expected / 3)


class KeysTest(parameterized.TestCase):
    def test_a_row_is_the_same_in_any_batch(self):
        keys = jax.random.split(jax.random.key(4), 6)
        top_k = jnp.array([0, 0, 0, 9, 100, 500])

        def flat(key, top_k):
            return jaxdecode.sample(key, jnp.zeros((*key.shape, 1000)), top_k=top_k, top_p=0.5)

        together = flat(keys, top_k)
        self.assertGreater(len(set(together.tolist())), 3)
        np.testing.assert_array_equal(list(map(flat, keys, top_k)), together)
        np.testing.assert_array_equal(flat(keys[::-1], top_k[::-1])[::-1], together)
        np.testing.assert_array_equal(jax.vmap(flat)(keys, top_k), together)

    def test_raw_and_other_kinds_of_key(self):
        logits = np.tile(LOGITS, (DRAWS, 1))
        np.testing.assert_array_equal(jaxdecode.sample(jax.random.PRNGKey(5), logits), draw(5))
        tokens = jaxdecode.sample(jax.random.split(jax.random.key(5, impl="rbg"), DRAWS), logits)
        self.assertLess(oracle.chi_square_z(tokens, oracle.probabilities(LOGITS)), LIMIT)


if __name__ == "__main__":
    absltest.main()
