import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from numpy.testing import assert_array_equal

import jaxdecode
from tests.oracles import constraints as oracle
from tests.util import make_mesh, wide

ROWS, WIDTH = 64, 6


def random_case(seed):
    """Few distinct ids, so that much repeats. Some are padding, or outside the vocabulary."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(ROWS, WIDTH)).astype(jnp.bfloat16)
    tokens = rng.choice([-1, 0, 1, 5, 9], (ROWS, 24), p=[0.2, 0.4, 0.2, 0.15, 0.05])
    tokens[np.arange(24) < rng.integers(25, size=(ROWS, 1))] = -1
    n = rng.choice([0, 1, 2, 3, 4, 7, 24, 128], ROWS)
    return logits, tokens, n, rng.choice([-1, 0, 1, 5, 9], (ROWS, 5, 3))


def both(logits, tokens, n, words):
    ngrams = jaxdecode.apply_no_repeat_ngram(logits, tokens, n)
    return ngrams, jaxdecode.apply_bad_words(logits, tokens, words)


def expected(logits, tokens, n, words):
    return [
        [oracle.ban(x, find(t, a)) for x, t, a in zip(wide(logits), tokens, argument, strict=True)]
        for find, argument in ((oracle.repeated_ngram_ends, n), (oracle.bad_word_ends, words))
    ]


class BansTest(parameterized.TestCase):
    def test_random_histories_match_the_oracle(self):
        for seed in range(10):
            got = both(*(case := random_case(seed)))
            self.assertEqual({x.dtype for x in got}, {case[0].dtype})
            assert_array_equal(wide(got), expected(*case))

    def test_histories_that_are_padded_only_at_their_ends(self):
        """A CPU then shifts each history, and does not gather its tokens."""
        for seed in range(10):
            logits, tokens, *others = random_case(seed)
            packed = np.take_along_axis(tokens, np.argsort(tokens < 0, kind="stable"), 1)
            shifted = np.stack([np.roll(row, (row < 0).sum() * seed // 9) for row in packed])
            got = both(logits, shifted, *others)
            assert_array_equal(wide(got), expected(logits, tokens, *others))

    def test_under_vmap_with_x64_and_on_a_mesh(self):
        case = random_case(0)
        with jax.enable_x64(True):
            assert_array_equal(wide(jax.jit(jax.vmap(both))(*case)), expected(*case))
        with jax.set_mesh(make_mesh((2, 2), ("rows", "v"))):
            got = jax.jit(both)(jax.device_put(case[0], P("rows", "v")), *case[1:])
        self.assertEqual({x.sharding.spec for x in got}, {P("rows", "v")})
        assert_array_equal(wide(got), expected(*case))

    @parameterized.parameters(
        ([], [set(), set()]),
        ([[]], [set(), set()]),
        ([[3], [], [1, 2]], [{2, 3}, {3}]),
        ([np.array([3]), jnp.array([0, 1, 2])], [{2, 3}, {3}]),
        (np.array([[-1, 1, 2], [4, 5, -1]]), [{2}, {5}]),
        ([[[0, 0, 1, 2]], [[5], [4, 0]]], [set(), {0, 5}]),
        ([[], [[5]]], [set(), {5}]),
    )
    def test_words_may_be_empty_ragged_or_padded(self, words, banned):
        got = jaxdecode.apply_bad_words(np.zeros((2, WIDTH)), [[0, 1], [4, -1]], words)
        self.assertEqual([set(np.flatnonzero(row)) for row in np.asarray(got)], banned)

    def test_an_empty_history_or_batch(self):
        ngrams, words = both([1.0, 2.0], [], 1, [[0], [0, 1]])
        self.assertEqual((ngrams.tolist(), words.tolist()), ([1, 2], [-np.inf, 2]))
        for result in both(np.zeros((0, 2)), np.zeros((0, 3), int), 2, [[0]]):
            self.assertEqual(result.shape, (0, 2))

    def test_a_traced_n_out_of_range_spoils_its_row(self):
        got = jaxdecode.apply_no_repeat_ngram(np.ones((3, 2)), [0] * 200, jnp.array([129, 128, -1]))
        assert_array_equal(got, [[np.nan] * 2, [-np.inf, 1], [np.nan] * 2])

    def test_a_ban_hides_no_nan(self):
        assert_array_equal(both([np.nan, 1.0], [0], 1, [[0]]), [[np.nan, 1]] * 2)

    def test_scratch_is_not_the_history_times_the_vocabulary(self):
        rows, width, history = 4, 50_000, 2_000
        logits = jax.ShapeDtypeStruct((rows, width), jnp.float32)
        shapes = (rows, history), (rows,), (rows, 100, 8)
        program = jax.jit(both).lower(logits, *(jax.ShapeDtypeStruct(s, jnp.int32) for s in shapes))
        scratch = program.compile().memory_analysis().temp_size_in_bytes
        self.assertLess(scratch, 4 * rows * (width + 20 * history))

    @parameterized.parameters(
        (ValueError, "apply_no_repeat_ngram: n must be from 0 to 128", -1, [[0]]),
        (ValueError, "apply_no_repeat_ngram: n must be from 0 to 128", 4000, [[0]]),
        (TypeError, "apply_no_repeat_ngram: n must be of an integer dtype", 2.0, [[0]]),
        (
            ValueError,
            r"apply_bad_words: words must be a list of sequences.*\[\[0\], \[1\]\]",
            2,
            [0, 1],
        ),
        (ValueError, "apply_bad_words: words must be at least -1", 2, [[0], [1, -2]]),
        (TypeError, "apply_bad_words: words must be of an integer dtype", 2, [[0], [1, 0.5]]),
        (TypeError, "apply_bad_words: words must be an array", 2, [0, [1, 0]]),
        (TypeError, "apply_bad_words: words must be an array", 2, [0, []]),
        (TypeError, "apply_bad_words: words must be an array of numbers", 2, ["bad", "words"]),
    )
    def test_bad_arguments(self, error, message, n, words):
        with self.assertRaisesRegex(error, message):
            both([1.0, 2.0], [0], n, words)
