"""`propose_draft` against a search with Python lists."""

import jax
import numpy as np
from absl.testing import parameterized

import jaxdecode
from tests.oracles import decoding


class ProposeDraftTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("the_longest_suffix_wins", [2, 7, 1, 2, 3, 1, 2], [3, 1, 2]),
        ("then_the_first_occurrence", [1, 5, 1, 6, 1], [5, 1, 6]),
        ("no_suffix_is_longer_than_max_ngram", [2, 3, 4, 8, 1, 2, 3, 4, 9, 1, 2, 3, 4], [8, 1, 2]),
        ("a_run_overlaps_itself", [4, 4], [4, -1, -1]),
        ("padding_is_skipped", [-1, 1, -1, 2, 3, 1, -1, 2, -1], [3, 1, 2]),
        ("a_new_token", [1, 2, 1, 3], [-1] * 3),
        ("one_token", [1], [-1] * 3),
        ("only_padding", [-1, -1, -1], [-1] * 3),
        ("no_tokens", [], [-1] * 3),
    )
    def test_by_hand(self, tokens, expected):
        self.assertEqual(decoding.propose_draft(tokens, 3, 3), expected)
        self.assertEqual(jaxdecode.propose_draft(tokens, max_draft=3).tolist(), expected)

    @parameterized.parameters((0, 1), (1, 1), (4, 3), (40, 2), (3, 11), (2, 100))
    def test_random_rows(self, max_draft, max_ngram):
        rng = np.random.default_rng(max_draft)
        tokens = rng.integers(rng.choice([2, 5, 30], (3, 50, 1)), size=(3, 50, 30))
        tokens[rng.random(tokens.shape) < rng.choice([0, 0.2, 0.9], (3, 50, 1))] = -1
        expected = [[decoding.propose_draft(r, max_draft, max_ngram) for r in x] for x in tokens]

        def propose(tokens):
            return jaxdecode.propose_draft(tokens, max_draft=max_draft, max_ngram=max_ngram)

        self.assertEqual(propose(tokens).tolist(), expected)
        self.assertEqual(jax.jit(jax.vmap(propose))(tokens).tolist(), expected)

    @parameterized.parameters(
        ({"tokens": [1.5]}, "tokens must be"),
        ({"tokens": 3}, "tokens must be of shape"),
        ({"max_draft": -1}, "max_draft must be at least 0"),
        ({"max_ngram": 0}, "max_ngram must be at least 1"),
    )
    def test_bad_arguments(self, change, message):
        with self.assertRaisesRegex((TypeError, ValueError), "propose_draft: " + message):
            jaxdecode.propose_draft(**{"tokens": [1, 1], "max_draft": 2} | change)
