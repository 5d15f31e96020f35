"""Tests of locate_items and split_fuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode
from tests.oracles import scheduling as oracle
from tests.util import make_mesh

POLICIES = ("shrink", "extend", "split")
INT32_MAX = 2**31 - 1


def random_prompts(count, max_items=5):
    """Prompts, and the same as arrays with the padding items strewn among the real ones."""
    rng = np.random.default_rng(0)
    prompts = [oracle.random_prompt(rng, max_items, 6) for _ in range(count)]
    starts = rng.integers(-3, 40, (count, max_items))
    lens = np.zeros_like(starts)
    for row, (_, items) in enumerate(prompts):
        places = np.sort(rng.choice(max_items, len(items), replace=False))
        starts[row, places], lens[row, places] = np.reshape(items, (-1, 2)).T
    return prompts, np.array([seq_len for seq_len, _ in prompts]), starts, lens


class LocateItemsTest(parameterized.TestCase):
    def test_matches_oracle(self):
        rng = np.random.default_rng(1)
        ids, lens = rng.choice([1, 9], (3000, 6), p=[0.3, 0.7]), rng.integers(0, 4, (3000, 3))
        starts, ok = jaxdecode.locate_items(ids, lens, placeholder_id=9)
        expected = [oracle.locate_items(*row, 9) for row in zip(ids, lens, strict=True)]
        self.assertBetween(ok.sum(), 100, 2900)
        self.assertEqual(ok.tolist(), [row is not None for row in expected])
        self.assertEqual(starts.tolist(), [row or [-1] * 3 for row in expected])

    @parameterized.parameters((19, False), (20, True), (21, False))
    def test_placeholder_count(self, count, ok):
        ids = [1] + [9] * count + [1] * (22 - count)
        self.assertEqual(jaxdecode.locate_items(ids, [12, 8], placeholder_id=9).ok, ok)

    @parameterized.parameters(([INT32_MAX, INT32_MAX, 4],), ([3, -1, 0],))
    def test_lengths_that_only_seem_to_add_up(self, lens):
        self.assertFalse(jaxdecode.locate_items([9, 9], jnp.array(lens), placeholder_id=9).ok)

    @parameterized.parameters(([], [], True), ([1], [], True), ([9], [], False), ([], [1], False))
    def test_empty(self, ids, lens, ok):
        self.assertEqual(jaxdecode.locate_items(ids, lens, placeholder_id=9).ok, ok)


class SplitFuseTest(parameterized.TestCase):
    @parameterized.parameters(
        ("shrink", [3, 4, 2], [0, 1, 0]),
        ("extend", [7, 2, 0], [1, 0, 0]),
        ("split", [4, 4, 1], [1, 0, 0]),
    )
    def test_cut_inside_an_item(self, policy, lens, items):
        chunks = jaxdecode.split_fuse(9, [3], [4], budget=4, max_chunks=3, policy=policy)
        self.assertEqual([x.tolist() for x in chunks], [lens, items, np.count_nonzero(lens), True])

    @parameterized.parameters(*POLICIES)
    def test_matches_oracle(self, policy):
        prompts, seq_lens, starts, lens = random_prompts(500)
        budgets = np.arange(500) % 9 + 1
        result = jaxdecode.split_fuse(
            seq_lens, starts, lens, budget=budgets, max_chunks=12, policy=policy
        )
        for prompt, budget, *got in zip(prompts, budgets, *jax.device_get(result), strict=True):
            chunks = oracle.split_fuse(*prompt, budget, policy)
            ok = chunks is not None and len(chunks) <= 12
            chunks = chunks if ok else []
            padded = np.array(chunks + [(0, 0)] * (12 - len(chunks))).T.tolist()
            self.assertEqual([x.tolist() for x in got], [*padded, len(chunks), ok])

    @parameterized.named_parameters(
        ("item_over_the_budget", 9, [1, 0], [6, 0], 4),
        ("too_few_chunks", 17, [0, 0], [0, 0], 4),
        ("overlap", 9, [1, 3], [3, 2], 4),
        ("out_of_order", 9, [5, 1], [2, 2], 4),
        ("past_the_end", 9, [7, 0], [3, 0], 4),
        ("end_overflows", 9, [INT32_MAX, 0], [3, 0], 4),
        ("negative_start", 9, [-1, 0], [3, 0], 4),
        ("negative_item", 9, [3, 0], [-1, 0], 4),
        ("negative_prompt", -1, [0, 0], [0, 0], 4),
        ("no_budget", 9, [0, 0], [0, 0], 0),
    )
    def test_bad_data_spoils_its_own_row(self, *bad):
        good = (9, [3, 0], [4, 0], 4)
        *prompts, budget = (jnp.array(pair) for pair in zip(bad, good, strict=True))
        chunks = jaxdecode.split_fuse(*prompts, budget=budget, max_chunks=4)
        self.assertEqual(chunks.ok.tolist(), [False, True])
        self.assertEqual(chunks.count.tolist(), [0, 3])
        self.assertEqual(chunks.lens.tolist(), [[0, 0, 0, 0], [3, 4, 2, 0]])

    @parameterized.parameters(
        ({"budget": 0}, ValueError, "split_fuse: budget must be at least 1; got 0"),
        ({"budget": 1.5}, TypeError, "budget must be of an integer dtype"),
        ({"policy": "grow"}, ValueError, "policy must be one of 'shrink'"),
        ({"item_lens": [1, 2]}, ValueError, "item_lens must be of shape .* N = 1"),
        ({"max_chunks": -1}, ValueError, "max_chunks must be at least 0"),
    )
    def test_bad_arguments(self, change, error, message):
        good = {"seq_len": 9, "item_starts": [3], "item_lens": [4], "budget": 4, "max_chunks": 3}
        with self.assertRaisesRegex(error, message):
            jaxdecode.split_fuse(**good | change)

    def test_empty(self):
        split = functools.partial(jaxdecode.split_fuse, budget=4, max_chunks=0)
        self.assertTrue(split(0, [], []).ok)
        self.assertFalse(split(1, [], []).ok)
        nothing = np.zeros((0, 2), int)
        self.assertEqual(split(3, nothing, nothing, max_chunks=5).lens.shape, (0, 5))

    def test_cost_ignores_the_number_of_tokens(self):
        # Work or memory for each of two billion tokens would not go unnoticed.
        start = 2**30 - 5
        chunks = jaxdecode.split_fuse(INT32_MAX, [start], [10], budget=2**30, max_chunks=3)
        self.assertEqual(chunks.lens.tolist(), [start, 2**30, 4])

    @parameterized.parameters("vmap", "scan", "x64", "shard_map", "Auto", "Explicit")
    def test_transforms(self, transform):
        def both(ids, lens):
            starts, _ = jaxdecode.locate_items(ids, lens, placeholder_id=9)
            return jaxdecode.split_fuse(8, starts, lens, budget=3, max_chunks=5)

        ids = np.array([np.roll([9, 9, 9, 9, 1, 1, 1, 1], shift) for shift in range(4)])
        lens = np.array([[2, 2], [1, 3], [4, 0], [3, 1]])
        if transform == "vmap":
            nested = jax.vmap(jax.vmap(both, (1, 0)), (None, 0))
            got = jax.tree.map(lambda x: x[0], nested(ids.T, lens[None]))
        elif transform == "scan":
            _, got = jax.lax.scan(lambda _, row: (None, both(*row)), None, (ids, lens))
        elif transform == "x64":
            with jax.enable_x64():
                got = both(ids, lens)
        else:
            kind = AxisType.Auto if transform == "Auto" else AxisType.Explicit
            mesh = make_mesh((2,), ("x",), (kind,))
            mapped = jax.shard_map(both, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
            with jax.set_mesh(mesh):
                sharded = jax.device_put((ids, lens), NamedSharding(mesh, P("x")))
                got = jax.jit(mapped if transform == "shard_map" else both)(*sharded)
        for actual, expected in zip(got, both(ids, lens), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
