"""Each ready-made rule, against a float64 oracle and against transformers' records."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_allclose, assert_array_equal

import jaxdecode
from jaxdecode import Rule
from jaxdecode.rules import Epsilon, Eta, SequenceBias, StopLoops, TopNSigma, TypicalP, Xtc
from tests.hard_rows import hard_rows
from tests.oracles import decoding, sampling
from tests.oracles import rules as oracle
from tests.util import DATA

KEY = jax.random.key(0)
RECORDS = np.load(DATA / "warpers.npz")  # Rows of SmolLM2, from tests/record/warpers.py.
REAL = RECORDS["logits"].astype(np.float32)
VOCAB, SLACK = REAL.shape[1], 2e-5
FILTERS = {
    "typical_p": (TypicalP, oracle.typical_p, (0.2, 0.9)),
    "epsilon": (Epsilon, oracle.epsilon, (3e-4, 0.9)),
    "eta": (Eta, oracle.eta, (3e-4, 0.1)),
    "xtc": (lambda threshold: Xtc(1.0, threshold), oracle.xtc, (0.01, 0.1)),
}


def survivors(logits, rule, **options):
    step = jaxdecode.next_token(KEY, logits, rules=[rule], max_kept=logits.shape[1], **options)
    masks = np.zeros((len(logits), logits.shape[1] + 1), bool)
    np.put_along_axis(masks, np.asarray(step.kept), True, 1)
    return masks[:, :-1]


class FilterTest(parameterized.TestCase):
    def assert_between(self, got, oracle_with):
        inner, outer = oracle_with(-SLACK), oracle_with(SLACK)
        self.assertEmpty(np.flatnonzero(inner & outer & ~got))
        self.assertEmpty(np.flatnonzero(got & ~inner & ~outer))

    def check(self, name, logits, **options):
        make, keeps, values = FILTERS[name]
        for value in values:
            got = survivors(logits, make(value), **options)
            for row, own in zip(logits, got, strict=True):
                probs = sampling.probabilities(row, **options)
                self.assert_between(own, lambda slack: keeps(probs, value, slack))  # noqa: B023
            if not options and name != "xtc":  # transformers has no XTC.
                theirs = np.unpackbits(RECORDS[f"{name}_{value}"], axis=1, count=VOCAB)
                assert_array_equal(got, theirs)

    @parameterized.parameters(*FILTERS)
    def test_real_rows(self, name):
        self.check(name, REAL)

    @parameterized.parameters(*FILTERS)
    @pytest.mark.ci
    def test_after_a_top_k(self, name):
        self.check(name, REAL, top_k=50, top_p=0.99, temperature=1.3)

    @pytest.mark.ci
    def test_typical_p_on_ties_and_extremes(self):
        self.check("typical_p", np.stack(list(hard_rows(9000).values())), temperature=0.9)

    def test_top_n_sigma_ignores_bans_and_the_temperature(self):
        logits = np.where(np.arange(VOCAB) % 3, REAL, -np.inf).astype(np.float32)
        for n, temperature in ((0, 0.5), (1, 0.5), (1, 3.0), (3, 3.0)):
            got = survivors(logits, TopNSigma(n), temperature=temperature)
            for row, own in zip(logits, got, strict=True):
                self.assert_between(own, lambda slack: oracle.top_n_sigma(row, n, slack))  # noqa: B023

    @pytest.mark.ci
    def test_xtc_acts_with_its_probability(self):
        logits = np.log(np.tile(np.float32([0.3, 0.1, 0.3, 0.3]), (4000, 1)))
        got = survivors(logits, Xtc(0.3, 0.2))
        self.assertEqual(set(map(tuple, got.tolist())), {(1, 1, 1, 1), (0, 1, 0, 1)})
        self.assertBetween(1 - got[:, 0].mean(), 0.27, 0.33)


class HistoryTest(parameterized.TestCase):
    def test_sequence_bias(self):
        rng, rows = np.random.default_rng(0), 64
        logits, history = rng.standard_normal((rows, 3), np.float32), rng.integers(-1, 3, (rows, 4))
        sequences = [
            [rng.integers(3, size=n).tolist() for n in rng.integers(1, 4, size=row % 5)]
            for row in range(rows)
        ]
        biases = [rng.normal(size=len(own)).tolist() for own in sequences]
        rule = Rule.stack(list(map(SequenceBias, sequences, biases)))
        tokens = {"prompt_tokens": history[:, :2], "output_tokens": history[:, 2:]}
        step = jaxdecode.next_token(KEY, logits, rules=[rule], repetition=2.0, top_n=3, **tokens)
        for row, said in enumerate(history):
            x = logits[row] + oracle.sequence_bias(3, said[said >= 0], sequences[row], biases[row])
            x = np.where(np.isin(range(3), said), np.where(x > 0, x / 2, x * 2), x)
            assert_allclose(
                step.top_logprobs[row], decoding.log_softmax(x)[step.top_tokens[row]], atol=1e-5
            )

    def test_sequence_bias_of_transformers(self):
        rule = SequenceBias([[7, 8, 9], [8, 9], [9], [6, 10]], [1.0, 2.0, -0.5, 4.0])
        step = jaxdecode.next_token(
            KEY, REAL[0, :16], rules=[rule], prompt_tokens=[6, 7, 8], top_n=16
        )
        theirs = decoding.log_softmax(RECORDS["sequence_bias"].astype(float))
        assert_allclose(step.top_logprobs, theirs[step.top_tokens], atol=1e-5)

    @parameterized.parameters((1, 2), (3, 2), (2, 3))
    def test_stop_loops(self, max_period, repeats):
        def stops(output, length):
            output = jax.numpy.where(np.arange(8) < length, output, -1)
            history = jaxdecode.History(np.zeros(4, np.int32), output, length, None, 2)
            return StopLoops(max_period, repeats).stops(history)

        rng = np.random.default_rng(0)
        outputs, lengths = rng.integers(2, size=(300, 8)), rng.integers(1, 9, size=300)
        expected = [
            oracle.loops(x[:n].tolist(), max_period, repeats)
            for x, n in zip(outputs, lengths, strict=True)
        ]
        self.assertEqual(jax.jit(jax.vmap(stops))(outputs, lengths).tolist(), expected)
