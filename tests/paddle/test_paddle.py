"""Tests of jaxdecode.paddle."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxdecode import paddle
from tests.oracles import paddle as oracle
from tests.util import FULL, each_implementation, load_json

IMAGE = 100295
# The interpreter takes about a second a prefix, so it gets all of Paddle's outputs only on request.


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected)


class MinPSamplingTest(parameterized.TestCase):
    @each_implementation
    def test_example(self, implementation):
        weights = np.exp([10, 8, *np.linspace(2, 0, 998)])
        probs = np.tile(weights / weights.sum(), (3, 1)).astype(np.float32)
        kept = {0.0: 1000, 0.1: 2, 0.3: 1, 0.5: 1, 0.9: 1}
        for min_p in ([0.1, 0.0, 0.9], [[0.1], [0.0], [0.3]], [0.5]):
            got = paddle.min_p_sampling(probs, min_p, implementation=implementation)
            counts = np.array([kept[p] for p in np.ravel(min_p)])
            assert_equal(got, np.where(np.arange(1000) < counts[:, None], probs, 0))

    def test_jit_and_vmap(self):
        probs, min_p = np.array([[[0.5, 0.25]], [[0.25, 0.5]]]), np.array([[0.6], [0.5]])
        got = jax.jit(jax.vmap(paddle.min_p_sampling))(probs, min_p)
        assert_equal(got, [[[0.5, 0]], [[0.25, 0.5]]])

    def test_min_p_out_of_range(self):
        with self.assertRaisesRegex(ValueError, "min_p_sampling: min_p must be from 0 to 1"):
            paddle.min_p_sampling([[0.5, 0.5]], [1.5])


class RebuildPaddingTest(parameterized.TestCase):
    packed = np.random.default_rng(0).normal(size=(13, 129)).astype(np.float16)

    @each_implementation
    def test_example_and_every_kind_of_slot(self, implementation):
        rebuild = functools.partial(
            paddle.rebuild_padding_v2, self.packed, implementation=implementation
        )
        got = rebuild([0, 6, 13], [0, 0, 0], [4, 3, 6], 10)
        self.assertEqual(np.asarray(got).tobytes(), self.packed[[3, 6, 12]].tobytes())

        columns = np.array([[0, 6, 16], [5, 0, 0], [4, 0, 2]], np.int64)[..., None]
        assert_equal(rebuild(*columns, 10), [self.packed[0], np.zeros(129), self.packed[5]])
        assert_equal(rebuild([0, 10, 20], [0, 0, 0], [0, 0, 0], 10), np.zeros((3, 129)))

    def test_a_row_outside_the_input_is_nan(self):
        got = paddle.rebuild_padding_v2(self.packed, [0, 11, 13], [0, 0, 0], [4, 3, 7], 10)
        assert_equal(got, [self.packed[3], [np.nan] * 129, [np.nan] * 129])

    def test_jit_vmap_and_grad(self):
        def total(packed, encoder):
            return paddle.rebuild_padding_v2(packed, [0, 2], [0, 0], encoder, 4).sum()

        encoder = np.array([[2, 1], [1, 0]])
        grads = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(jnp.ones((3, 1)), encoder)
        assert_equal(grads[..., 0], [[0, 1, 1], [1, 0, 0]])


BEAM_EXAMPLE = {
    "pre_ids": [1, 2, 3, 4],
    "pre_scores": [0.1, 0.2, 0.3, 0.4],
    "ids": [[4, 2, 5], [2, 1, 3], [3, 5, 2], [8, 2, 1]],
    "scores": [[0.6, 0.3, 0.5], [0.2, 0.3, 0.1], [0.9, 0.5, 0.1], [0.7, 0.5, 0.1]],
    "lod": [0, 2, 4],
    "beam_size": 2,
    "end_id": 0,
}


def join_cases(cases):
    """One call that holds all the cases, as sources side by side, and its expected result."""
    width = max(len(case["scores"][0]) for case in cases)
    joined = collections.defaultdict(list, lod=[0], selected_lod=[0])
    for case in cases:
        prefixes, selected = joined["lod"][-1], joined["selected_lod"][-1]
        expected, scores = case["expected"], np.array(case["scores"])
        ids = np.array(case["ids"] or np.indices(scores.shape)[1])
        padding = ((0, 0), (0, width - scores.shape[1]))
        lowest = -np.inf if case["is_accumulated"] else 0
        joined["pre_ids"] += case["pre_ids"]
        joined["pre_scores"] += case["pre_scores"]
        joined["ids"] += np.pad(ids, padding, constant_values=-1).tolist()
        joined["scores"] += np.pad(scores, padding, constant_values=lowest).tolist()
        joined["lod"] += [prefixes + offset for offset in case["lod"][1:]]
        joined["selected_ids"] += expected["selected_ids"]
        joined["selected_scores"] += expected["selected_scores"]
        joined["parent_idx"] += [prefixes + parent for parent in expected["parent_idx"]]
        joined["selected_lod"] += [selected + offset for offset in expected["selected_lod"][1:]]
    return joined


class BeamSearchTest(parameterized.TestCase):
    @each_implementation
    def test_example(self, implementation):
        step = paddle.beam_search(**BEAM_EXAMPLE, implementation=implementation)
        assert_equal(step.selected_ids, [[4], [5], [3], [8]])
        assert_equal(step.selected_scores, np.float32([[0.6], [0.5], [0.9], [0.7]]))
        assert_equal(step.parent_idx, [0, 0, 2, 3])
        assert_equal(step.selected_lod, [0, 2, 2, 3, 4])

    @each_implementation
    def test_outputs_of_paddle(self, implementation):
        # Cases share a call, and so a compilation, when their static arguments agree.
        groups = collections.defaultdict(list)
        for case in load_json("paddle_beam.json")["cases"]:
            groups[case["beam_size"], case["end_id"], case["is_accumulated"]].append(case)
        if implementation == "interpret" and not FULL:
            groups = {(2, 0, False): groups[2, 0, False][:1]}
        for options, cases in groups.items():
            case = join_cases(cases)
            arrays = [case[name] for name in ("pre_ids", "pre_scores", "ids", "scores", "lod")]
            step = paddle.beam_search(*arrays, *options, implementation=implementation)
            ids, scores, parents, lod = map(np.ravel, jax.device_get(step))
            real = ids >= 0  # A source with fewer candidates than beams selects padding too.
            assert_equal(ids[real], case["selected_ids"])
            np.testing.assert_allclose(scores[real], case["selected_scores"], atol=1e-5)
            assert_equal(parents[real], case["parent_idx"])
            assert_equal(np.r_[0, real.cumsum()][lod], case["selected_lod"])

    @parameterized.parameters(True, False)
    def test_ties_match_oracle_under_jit_and_vmap(self, with_ids):
        rng = np.random.default_rng(0)
        count, prefixes, width, beam_size, size = 200, 7, 4, 3, 10
        values = np.array([-np.inf, -0.0, 0.0, 1.0, 2.0])
        pre_ids = rng.integers(0, 2, (count, prefixes))
        pre_scores = rng.choice(values, (count, prefixes))
        scores = rng.choice(values, (count, prefixes, width))
        ids = rng.integers(0, 50, scores.shape) if with_ids else np.indices(scores.shape)[-1]
        lod = np.sort(rng.integers(0, prefixes + 1, (count, 4)))
        lod[:, 0], lod[:, -1] = 0, prefixes

        search = functools.partial(paddle.beam_search, beam_size=beam_size, end_id=0, size=size)
        steps = jax.jit(jax.vmap(search))(
            pre_ids, pre_scores, ids if with_ids else None, scores, lod
        )
        steps = jax.device_get(steps)
        for i, case in enumerate(zip(pre_ids, pre_scores, ids, scores, lod, strict=True)):
            expected = oracle.beam_search(*case, beam_size, 0)
            got = np.c_[steps.parent_idx[i], steps.selected_ids[i], steps.selected_scores[i]]
            assert_equal(got, expected + [(-1, -1, -np.inf)] * (size - len(expected)))
            offsets = np.searchsorted([row[0] for row in expected], np.arange(prefixes + 1))
            assert_equal(steps.selected_lod[i], offsets)

    def test_columns_and_size(self):
        columns = {name: np.c_[BEAM_EXAMPLE[name]] for name in ("pre_ids", "pre_scores", "lod")}
        step = paddle.beam_search(**BEAM_EXAMPLE | columns, size=5)
        assert_equal(step.parent_idx, [0, 0, 2, 3, -1])

    def test_no_prefixes(self):
        step = paddle.beam_search([], [], None, np.zeros((0, 3)), [0, 0], 2, 0)
        self.assertEqual([x.shape for x in step], [(0, 1), (0, 1), (0,), (1,)])

    @parameterized.parameters(
        ({"lod": [0, 2, 5]}, "lod must be ascending from 0 to the 4 prefixes"),
        ({"lod": [1, 2, 4]}, "lod must be ascending"),
        ({"lod": [0, 5, 4]}, "lod must be ascending"),
        ({"scores": np.full((4, 3), np.nan)}, "score must be a number; got NaN"),
        ({"pre_ids": [1, 2]}, "pre_ids must be of shape .* prefixes = 4"),
        ({"size": 3}, "size must be at least 4"),
    )
    def test_bad_concrete_input(self, change, message):
        with self.assertRaisesRegex(ValueError, message):
            paddle.beam_search(**BEAM_EXAMPLE | change)

    def test_bad_data_under_jit(self):
        @functools.partial(jax.jit, static_argnames="size")
        def search(scores, lod, size=4):
            return paddle.beam_search(**BEAM_EXAMPLE | {"scores": scores, "lod": lod}, size=size)

        scores = np.float32(BEAM_EXAMPLE["scores"])
        self.assertTrue(np.isnan(search(scores, np.array([0, 2, 9])).selected_scores).all())
        scores[1, 2] = np.nan
        step = search(scores, np.array([0, 2, 4]))
        assert_equal(step.selected_scores[:, 0], np.float32([0.6, np.nan, 0.9, 0.7]))
        with self.assertRaisesRegex(TypeError, "size must be a static int under jit"):
            search(scores, np.array([0, 2, 4]), size=None)


def split(input_ids, grid, total=None, seq_len=None, budget=384, **options):
    total = np.size(grid) // 3 if total is None else total
    seq_len = len(input_ids) if seq_len is None else seq_len
    return paddle.get_mm_split_fuse(
        input_ids, None, None, grid, IMAGE, total, 0, seq_len, 1024, budget, 2048, **options
    )


class SplitFuseTest(parameterized.TestCase):
    prompt = np.array([1] * 19 + [IMAGE] * 300 + [1] * 19 + [IMAGE] * 600)
    grid = np.array([[2, 20, 20]] * 3 + [[2, 40, 20]] * 3)

    def test_example(self):
        grid = paddle.split_grid([[6, 20, 20], [6, 40, 20]])
        assert_equal(grid, self.grid)
        for chunks in (split(self.prompt, grid), split(self.prompt, self.grid.ravel().tolist())):
            assert_equal(chunks, [[4, 2], [538, 400]])
            self.assertEqual([x.dtype for x in chunks], [np.int32, np.int32])
        assert_equal(split(self.prompt, grid, size=4), [[4, 2, 0, 0], [538, 400, 0, 0]])

    def test_padded_prompts_under_jit_and_vmap(self):
        totals, seq_lens = np.array([6, 3, 5, 7, 6]), np.array([938, 320, 938, 938, 939])
        mapped = jax.vmap(functools.partial(split, size=3), (None, None, 0, 0))
        images, lens = jax.jit(mapped)(self.prompt, self.grid, totals, seq_lens)
        assert_equal(images, [[4, 2, 0], [3, 0, 0]] + [[0, 0, 0]] * 3)
        assert_equal(lens, [[538, 400, 0], [320, 0, 0]] + [[0, 0, 0]] * 3)
        with self.assertRaisesRegex(TypeError, "size must be a static int under jit"):
            jax.jit(split)(self.prompt, self.grid)

    def test_text_alone(self):
        assert_equal(split([1] * 5, [], budget=2), [[0, 0, 0], [2, 2, 1]])

    @parameterized.parameters(19, 21)
    def test_placeholder_count(self, count):
        with self.assertRaisesRegex(ValueError, f"image tokens .* 20 in all; got {count}"):
            split([IMAGE] * count + [1] * (21 - count), [[1, 8, 10]])

    @parameterized.parameters(
        ({"size": 1}, "size must be at least 2"),
        ({"budget": 0}, "split_fuse_text_size must be at least 1"),
        ({"total": 7}, "img_total must be from 0 to 6"),
        ({"grid": [2, 20]}, r"grid_thw must be of shape \[N, 3\]"),
    )
    def test_bad_arguments(self, change, message):
        with self.assertRaisesRegex(ValueError, message):
            split(**{"input_ids": self.prompt, "grid": self.grid} | change)

    def test_split_grid(self):
        videos = np.array([[5, 4, 6], [0, 2, 2], [1, 8, 8]])
        groups = [[2, 4, 6], [2, 4, 6], [1, 4, 6], [1, 8, 8]]
        assert_equal(paddle.split_grid(videos.ravel()), groups)
        padded = jax.jit(functools.partial(paddle.split_grid, size=5))(videos)
        assert_equal(padded, [*groups, [0, 0, 0]])
        self.assertEqual(paddle.split_grid([]).shape, (0, 3))
