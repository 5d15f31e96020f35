"""Set-ups and inputs that JAX users really have. `conftest.py` makes every test a strict one."""

import dataclasses
import doctest
import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode import paddle
from jaxdecode.core.export import register_types
from tests import api_reference
from tests.oracles import sampling as oracle
from tests.util import DATA, each_implementation

KEY = jax.random.key(0)
WIDE = 2**32 + 5
# Ways that people ban a token.
MASKS = (-np.inf, np.finfo(np.float32).min, -1e38, -1e9)


class FlagsTest(parameterized.TestCase):
    def test_the_suite_is_strict(self):
        self.assertRaisesRegex(ValueError, "rank", lambda: jnp.ones((2, 2)) + jnp.ones(2))
        self.assertRaisesRegex(ValueError, "strict", lambda: jnp.ones(2) + jnp.ones(2, bool))

    @parameterized.named_parameters(api_reference.public())
    @pytest.mark.ci
    def test_example_under_x64_with_no_warning(self, value):
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), {}, "example", None, 0)
        with jax.enable_x64(), warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            warnings.simplefilter("error", UserWarning)
            self.assertEqual(doctest.DocTestRunner().run(test).failed, 0)

    @parameterized.product(drafts=(0, 1), rows=((), (8,)))
    @pytest.mark.quick
    def test_short_drafts_compile(self, drafts, rows):
        """XLA once fused a chain of hashes here into a loop that LLVM never finished."""

        @jax.jit
        def verify(logits, draft, probs, top_p):
            key = jax.random.split(KEY, rows)
            return jaxdecode.verify_draft(key, logits, draft, probs, top_p=top_p)

        logits = np.zeros((8, drafts + 1, 32000), np.float32)
        logits[..., 7] = 50
        got = verify(logits, np.full((8, drafts), 7), logits[:, 1:] / 50, np.full(8, 0.9))
        np.testing.assert_array_equal(got.tokens, np.full((8, drafts + 1), 7))


class GradientsBesideMasksTest(parameterized.TestCase):
    def assert_slope(self, function, at, expected):
        for differentiate in (jax.jacfwd, jax.jacrev):
            slope = jax.jit(differentiate(function))
            for mask in MASKS:
                logits = np.float32([2, 1, 0, mask])
                np.testing.assert_allclose(slope(at, logits), expected, 1e-4, err_msg=str(mask))

    @parameterized.parameters("logprobs", "top_logprobs")
    def test_temperature(self, op):
        def logprob(temperature, logits):
            if op == "logprobs":
                return jaxdecode.logprobs(logits, 0, temperature=temperature)
            return jaxdecode.top_logprobs(logits, 4, temperature=temperature).logprobs[0]

        probs = oracle.probabilities([2, 1, 0], temperature=0.7)
        self.assert_slope(logprob, 0.7, (probs @ [2, 1, 0] - 2) / 0.7**2)

    @parameterized.product(history=([0], [0, 3]), padding=(0, 999))
    def test_repetition(self, history, padding):
        def logprob(repetition, logits):
            logits = jnp.pad(logits, (0, padding), constant_values=-np.inf)
            penalised = jaxdecode.apply_penalties(logits, history, [], repetition=repetition)
            return jaxdecode.logprobs(penalised, 0)

        for at in (0.9, 1.3):
            probs = oracle.probabilities([2 / at, 1, 0])
            self.assert_slope(logprob, at, (1 - probs[0]) * -2 / at**2)

    def test_repetition_beside_a_huge_logit_that_it_leaves_alone(self):
        def first(repetition, logits):
            return jaxdecode.apply_penalties(jnp.abs(logits), [0], [], repetition=repetition)[0]

        self.assert_slope(first, 0.9, -2 / 0.9**2)

    def test_beam_scores(self):
        def score(shift, logits):
            return jaxdecode.beam_top_k(logits.at[0].add(shift)[None], [0.0], 4).scores[0]

        self.assert_slope(score, 0.0, 1 - oracle.probabilities([2, 1, 0])[0])


class SubnormalTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.ci("interpret")
    def test_top_logprobs_ranks_as_sample_does(self, implementation):
        logits = np.float32([[0, 1e-40, -1, -1], [-1e-40, -1, 0, 1e-39]])
        top = jaxdecode.top_logprobs(logits, 1, temperature=0, implementation=implementation)
        self.assertEqual((top.logprobs.tolist(), top.tokens.tolist()), ([[0], [0]], [[0], [0]]))

    def test_across_groups(self):
        logits = np.zeros(1000, np.float32)
        logits[300:] = 1e-40
        self.assertEqual(jaxdecode.top_logprobs(logits, 2, top_k=2).tokens.tolist(), [0, 1])
        self.assertEqual(jaxdecode.top_k(logits, 2).indices.tolist(), [300, 301])


class WideIntegersTest(parameterized.TestCase):
    @parameterized.parameters(
        ("remove_padding: padded", lambda x: jaxdecode.remove_padding(x, [1]).values[0]),
        ("restore_padding: packed", lambda x: jaxdecode.restore_padding(x, [1], max_len=1).sum()),
        ("rebuild_padding: packed", lambda x: jaxdecode.rebuild_padding(x, [1]).sum()),
    )
    def test_data_must_fit(self, name, call):
        for wide in ([[WIDE]], np.int64([[-WIDE]]), np.uint64([[WIDE]])):
            with self.assertRaisesRegex(ValueError, f"{name} must .* fit in .*x64.*{WIDE}"):
                call(wide)
        self.assertEqual(call(np.int64([[-(2**31)]])), -(2**31))
        with jax.enable_x64():
            self.assertEqual(call(np.int64([[WIDE]])), WIDE)

    def test_a_grid_must_fit(self):
        message = "split_grid: grid_thw must be from 0 to 2147483647"
        self.assertRaisesRegex(ValueError, message, paddle.split_grid, [[1, WIDE, 2]])
        with jax.enable_x64():
            self.assertRaisesRegex(ValueError, message, paddle.split_grid, jnp.array([1, WIDE, 2]))

    def test_ids_settings_and_mask_words_are_not_data(self):
        self.assertEqual(jaxdecode.apply_logit_bias([0.0] * 6, [WIDE], 1.0).sum(), 0)
        self.assertEqual(jaxdecode.filter_logits([0.0] * 6, top_k=np.int64(WIDE)).sum(), 0)
        self.assertEqual(jaxdecode.apply_token_mask([0.0] * 32, np.int64([2**32 - 1])).sum(), 0)


@pytest.mark.quick
class SavedProgramTest(absltest.TestCase):
    """Releases saved these programs. Never replace them."""

    SAVED = (DATA / "exported_0.1.0.bin").read_bytes()

    def call(self, saved):
        logits = jax.device_put(np.float32([[0, 3, 1, 2]]), jax.devices("cpu")[0])
        return jax.export.deserialize(bytearray(saved)).call(logits)

    def test_it_loads_and_gives_its_tokens(self):
        results = self.call(self.SAVED)
        types = jaxdecode.Generation, jaxdecode.BeamResult, jaxdecode.TopK
        self.assertEqual(tuple(map(type, results)), types)
        self.assertEqual(results[0].tokens.tolist(), [[1, 2, 3]])

    def test_a_program_of_the_second_format_does_too(self):
        step, generation = self.call((DATA / "exported_6832e77.bin").read_bytes())
        self.assertEqual(
            (type(step), type(generation)), (jaxdecode.NextToken, jaxdecode.Generation)
        )
        self.assertEqual((step.token.tolist(), generation.tokens.tolist()), ([1], [[1, 2, 3]]))

    def test_a_program_that_scores_does_too(self):
        score, generation = self.call((DATA / "exported_e88ff13.bin").read_bytes())
        self.assertEqual((type(score), type(generation)), (jaxdecode.Score, jaxdecode.Generation))
        self.assertAlmostEqual(score.logprob.item(), -0.44019, places=5)
        self.assertEqual(generation.tokens.tolist(), [[2, 3, -1]])

    def test_it_loads_into_a_type_with_more_fields(self):
        grown = jax.tree_util.register_dataclass(
            dataclasses.make_dataclass(
                "Generation", [("extra", Any, None)], bases=(jaxdecode.Generation,), frozen=True
            )
        )
        register_types([grown], "tomorrows")  # As long as "jaxdecode", to patch the file in place.
        result, _, _ = self.call(self.SAVED.replace(b"jaxdecode.Gen", b"tomorrows.Gen"))
        self.assertEqual((result.tokens.tolist(), result.extra), ([[1, 2, 3]], None))


if __name__ == "__main__":
    absltest.main()
