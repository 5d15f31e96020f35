import collections
import functools

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_array_equal

from jaxdecode import paddle
from tests.oracles import paddle as oracle
from tests.util import FULL, each_implementation, load_json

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
    @pytest.mark.full("interpret")
    def test_example(self, implementation):
        step = paddle.beam_search(**BEAM_EXAMPLE, implementation=implementation)
        assert_array_equal(step.selected_ids, [[4], [5], [3], [8]])
        assert_array_equal(step.selected_scores, np.float32([[0.6], [0.5], [0.9], [0.7]]))
        assert_array_equal(step.parent_idx, [0, 0, 2, 3])
        assert_array_equal(step.selected_lod, [0, 2, 2, 3, 4])

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_outputs_of_paddle(self, implementation):
        # Cases share a call, and so a compilation, when their static arguments agree.
        groups = collections.defaultdict(list)
        for case in load_json("paddle_beam.json")["cases"]:
            groups[case["beam_size"], case["end_id"], case["is_accumulated"]].append(case)
        if implementation == "interpret" and not FULL:  # It takes about a second a prefix.
            groups = {(2, 0, False): groups[2, 0, False][:1]}
        for options, cases in groups.items():
            case = join_cases(cases)
            arrays = [case[name] for name in ("pre_ids", "pre_scores", "ids", "scores", "lod")]
            step = paddle.beam_search(*arrays, *options, implementation=implementation)
            ids, scores, parents, lod = map(np.ravel, jax.device_get(step))
            real = ids >= 0  # A source with fewer candidates than beams selects padding too.
            assert_array_equal(ids[real], case["selected_ids"])
            np.testing.assert_allclose(scores[real], case["selected_scores"], atol=1e-5)
            assert_array_equal(parents[real], case["parent_idx"])
            assert_array_equal(np.r_[0, real.cumsum()][lod], case["selected_lod"])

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
            assert_array_equal(got, expected + [(-1, -1, -np.inf)] * (size - len(expected)))
            offsets = np.searchsorted([row[0] for row in expected], np.arange(prefixes + 1))
            assert_array_equal(steps.selected_lod[i], offsets)

    def test_columns_and_size(self):
        columns = {name: np.c_[BEAM_EXAMPLE[name]] for name in ("pre_ids", "pre_scores", "lod")}
        step = paddle.beam_search(**BEAM_EXAMPLE | columns, size=5)
        assert_array_equal(step.parent_idx, [0, 0, 2, 3, -1])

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
        assert_array_equal(step.selected_scores[:, 0], np.float32([0.6, np.nan, 0.9, 0.7]))
        with self.assertRaisesRegex(TypeError, "size must be a static int under jit"):
            search(scores, np.array([0, 2, 4]), size=None)
