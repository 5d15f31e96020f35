import functools

import jax
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_array_equal

from jaxdecode import paddle

IMAGE = 100295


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
        assert_array_equal(grid, self.grid)
        for chunks in (split(self.prompt, grid), split(self.prompt, self.grid.ravel().tolist())):
            assert_array_equal(chunks, [[4, 2], [538, 400]])
            self.assertEqual([x.dtype for x in chunks], [np.int32, np.int32])
        assert_array_equal(split(self.prompt, grid, size=4), [[4, 2, 0, 0], [538, 400, 0, 0]])

    def test_padded_prompts_under_jit_and_vmap(self):
        totals, seq_lens = np.array([6, 3, 5, 7, 6]), np.array([938, 320, 938, 938, 939])
        mapped = jax.vmap(functools.partial(split, size=3), (None, None, 0, 0))
        images, lens = jax.jit(mapped)(self.prompt, self.grid, totals, seq_lens)
        assert_array_equal(images, [[4, 2, 0], [3, 0, 0]] + [[0, 0, 0]] * 3)
        assert_array_equal(lens, [[538, 400, 0], [320, 0, 0]] + [[0, 0, 0]] * 3)
        with self.assertRaisesRegex(TypeError, "size must be a static int under jit"):
            jax.jit(split)(self.prompt, self.grid)

    def test_text_alone(self):
        assert_array_equal(split([1] * 5, [], budget=2), [[0, 0, 0], [2, 2, 1]])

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
        assert_array_equal(paddle.split_grid(videos.ravel()), groups)
        padded = jax.jit(functools.partial(paddle.split_grid, size=5))(videos)
        assert_array_equal(padded, [*groups, [0, 0, 0]])
        self.assertEqual(paddle.split_grid([]).shape, (0, 3))
