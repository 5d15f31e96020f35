"""What a rule's fields become, and the classes and values that are refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_array_equal

import jaxdecode
from jaxdecode import Request, Rule
from jaxdecode.rules import Epsilon, Eta, TopNSigma, TypicalP, Xtc
from tests.batcher.cached_model import make_batcher
from tests.rules.own import Never

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
LOGITS = np.log(np.float32([0.5, 0.3, 0.15, 0.05]))
BIG = 3_000_000_001


class Salt(Rule):
    salt: jax.Array

    def forces(self, history):
        return self.salt % 4


class Boost(Rule):
    ids: jax.Array = dataclasses.field(metadata={"pad": -1})
    by: jax.Array = dataclasses.field(metadata={"pad": 0.0})

    def biases(self, history):
        return self.ids, self.by


def greedy(*rules):
    return jaxdecode.next_token(KEY, LOGITS, temperature=0, rules=rules).token.tolist()


class FieldTest(parameterized.TestCase):
    @parameterized.parameters(
        (np, "uint8"), (np, "uint16"), (np, "uint32"), (np, "uint64"), (jnp, "uint16")
    )
    def test_unsigned_ids_are_padded_with_their_pad(self, xp, dtype):
        stack = Rule.stack([Never(xp.array([1], dtype)), Never(xp.array([1, 2], dtype))])
        self.assertEqual(stack.rule.ids.tolist(), [[1, -1], [1, 2]])

    def test_a_float_pad_makes_a_field_float(self):
        self.assertEqual([greedy(Boost([], [])), greedy(Boost([3], [50]))], [0, 3])

    def test_a_uint32_keeps_its_value(self):
        self.assertEqual(greedy(Salt(np.uint32(BIG))), BIG % 4)

    @parameterized.parameters(
        (lambda: [Salt(BIG)], f"Salt.salt must be within int32.*uint32.*got {BIG}"),
        (lambda: [Salt(-BIG)], "Salt.salt must be within int32"),
        (lambda: [Salt(2**63)], "Salt.salt must be within int32"),
        (lambda: [Salt(np.uint32(BIG)), Salt(1)], "Salt.salt must be within int32"),
        (lambda: [Never(np.uint32([BIG]))], "Never.ids must be within int32"),
        (lambda: [Never(jnp.ones(1, "uint32"))], "Never.ids must be within int32.*astype"),
        (lambda: [Never([[1]]), Never([1])], "Never.ids must be of one rank"),
        (lambda: [Never([[]]), Never([1])], "Never.ids must be of one rank"),
    )
    def test_a_field_that_does_not_fit(self, rules, message):
        with self.assertRaisesRegex(ValueError, message):
            Rule.stack(rules())

    @parameterized.parameters(0, 1)
    def test_a_number_out_of_range_fails_its_own_row(self, temperature):
        makers = Epsilon, Eta, TypicalP, lambda x: Xtc(x, 0.1), lambda x: Xtc(0.0, x)
        each = [[make(jnp.float32(x)) for x in (np.nan, -1, 7, 1)] for make in makers]
        each[3:] = [each[3] + each[4]]
        rows = [rule for rules in each for rule in rules] + [None]
        stacks = [
            Rule.stack([x if type(x) is type(own[0]) else None for x in rows]) for own in each
        ]
        logits = np.tile(LOGITS, (len(rows), 1))
        step = jaxdecode.next_token(KEY, logits, temperature=temperature, rules=stacks)
        assert_array_equal(step.token == -1, [True, True, True, False] * 5 + [False])

    def test_in_a_batcher(self):
        room = [Never(np.zeros(2, np.uint16)), Xtc(0, 0), TopNSigma(1), Salt(np.uint32(0))]
        batcher = make_batcher(rules=room)
        for rule, message in (
            (Xtc(0.5, jnp.float32(np.nan)), "Xtc.threshold must be from 0 to 1"),
            (TopNSigma(jnp.float32(-1)), "TopNSigma.n must be at least 0"),
            (Salt(BIG), "Salt.salt must be within int32"),
            (Salt(KEY), "Salt.salt must be .*jax.random.key_data"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                batcher.submit(Request([1], 1, rules=[rule]))
        rules = [Never([1]), Xtc(0.5, jnp.float32(1)), Salt(np.uint32(BIG))]
        self.assertEqual(batcher.submit(Request([1], 1, rules=rules)), 0)
        with self.assertRaisesRegex(TypeError, r"Salt\.salt must be .*jax\.random\.key_data"):
            make_batcher(rules=[Salt(KEY)])


class ClassTest(parameterized.TestCase):
    def test_a_rule_must_override_a_method(self):
        class Misspelt(Rule):
            def ban(self, history):
                return [0]

        with self.assertRaisesRegex(ValueError, r"one of bans, biases, .*, stops; got Misspelt"):
            greedy(Misspelt())
        rules = [Rule.stack([None, None])]
        step = jaxdecode.next_token(KEY, [LOGITS, LOGITS[::-1]], temperature=0, rules=rules)
        self.assertEqual(step.token.tolist(), [0, 3])

    def test_a_field_cannot_have_a_methods_name(self):
        with self.assertRaisesRegex(TypeError, "Mine: `amounts` is a method of Rule"):

            class Mine(Rule):
                amounts: jax.Array
                ids: jax.Array

    @parameterized.parameters(False, True)
    def test_a_rule_takes_no_decorator(self, frozen):
        with self.assertRaisesRegex(TypeError, r"Mine: .* Remove @dataclass"):

            @dataclasses.dataclass(frozen=frozen)
            class Mine(Rule):
                ids: jax.Array = dataclasses.field(metadata={"pad": -1})
