"""Rules in `next_token`: the order of their effects, their draws, and their errors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jaxdecode
from jaxdecode import Rule
from jaxdecode.rules import Epsilon, Eta, SequenceBias, StopLoops, TopNSigma, TypicalP, Xtc
from tests.oracles import rules as oracle
from tests.oracles import sampling
from tests.rules.own import At, Before, Echo, Never, Noisy, Parity, Scaled, Until
from tests.util import each_implementation, make_mesh

ROWS, VOCAB = 4, 300
KEY = jax.random.key(0)
LOGITS = 2 * np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32)
OUTPUT = np.int32([[5, -1, 5, 7]] * ROWS)
EVERY_KIND = (
    Never([1, 2]),
    Before([5, 7, 7], -3.0),
    Echo(2.0),
    Rule.stack([None, At(3, 2), At(0, 2), None]),
    Scaled(0.5),
    Rule.stack([Parity(1), Parity(1), None, Parity(0)]),
    Epsilon(0.02),
)
OPTIONS = {"output_tokens": OUTPUT, "repetition": 2.0, "bias_ids": [5], "bias": 1.0, "top_k": 40}


def distribution(step):
    """Each row's probabilities, from a report of its best tokens."""
    probs = np.zeros((len(step.token), VOCAB + 1))
    np.put_along_axis(probs, np.asarray(step.top_tokens), np.exp(step.top_logprobs), 1)
    return probs[:, :-1]


def expected(row):
    if row == 1:  # Forced, in spite of a ban and of the rules that come after.
        return np.eye(VOCAB)[2]
    x = LOGITS[row].astype(float)
    x[[5, 7]] += -3 + 1, -6
    x[[5, 7]] *= np.where(x[[5, 7]] > 0, 0.5, 2)
    x[[5, 7]] += 4, 2
    x[[1, 2]] = -np.inf
    probs = sampling.probabilities(x / 2, top_k=40)
    probs *= {0: np.arange(VOCAB) % 2, 2: 1, 3: 1 - np.arange(VOCAB) % 2}[row]
    probs *= oracle.epsilon(probs / probs.sum(), 0.02)
    return probs / probs.sum()


def every_kind(logits, **options):
    return jaxdecode.next_token(KEY, logits, rules=EVERY_KIND, top_n=40, **OPTIONS | options)


class StepTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.quick("native")
    @pytest.mark.ci("xla")
    @pytest.mark.full("interpret")
    def test_the_order_of_effects(self, implementation):
        step = every_kind(LOGITS, max_kept=40, implementation=implementation)
        probs = np.array([expected(row) for row in range(ROWS)])
        assert_allclose(distribution(step), probs, atol=1e-6)
        assert_allclose(np.exp(step.logprob), probs[np.arange(ROWS), step.token], rtol=1e-5)
        for kept, row in zip(step.kept.tolist(), probs, strict=True):
            self.assertCountEqual(set(kept) - {-1}, np.flatnonzero(row))

    @pytest.mark.ci
    def test_a_raw_report_is_the_models_own(self):
        step = every_kind(LOGITS, report="raw")
        assert_array_equal(step.token, every_kind(LOGITS).token)
        assert_allclose(step.logprob, jaxdecode.logprobs(LOGITS, step.token), rtol=1e-5)
        assert_array_equal(step.top_tokens, np.argsort(-LOGITS)[:, :40])

    @parameterized.parameters(0, 20)
    def test_draws_follow_the_kept_distribution(self, top_k):
        draws, options = 20_000, {"top_k": top_k, "top_p": 0.95, "temperature": 1.5}
        rows = np.tile(LOGITS[0], (draws, 1))
        step = jaxdecode.next_token(KEY, rows, rules=[TypicalP(0.5)], report=None, **options)
        probs = sampling.probabilities(LOGITS[0], **options)
        probs *= oracle.typical_p(probs, 0.5)
        self.assertLess(sampling.chi_square_z(step.token, probs / probs.sum()), 4)
        # A token that the rule keeps is the one that the row would have drawn without it.
        plain = np.asarray(jaxdecode.sample(KEY, rows, **options))
        assert_array_equal(np.asarray(step.token)[probs[plain] > 0], plain[probs[plain] > 0])

    @pytest.mark.ci
    def test_a_rules_key_is_independent_of_the_draw_and_of_other_rules(self):
        class Coin(Rule):
            weight: int

            def biases(self, history):
                return [0, 1], jnp.full(
                    2, jnp.float32(self.weight * jax.random.bernoulli(history.key))
                )

        logits = np.zeros((20_000, 3), np.float32)
        step = jaxdecode.next_token(KEY, logits, rules=[Coin(np.True_), Coin(np.True_)], top_n=3)
        heads = np.rint(step.top_logprobs[:, 0] - step.top_logprobs[:, 2]).astype(int)
        probs = np.exp(np.outer(range(3), [1, 1, 0]))
        probs *= np.c_[[0.25, 0.5, 0.25]] / probs.sum(1, keepdims=True)
        self.assertLess(sampling.chi_square_z(3 * heads + step.token, probs.ravel()), 4)

    def test_a_bad_row_ends_alone(self):
        rules = [
            Rule.stack([Never(range(VOCAB)), *[None] * 5]),
            Rule.stack([None, Scaled(np.nan), Scaled(0.0), None, None, None]),
            Rule.stack([None, None, None, At(0, VOCAB), None, None]),
            Rule.stack([*[None] * 4, Before([3], np.nan), None]),
            Parity(7),  # It keeps nothing, so the best stays.
        ]
        logits = np.tile(LOGITS[0], (6, 1))
        logits[2, :9] = -np.inf  # Where the rule gives NaN, but cannot lift the ban.
        tokens = jaxdecode.next_token(KEY, logits, rules=rules).token
        self.assertEqual(tokens.tolist(), [-1, -1, 9, -1, -1, LOGITS[0].argmax()])

    @parameterized.parameters((0, 64), (0, 8), (40, 64), (40, 8))
    @pytest.mark.ci
    def test_kept_replays_or_is_nan(self, top_k, max_kept):
        rules = [Rule.stack([Epsilon(0.004), Epsilon(0.1), None, None]), Never([0])]
        rules += (
            Rule.stack([None, None, Xtc(1.0, 0.04), None]),
            Rule.stack([None] * 3 + [Parity(0)]),
        )
        step = jaxdecode.next_token(KEY, LOGITS, rules=rules, top_k=top_k, max_kept=max_kept)
        replayed = np.asarray(jaxdecode.logprobs(LOGITS, step.token, kept=step.kept))
        assert_allclose(replayed[:3], step.logprob[:3], atol=1e-5)
        fits = np.asarray(step.kept_count <= max_kept)
        assert_array_equal(replayed[fits], np.asarray(step.logprob)[fits])
        self.assertEqual(np.isnan(replayed[3]), not fits[3])  # Too many of its bans matter.

    @pytest.mark.ci
    def test_a_trainer_with_only_the_grammars_mask_gets_nan(self):
        logits, odd = np.linspace(9, 0, VOCAB, dtype=np.float32), np.full(10, 0xAAAAAAAA, np.uint32)
        logits[::2] += 20  # So the grammar's bans fill the list.
        step = jaxdecode.next_token(KEY, logits, bitmask=odd, rules=[Xtc(1.0, 0.03)], max_kept=4)
        masked = jaxdecode.apply_token_mask(logits, odd)
        self.assertTrue(np.isnan(jaxdecode.logprobs(masked, step.token, kept=step.kept)))

    @pytest.mark.ci
    def test_any_batch_shape_and_a_gradient(self):
        keys, rules = jax.random.split(KEY, ROWS), [Noisy(1.0), TypicalP(0.8)]
        step = functools.partial(jaxdecode.next_token, rules=rules, top_k=9, max_kept=9)
        rows = step(keys, LOGITS)
        assert_array_equal(
            step(keys.reshape(2, 2), LOGITS.reshape(2, 2, -1)).token.ravel(), rows.token
        )
        assert_array_equal(jax.vmap(step)(keys, LOGITS).token, rows.token)
        self.assertEqual(step(KEY, LOGITS[:0]).kept.shape, (0, 9))
        gradient = jax.grad(lambda x: step(keys[0], x).logprob)(LOGITS[0])
        self.assertCountEqual(np.flatnonzero(gradient), set(rows.kept[0].tolist()) - {-1})
        self.assertAlmostEqual(gradient[rows.token[0]], 1 - np.exp(rows.logprob[0]), 5)

    @pytest.mark.native
    def test_lists_of_ids_copy_no_logits(self):
        def step(logits):
            options = {"rules": EVERY_KIND[:3], "output_tokens": OUTPUT, "implementation": "native"}
            return jaxdecode.next_token(KEY, logits, **options)

        logits = np.zeros((ROWS, 100_000), np.float32)
        rules = jax.jit(step).lower(logits).compile().memory_analysis().temp_size_in_bytes
        self.assertLess(rules, logits.nbytes / 2)

    @parameterized.parameters(P("x", None), P("x", "y"))
    @pytest.mark.ci
    def test_on_a_mesh(self, *spec):
        mesh, whole = make_mesh((2, 2), ("x", "y")), every_kind(LOGITS)
        with jax.set_mesh(mesh):
            step = every_kind(jax.device_put(LOGITS, P(*spec)))
        assert_array_equal(step.token, whole.token)
        assert_allclose(step.top_logprobs, whole.top_logprobs, atol=1e-5)

    @parameterized.parameters(4, 7)
    @pytest.mark.ci
    def test_a_vocabulary_split_by_shard_map(self, count):
        def step(logits, **options):
            rules = [x for x in EVERY_KIND[:count] if not isinstance(x, Scaled)]
            return jaxdecode.next_token(KEY, logits, rules=rules, **OPTIONS, **options).token

        mesh = make_mesh((2,), ("y",), (jax.sharding.AxisType.Auto,))
        split = functools.partial(step, axis_name="y")
        tokens = jax.jit(jax.shard_map(split, mesh=mesh, in_specs=P(None, "y"), out_specs=P()))
        assert_array_equal(tokens(LOGITS), step(LOGITS))


def returning(method, value):
    return type("Mine", (Rule,), {method: lambda *_: value})()


class Table(Rule):
    values: jax.Array
    name: tuple = dataclasses.field(default=(), metadata={"static": True})

    def bans(self, history):
        return self.values


class ErrorTest(parameterized.TestCase):
    @parameterized.parameters(
        ("bans", 3, r"ids must be of shape \[n\]"),
        ("bans", [0.5], "ids must be of an integer dtype"),
        ("bans", None, "ids must be an array"),
        ("biases", [1], r"result must be a pair \(ids, amounts\)"),
        ("amounts", ([1, 2], [1.0]), r"amounts must be of shape \[2\]"),
        ("forces", [1], r"result must be of shape \[\]"),
        ("logits", LOGITS[:1], rf"result must be of shape \[{VOCAB}\]"),
        ("logits", LOGITS[0] > 0, "result must be float32"),
        ("keeps", LOGITS[0], "result must be of dtype bool"),
        ("keeps", True, rf"result must be of shape \[{VOCAB}\]"),
    )
    def test_a_wrong_result_names_its_class_and_method(self, method, value, message):
        with self.assertRaisesRegex((TypeError, ValueError), f"Mine.{method}: its {message}"):
            jaxdecode.next_token(KEY, LOGITS, rules=[returning(method, value)])

    @parameterized.parameters(
        (lambda: Never([1]), "rules must be a list"),
        (lambda: [Never], "got the class Never"),
        (lambda: [Until(1)], "a rule without `stops`"),
        (lambda: [Rule.stack([Never([1])] * 3)], r"a stack of Never, must be .* \(4,\)"),
        (lambda: [Table("text")], 'Table.values must be an array .* "static"'),
        (lambda: [Table([[1], [1, 2]])], 'Table.values must be an array .* "pad"'),
        (lambda: [Table(1, [])], "Table.name must be hashable"),
        (lambda: Rule.stack([Table([1]), Table([1, 2])]), "Table.values must be of one shape"),
        (lambda: Rule.stack([Echo(1.0, 2), Echo(1.0, 3)]), "Echo.count must be 2"),
        (lambda: Rule.stack([Eta(0.1), Epsilon(0.1)]), "must be a Eta, like the first"),
        (lambda: TypicalP(1.5), "TypicalP: mass must be from 0 to 1"),
        (lambda: TopNSigma([1, 2]), "TopNSigma: n must be one number .* Rule.stack"),
        (lambda: StopLoops(4, 1), "StopLoops: repeats must be"),
        (lambda: SequenceBias([1, 2], [1.0, 1.0]), "SequenceBias: give a list of sequences"),
    )
    def test_a_bad_rule(self, rules, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            jaxdecode.next_token(KEY, LOGITS, rules=rules())
