"""apply_penalties, apply_logit_bias and apply_token_mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding

import jaxdecode
from tests.oracles import penalties as oracle
from tests.util import make_mesh

pytestmark = pytest.mark.quick

ROWS, VOCAB, WIDE = 4, 70, 16384


def penalize(logits, prompt, output, repetition, frequency, presence):
    return jaxdecode.apply_penalties(
        logits, prompt, output, repetition=repetition, frequency=frequency, presence=presence
    )


def penalize_in_wide_rows(logits, *args):
    """Beside so many logits the same history is short, which XLA treats in another way."""
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, WIDE - VOCAB)]
    return penalize(jnp.pad(logits, padding), *args)[..., :VOCAB]


def penalty_args(rng):
    ids = rng.integers(-3, VOCAB + 3, (2, ROWS, 60), np.int32)
    return *ids, *rng.uniform([[0.5], [-1], [-1]], 2, (3, ROWS)).astype(np.float32)


def bias_args(rng):
    ids = rng.integers(-3, VOCAB + 3, (ROWS, 45), np.int32)
    bias = rng.standard_normal(ids.shape, np.float32)
    bias[:, 0] = -np.inf
    return ids, bias


def mask_args(rng):
    return (rng.integers(-(2**31), 2**31, (ROWS, 3), np.int32),)


def arguments(make, seed=0):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((ROWS, VOCAB), np.float32)
    logits[:, 5] = -np.inf
    return logits, *make(rng)


def by_row(reference, args):
    return np.array([reference(*row) for row in zip(*args, strict=True)])


@parameterized.named_parameters(
    ("penalties", penalize, oracle.apply_penalties, penalty_args),
    ("short_history", penalize_in_wide_rows, oracle.apply_penalties, penalty_args),
    ("bias", jaxdecode.apply_logit_bias, oracle.apply_logit_bias, bias_args),
    ("mask", jaxdecode.apply_token_mask, oracle.apply_token_mask, mask_args),
)
class EachOpTest(parameterized.TestCase):
    def test_matches_the_oracle(self, op, reference, make):
        for seed in range(10):
            logits, *rest = arguments(make, seed)
            args = (logits.astype(jnp.bfloat16 if seed % 2 else np.float32), *rest)
            result = np.asarray(op(*args), np.float64)
            np.testing.assert_allclose(result, by_row(reference, args), atol=1e-5)

    def test_vmap_with_shared_logits(self, op, reference, make):
        logits, *rest = arguments(make)
        result = jax.vmap(op, (None, *[0] * len(rest)))(logits[0], *rest)
        np.testing.assert_allclose(
            result, by_row(reference, ([logits[0]] * ROWS, *rest)), atol=1e-5
        )

    def test_sharded_rows_need_no_collective(self, op, reference, make):
        args = arguments(make)
        for axis_type in (AxisType.Auto, AxisType.Explicit):
            rows = NamedSharding(make_mesh((4,), ("x",), (axis_type,)), jax.P("x"))
            sharded = jax.device_put(args, rows)
            compiled = jax.jit(op).lower(*sharded).compile()
            self.assertNotRegex(compiled.as_text(), "all-gather|all-reduce|all-to-all")
            np.testing.assert_allclose(compiled(*sharded), by_row(reference, args), atol=1e-5)

    def test_gradient(self, op, reference, make):
        logits, *rest = arguments(make)
        logits = logits.astype(np.float64)
        gradient = jax.grad(lambda x: op(x, *rest).sum())(logits.astype(np.float32))
        before, after = (by_row(reference, (logits + step, *rest)) for step in (0, 1e-6))
        finite = np.isfinite(before)
        slope = (after[finite] - before[finite]) / 1e-6
        np.testing.assert_allclose(gradient[finite], slope, rtol=1e-4)
        self.assertTrue(np.isfinite(gradient).all())

    def test_x64_and_empty_batches(self, op, reference, make):
        args = arguments(make)
        with jax.enable_x64():
            result = op(*(x.astype(np.int64 if x.dtype == np.int32 else np.float64) for x in args))
        self.assertEqual(result.dtype, np.float32)
        np.testing.assert_array_equal(result, op(*args))
        self.assertEqual(op(*(x[:0] for x in args)).shape, (0, VOCAB))


class PenaltiesTest(parameterized.TestCase):
    def test_sign_and_order(self):
        logits, output = [2, -2, 1, 1], [0, 0, 1]
        self.assertEqual(penalize(logits, [], output, 2, 0, 0).tolist(), [1, -4, 1, 1])
        self.assertEqual(penalize(logits, [], output, 2, 0.5, 0.25).tolist(), [-0.25, -4.75, 1, 1])

    def test_the_prompt_counts_for_repetition_only_and_once(self):
        self.assertEqual(penalize([4, 4, 4], [0, 0, 1], [1], 2, 1, 0.5).tolist(), [2, 0.5, 4])

    @parameterized.parameters(penalize, penalize_in_wide_rows)
    def test_bad_traced_parameters_spoil_their_row_only(self, op):
        repetition, frequency = jnp.array([2, 0, -1, np.nan, 2]), jnp.array([0, 0, 0, 0, np.inf])
        result = op(jnp.ones((5, VOCAB)), [], [0, 0, 0], repetition, frequency, 0)[:, :2]
        np.testing.assert_array_equal(result, [[0.5, 1]] + [[np.nan] * 2] * 4)

    @parameterized.parameters(0, 1, 2, None)
    def test_padding_a_history_changes_nothing(self, alone):
        logits, prompt, output, *amounts = arguments(penalty_args)
        amounts = [x if alone in (i, None) else None for i, x in enumerate(amounts)]
        logits = np.pad(logits, ((0, 0), (0, WIDE - VOCAB)), constant_values=1)
        padded = (np.pad(x, ((0, 0), (0, WIDE)), constant_values=-1) for x in (prompt, output))
        np.testing.assert_array_equal(
            penalize(logits, *padded, *amounts), penalize(logits, prompt, output, *amounts)
        )

    @parameterized.parameters(VOCAB, WIDE)
    def test_a_history_on_both_sides_of_a_split(self, width):
        logits, prompt, output, *amounts = args = arguments(penalty_args)
        margin = (width - VOCAB) // 2
        logits = np.pad(logits, ((0, 0), (margin, margin)), constant_values=-np.inf)
        options = dict(zip(("repetition", "frequency", "presence"), amounts, strict=True))
        options |= {"prompt_tokens": prompt + margin, "output_tokens": output + margin}
        mesh = make_mesh((2,), ("v",), (AxisType.Auto,))

        @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "v"), out_specs=jax.P())
        def best(x):
            step = jaxdecode.next_token(jax.random.key(0), x, **options, top_n=9, axis_name="v")
            return step.top_tokens

        expected = np.argsort(-by_row(oracle.apply_penalties, args))[:, :9]
        np.testing.assert_array_equal(jax.jit(best)(logits) - margin, expected)

    @parameterized.parameters((8, 256), (8, 257), (9, 288), (9, 289))
    def test_a_repeated_id_gets_the_total_of_its_biases(self, count, width):
        """On both sides of each size at which a CPU totals them in another way."""
        rng = np.random.default_rng(width)
        x, bias = (np.float32(rng.normal(size=(30, size))) for size in (width, count))
        ids = rng.choice([-1, 0, 5, width - 1, width], bias.shape)
        bias[0] = 0
        totals, listed = np.zeros_like(x), (ids >= 0) & (ids < width)
        np.add.at(totals, (np.nonzero(listed)[0], ids[listed]), bias[listed])
        got, pull = jax.vjp(lambda x, b: jaxdecode.apply_logit_bias(x, ids, b), x, bias)
        slack = 0 if jax.default_backend() == "cpu" else 2e-6
        np.testing.assert_allclose(got, x + totals, rtol=0, atol=slack)
        of_x, of_bias = pull(jnp.asarray(x))
        np.testing.assert_allclose(of_x, x, atol=1e-6)
        expected = np.where(listed, np.take_along_axis(x, ids % width, 1), 0)
        np.testing.assert_allclose(of_bias, expected, atol=1e-6)

    def test_a_scalar_bias_and_no_ids(self):
        self.assertEqual(jaxdecode.apply_logit_bias([0, 0, 0], [2, 0, 2], 2).tolist(), [2, 0, 4])
        self.assertEqual(jaxdecode.apply_logit_bias([1, 2], [], []).tolist(), [1, 2])

    @parameterized.parameters(
        ([2**31 + 1],), (np.uint32([2**31 + 1]),), (np.int32([1 - 2**31]),)
    )  # fmt: skip
    def test_the_top_bit_of_a_mask_word(self, bitmask):
        masked = jaxdecode.apply_token_mask(np.zeros(32, np.float16), bitmask)
        self.assertEqual(masked.dtype, np.float16)
        self.assertEqual(np.flatnonzero(np.isfinite(masked)).tolist(), [0, 31])

    @parameterized.parameters((4740, 151680), (4749, 151936), (0, 0))
    def test_a_mask_sized_for_the_tokenizer(self, words, allowed):
        masked = jaxdecode.apply_token_mask(np.zeros(151936), np.full(words, -1, np.int32))
        np.testing.assert_array_equal(np.isfinite(masked), np.arange(151936) < allowed)

    def test_memory_is_the_vocabulary_plus_the_history(self):
        rows, vocab, history = 4, 50_000, 8192
        logits = jax.ShapeDtypeStruct((rows, vocab), jnp.float32)
        ids = jax.ShapeDtypeStruct((rows, history), jnp.int32)
        for op, args in (
            (penalize, (ids, ids, 1.2, 0.1, 0.1)),
            (jaxdecode.apply_logit_bias, (ids, 1.0)),
            (jaxdecode.apply_token_mask, (jax.ShapeDtypeStruct((rows, 1563), jnp.int32),)),
        ):
            scratch = (
                jax.jit(op).lower(logits, *args).compile().memory_analysis().temp_size_in_bytes
            )
            self.assertLess(scratch, 4 * rows * (2 * vocab + 10 * history))

    @parameterized.parameters(500, 10_000)
    def test_a_cpu_keeps_no_second_row(self, history):
        logits = jax.ShapeDtypeStruct((ROWS, 151936), jnp.float32)
        ids = jax.ShapeDtypeStruct((ROWS, history), jnp.int32)
        with jax.default_device(jax.devices("cpu")[0]):
            program = jax.jit(penalize).lower(logits, ids, ids, 1.2, 0.1, 0.1).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 4 * logits.size)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "apply_penalties: repetition must be at least"):
            jaxdecode.apply_penalties([1.0], [], [], repetition=0)
        with self.assertRaisesRegex(TypeError, "output_tokens must be of an integer dtype"):
            jaxdecode.apply_penalties([1.0], [], [0.5])
        with self.assertRaisesRegex(ValueError, "apply_logit_bias: bias .* M = 2"):
            jaxdecode.apply_logit_bias([1.0], [0, 0], [1.0])
        with self.assertRaisesRegex(ValueError, "apply_token_mask: bitmask must be of shape"):
            jaxdecode.apply_token_mask(np.zeros(33), 1)
        with self.assertRaisesRegex(TypeError, "bitmask must be int32 or uint32"):
            jaxdecode.apply_token_mask([1.0], [True])


class MistakesTest(parameterized.TestCase):
    @parameterized.parameters((1000, 1000), (1000, 1024), (3, 3), (2, 2))
    def test_a_mask_that_is_not_packed_is_refused(self, length, width):
        logits, allowed = np.zeros(width), np.arange(length, dtype=np.int32) % 2
        step = functools.partial(jaxdecode.next_token, jax.random.key(0))
        for op in (jaxdecode.apply_token_mask, step, jax.jit(jaxdecode.apply_token_mask)):
            for mask in (allowed, jnp.asarray(allowed), allowed == 1):
                with self.assertRaisesRegex((TypeError, ValueError), "bitmask .*To pack") as caught:
                    op(logits, bitmask=mask)
        recipe = str(caught.exception).partition("booleans: ")[2].partition("; got")[0]
        words = eval(recipe, {"np": np, "allowed": allowed == 1})
        np.testing.assert_array_equal(
            jaxdecode.apply_token_mask(logits, words)[:length] == 0, allowed
        )

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    def test_a_constant_penalty_rounds_as_a_traced_one(self, implementation):
        def tokens(logits, repetition=1.05):
            edits = {"prompt_tokens": [1], "repetition": repetition, "temperature": 0}
            step = jaxdecode.next_token(
                jax.random.key(0), logits, **edits, implementation=implementation
            )
            return step.token, jaxdecode.apply_penalties(
                logits, [1], [], repetition=repetition
            ).argmax()

        logits = jnp.bfloat16([20, 21])
        got = tokens(logits), jax.jit(tokens)(logits), jax.jit(tokens)(logits, 1.05)
        np.testing.assert_array_equal(got, 0)
