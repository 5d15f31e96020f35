"""No row makes a search, or rejection sampling, run long."""

from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.sampling import draws, ranking
from jaxdecode.xla import bisection


class BoundedWorkTest(parameterized.TestCase):
    @parameterized.parameters(("equal", 20), ("wide", 20 + 40 + 18))
    def test_search_takes_few_probes(self, kind, most):
        size = 2**18
        values = np.zeros(size) if kind == "equal" else np.geomspace(1e30, 1e-30, size).round(25)
        ordinals, ids, probes = ranking.to_ordinal(jnp.asarray(values)), jnp.arange(size), []

        def measure(cut):
            probes.append(cut)
            return ranking.Tally(cut.keeps(ordinals, ids).sum(), jnp.float32(0))

        with jax.disable_jit():
            _, tally = bisection.shortest_prefix(
                measure,
                ranking.Goal(size - 99, np.inf, jnp.int32(ranking.MIN_ORDINAL)),
                top=ordinals.max(),
                size=size,
                dtype=jnp.float32,
            )
        self.assertEqual(tally.tokens, size - 99)
        self.assertLessEqual(len(probes), most)

    def test_rejection_takes_few_rounds(self):
        rounds = []

        def propose(row, key, number, *rest, real=draws._propose):
            jax.debug.callback(rounds.append, number)
            return real(row, key, number, *rest)

        with mock.patch.object(draws, "_propose", propose):
            logits = np.zeros((2, 2**16))  # A shape of its own, so that it is traced afresh.
            how = {"top_p": [0.01, 1e-6], "implementation": "xla"}
            tokens = jaxdecode.sample(jax.random.key(0), logits, **how).tolist()
        self.assertTrue(0 <= tokens[0] <= 655 and tokens[1] == 0, tokens)
        self.assertBetween(max(rounds), 2, draws.MAX_ROUNDS)


if __name__ == "__main__":
    absltest.main()
