"""score, and several ids a row: values, gradients, transformations, meshes and memory."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import NamedSharding

import jaxdecode
from tests.oracles import scoring as oracle
from tests.util import FULL, each_implementation, make_mesh, wide

# Up to 6 kept ids are gathered. Split in two, a group and a word of the mask straddle the shards.
ROWS, DEPTH, WIDTH = 24, 8, 400
KINDS = {
    "plain": (),
    "filters": ("head_bias", "filters", "bitmask"),
    "several": ("soft_cap", "bitmask", "several"),
    "replay": ("head_bias", "soft_cap", "bitmask", "kept"),
}


class Case(NamedTuple):
    floats: dict
    tokens: np.ndarray  # [ROWS, N]
    weights: tuple
    options: dict


def random_case(seed, kind, dtype=np.float32):
    """A third of the rows are padding, and hold NaN."""
    rng, has = np.random.default_rng(seed), KINDS[kind]
    tokens = rng.integers(WIDTH, size=(ROWS, 5 if "several" in has else 1), dtype=np.int32)
    tokens[:, -1], tokens[rng.random(tokens.shape) < 0.2] = tokens[:, 0], -1
    tokens[rng.random(ROWS) < 0.2] = -1
    hidden = np.where((tokens == -1).all(1)[:, None], np.nan, rng.normal(size=(ROWS, DEPTH)))
    floats = {
        "hidden": hidden.astype(dtype),
        "head": rng.normal(size=(DEPTH, WIDTH)).astype(dtype),
        "temperature": np.float32(rng.choice([0, 0.6, 1, 1, 1, 2], ROWS)),
        "head_bias": rng.normal(size=WIDTH).astype(dtype),
        "soft_cap": np.float32(rng.uniform(4, 9, ROWS)),
    }
    floats = {k: x for k, x in floats.items() if k in ("hidden", "head", "temperature", *has)}
    options = {}
    if "bitmask" in has:  # It allows id 0, which every list of `kept` has.
        options["bitmask"] = np.bitwise_or(*rng.integers(2**32, size=(2, ROWS, 13), dtype="u4")) | 1
    if "filters" in has:
        options["top_k"] = np.int32(rng.choice([0, 0, 40, 300], ROWS))
        options["top_p"] = np.float32(rng.choice([1, 1, 0.9], ROWS))
        tokens[::2] = np.where(tokens < 0, -1, np.argsort(hidden @ wide(floats["head"]))[:, -2:-1])[
            ::2
        ]
    if "kept" in has:  # Short and long lists with repeats and strays, overflows, and all -1.
        kept = rng.integers(-3, WIDTH + 9, (ROWS, 10), np.int32)
        kept[:, 0], kept[::2, 2], kept[::3, 1] = 0, kept[::2, 1], tokens[::3, 0]
        kept[np.arange(10) >= rng.choice([0, 0, 1, 3, 6, 10], (ROWS, 1))] = -1
        overflowed = (kept[:, 0] < 0) & (rng.random(ROWS) < 0.7)
        kept[overflowed, 0] = -(2**31) + 2 * rng.integers(10, 90, overflowed.sum())
        options["kept"] = kept
    weights = np.float32(rng.normal(size=tokens.shape)), np.float32(rng.normal(size=ROWS))
    return Case(floats, tokens, weights, options)


def rows_score(floats, tokens, options, **static):
    """With the axis that makes room for several ids."""
    per_row = {k: x[:, None] for k, x in (floats | options).items() if not k.startswith("head")}
    result = jaxdecode.score(**(floats | per_row), tokens=tokens, **static)
    return result.logprob, result.entropy[:, 0]


def with_gradient(fn):
    def run(floats, tokens, weights, options):
        values, pull = jax.vjp(lambda floats: fn(floats, tokens, options), floats)
        return values, pull(weights)[0]

    return jax.jit(run)


@functools.cache
def compiled(**static):
    return with_gradient(functools.partial(rows_score, **static))


class ScoreTestCase(parameterized.TestCase):
    def assert_matches(self, got, case):
        values, slopes = oracle.score(*case[:3], **case.options)
        for a, b in zip(got[0], values, strict=True):
            np.testing.assert_allclose(a, b, 2e-5, 2e-5)
        for name, slope in slopes.items():
            dtype = case.floats[name].dtype
            self.assertEqual(got[1][name].dtype, dtype)
            slack = max(5e-5, 2 * float(jnp.finfo(dtype).eps)) * np.abs(slope).max()
            np.testing.assert_allclose(wide(got[1][name]), slope, 0, slack, err_msg=name)


class ScoreTest(ScoreTestCase):
    @parameterized.named_parameters(
        ("plain", "plain", None, jnp.bfloat16),
        ("filters", "filters", 5, jnp.float32),
        ("several", "several", 7, jnp.float16),
        ("replay", "replay", 4, jnp.float32),
        ("row_by_row", "replay", 1, jnp.bfloat16),
    )
    @pytest.mark.ci("several", "row_by_row")
    @pytest.mark.quick("replay")
    def test_matches_the_oracle(self, kind, chunk, dtype):
        for seed in range(40 if FULL else 6):
            case = random_case(seed, kind, dtype)
            self.assert_matches(compiled(chunk=chunk)(*case), case)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_every_cut(self, implementation):
        case = random_case(0, "filters")
        case.tokens[4:] = -1  # The interpreter takes seconds a row.
        self.assert_matches(compiled(chunk=4, implementation=implementation)(*case), case)

    def test_a_head_of_another_dtype(self):
        case = random_case(0, "plain")
        case.floats["head"] = case.floats["head"].astype(jnp.bfloat16)
        self.assert_matches(compiled()(*case), case)

    @parameterized.named_parameters(("filters", "filters", 5), ("replay", "replay", 4))
    @pytest.mark.ci("replay")
    def test_a_bad_row_harms_no_other(self, kind, chunk):
        case = random_case(1, kind)
        tokens = case.tokens.copy()
        bad = np.flatnonzero(tokens[:, 0] >= 0)[:12]
        case.floats["hidden"][bad[:9], 0], case.floats["temperature"][bad[9:]] = np.nan, -1
        for weights in case.weights:
            weights[bad] = np.nan
        values, slopes = jax.tree.map(np.array, compiled(chunk=chunk)(*case))
        for value in values:
            self.assertTrue(np.isnan(value[bad]).all())
            value[bad] = 0
        tokens[bad] = -1
        self.assert_matches((values, slopes), case._replace(tokens=tokens))

    @parameterized.parameters(("filters", 5), ("replay", 4))
    def test_an_id_outside_the_vocabulary(self, kind, chunk):
        case = random_case(1, kind)
        case.tokens[:], case.tokens[::2], case.weights[1][:] = WIDTH, -2, 0
        np.nan_to_num(case.floats["hidden"], copy=False)
        (logprob, entropy), slopes = compiled(chunk=chunk)(*case)
        self.assertTrue(np.isnan(logprob).all() and np.isfinite(entropy).all())
        self.assertFalse(any(slope.any() for slope in slopes.values()))

    @parameterized.parameters(np.nan, np.inf)
    def test_a_bad_column_of_the_head_that_is_left_out_harms_no_gradient(self, value):
        case = random_case(0, "replay")
        case.options["bitmask"][:, 0] &= ~np.uint32(1 << 3)
        kept = case.options["kept"]
        kept[kept[:, 0] == 0, 1], case.tokens[case.tokens == 3] = 3, 4
        spoilt = case.floats | {"head": case.floats["head"].copy()}
        spoilt["head"][:, 3] = value
        self.assert_matches(compiled(chunk=4)(spoilt, *case[1:]), case)

    def test_a_bad_column_of_the_head_with_no_mask(self):
        hidden, head = np.ones((2, 4), np.float32), np.zeros((4, 9), np.float32)
        head[:, 3], head[0, 1] = np.nan, 1

        @jax.jit
        @functools.partial(jax.value_and_grad, argnums=(0, 1))
        def total(hidden, head, kept):
            return jaxdecode.score(hidden, head, 1, kept=kept).logprob.sum()

        value, slopes = total(hidden, head, np.int32([-1, -1]))
        self.assertTrue(np.isnan(value) and not any(x.any() for x in slopes))
        value, (of_hidden, _) = total(hidden, head, np.int32([1, 2]))
        np.testing.assert_allclose(value, -2 * np.log1p(1 / np.e), 1e-6)
        np.testing.assert_allclose(of_hidden, [[1 / (1 + np.e), 0, 0, 0]] * 2, 1e-6)

    def test_a_cap_lifts_no_ban(self):
        case = random_case(0, "replay")
        case.floats["head_bias"][1::2] = -np.inf
        got = compiled(chunk=4)(*case)
        banned = (case.tokens > 0) & (case.tokens % 2 == 1)
        self.assertEqual(set(got[0][0][banned].tolist()), {-np.inf})
        self.assert_matches(got, case)

    def test_labels_padded_with_minus_100(self):
        case = random_case(0, "replay")
        labels = np.where(case.tokens == -1, -100, case.tokens)
        self.assert_matches(compiled(chunk=4)(*case._replace(tokens=labels)), case)

    @pytest.mark.ci
    def test_it_replays_a_rollouts_bans_and_forced_tokens(self):
        floats = random_case(0, "plain").floats
        hidden, head = np.nan_to_num(floats["hidden"], nan=0.1), floats["head"]
        logits = hidden @ head
        bans = {"bias_ids": logits.argmax(1)[:, None], "bias": -np.inf}
        drawn = jaxdecode.next_token(jax.random.key(0), logits, **bans, top_p=0.5, max_kept=8)
        self.assertBetween((drawn.kept_count > 8).sum(), 2, ROWS - 2)
        got = jaxdecode.score(hidden, head, drawn.token, kept=drawn.kept)
        np.testing.assert_allclose(got.logprob, drawn.logprob, atol=1e-5)
        for width in (WIDTH, 32):  # By each route.
            forced = jaxdecode.score(hidden[0], head[:, :width], 1, kept=[1], bitmask=[1])
            self.assertEqual((forced.logprob, forced.entropy), (0, 0))

    @parameterized.named_parameters(
        ("empty", 0), ("empty_axis", 3, 0), ("scalar",), ("two_axes", 2, 3)
    )
    @pytest.mark.ci("scalar", "two_axes")
    def test_any_batch(self, *batch):
        def total(hidden, head):
            got = jaxdecode.score(hidden, head, 1, kept=[1, 2], bitmask=[7], temperature=0.5)
            self.assertEqual((got.logprob.shape, got.entropy.shape), (batch, batch))
            return got.logprob.sum()

        value, slope = jax.value_and_grad(total, 1)(jnp.ones((*batch, 2)), jnp.zeros((2, 128)))
        np.testing.assert_allclose(value, -np.log(2) * np.prod(batch), 1e-6)
        np.testing.assert_allclose(slope[0, :4], np.prod(batch) * np.array([0, 1, -1, 0]))

    @parameterized.parameters((1, 1, 1), (1, 3, 5), (3, 1, 5), (3, 5, 1))
    @pytest.mark.ci
    def test_axes_of_one(self, rows, depth, width):
        def total(hidden, head, bias):
            return jaxdecode.score(hidden, head, 0, head_bias=bias).logprob.sum()

        ones = jnp.ones((rows, depth), "bfloat16"), jnp.ones((depth, width), "bfloat16")
        value, slopes = jax.value_and_grad(total, (0, 1, 2))(*ones, jnp.ones(width))
        np.testing.assert_allclose(value, -rows * np.log(width), 1e-6)
        np.testing.assert_allclose(slopes[2][0], rows * (1 - 1 / width), 1e-6)

    def test_a_bfloat16_heads_gradient_does_not_drift(self):
        rng = np.random.default_rng(0)
        floats = {
            "hidden": (1 + rng.normal(size=(2048, DEPTH))).astype(jnp.bfloat16),
            "head": rng.normal(0, 0.3, (DEPTH, WIDTH)).astype(jnp.bfloat16),
            "temperature": np.ones(2048, np.float32),
        }
        tokens, ones = rng.integers(9, size=(2048, 1), dtype=np.int32), floats["temperature"]
        case = floats, tokens, (ones[:, None], ones)
        got, expected = compiled(chunk=8)(*case, {})[1]["head"], oracle.score(*case)[1]["head"]
        self.assertLess(np.linalg.norm(wide(got) - expected), 0.003 * np.linalg.norm(expected))

    def test_bad_arguments(self):
        good = {"hidden": np.ones((3, 1, 4)), "head": np.ones((4, 9)), "tokens": [[0]] * 3}
        for changes, message in (
            ({"head": np.ones((9, 4))}, r"head must be of shape \[D, V\], where D = 4"),
            ({"head_bias": np.ones(4)}, r"head_bias must be of shape \[V\], where V = 9"),
            ({"tokens": [0, 1]}, r"tokens must be of shape"),
            ({"tokens": [[0, 1]] * 2}, r"tokens must be of shape"),
            ({"tokens": [[0, 1]] * 3, "kept": [0]}, "tokens must be one id a row when kept"),
            ({"kept": [0], "top_k": 2}, "top_k must be left out"),
            ({"chunk": 0}, "chunk must be at least 1"),
            ({"soft_cap": 0}, "soft_cap must be positive"),
            ({"soft_cap": np.nan}, "soft_cap must be finite"),
            ({"axis_name": "v"}, "axis_name='v' is not an axis"),
        ):
            with self.assertRaisesRegex(ValueError, f"score: {message}"):
                jaxdecode.score(**good | changes)


class TransformTest(ScoreTestCase):
    @pytest.mark.quick
    def test_vmap_inside_and_outside_grad(self):
        case = random_case(2, "replay")
        shared = {k: case.floats[k] for k in ("head", "head_bias")}
        own = {k: x for k, x in case.floats.items() if k not in shared}

        def one_row(shared, own, tokens, options):
            got = jaxdecode.score(**shared, **own, tokens=tokens[0], **options, chunk=4)
            return got.logprob[None], got.entropy

        def mapped(floats, tokens, options):
            parts = ({k: floats[k] for k in part} for part in (shared, own))
            return jax.vmap(jax.checkpoint(one_row), (None, 0, 0, 0))(*parts, tokens, options)

        self.assert_matches(with_gradient(mapped)(*case), case)

        def each_gradient(own, tokens, weights, options):
            values, pull = jax.vjp(lambda s, o: one_row(s, o, tokens, options), shared, own)
            return values, pull(weights)

        values, (of_shared, of_own) = jax.jit(jax.vmap(each_gradient))(own, *case[1:])
        self.assert_matches((values, {k: x.sum(0) for k, x in of_shared.items()} | of_own), case)

    def test_vmap_over_any_operand(self):
        rng = np.random.default_rng(0)
        hidden, heads = (
            np.float32(rng.normal(size=(3, 1, 4))),
            np.float32(rng.normal(size=(2, 4, 9))),
        )
        tokens, temperatures = rng.integers(9, size=(3, 5, 2)), np.float32([0.5, 2])

        def logprob(head, tokens, temperature):
            return jaxdecode.score(hidden, head, tokens, temperature=temperature).logprob

        for axes in ((0, None, None), (None, 2, None), (None, None, 0)):
            pairs = list(zip((heads, tokens, temperatures), axes, (0, 2, 0), strict=True))
            got = jax.vmap(logprob, axes)(*(x.take(0, n) if a is None else x for x, a, n in pairs))
            expected = logprob(*(x.take(0 if a is None else 1, n) for x, a, n in pairs))
            np.testing.assert_allclose(got[1], expected, 1e-5)

    def test_scratch_follows_the_chunk(self):
        """Not the rows, nor a mapped axis, nor a bitmask that the rows share."""

        def scratch(sequences):
            def loss(hidden, head, tokens):
                def one(hidden, tokens):
                    return jaxdecode.score(hidden, head, tokens, bitmask=np.full(256, 5)).logprob

                return jax.vmap(one)(hidden, tokens).sum()

            shapes = ((sequences, 512, 16), "f4"), ((16, 8192), "f4"), ((sequences, 512), "i4")
            lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*(jnp.zeros(*s) for s in shapes))
            return lowered.compile().memory_analysis().temp_size_in_bytes

        self.assertLess(scratch(20) - scratch(2), 18 * 512 * 16 * 4)


@pytest.mark.ci
class MeshTest(ScoreTestCase):
    def specs(self, case):
        floats = dict.fromkeys(case.floats, P("x")) | {"head": P(None, "v")}
        return floats | ({"head_bias": P("v")} if "head_bias" in floats else {}), P("x"), P("x")

    def placed(self, case, mesh):
        floats, *others = jax.tree.map(lambda spec: NamedSharding(mesh, spec), self.specs(case))
        return jax.device_put(tuple(case), (floats, *others, others[0]))

    @parameterized.named_parameters((kind, kind) for kind in ("replay", "several"))
    @pytest.mark.quick("several")
    @pytest.mark.ci("replay")
    def test_explicit(self, kind):
        case, mesh = random_case(3, kind), make_mesh((2, 2), ("x", "v"))
        with jax.set_mesh(mesh):
            program = compiled(chunk=4).lower(*self.placed(case, mesh)).compile()
            got = program(*self.placed(case, mesh))
        self.assert_matches(got, case)
        self.assertEqual(got[1]["head"].sharding.spec, P(None, "v"))
        self.assertNotRegex(program.as_text(), rf"f32\[(\d+,)*{WIDTH}[,\]]")  # Nothing is gathered.

    @parameterized.parameters(True, False)
    def test_shard_map(self, check_vma):
        case, mesh = (
            random_case(4, "filters" if check_vma else "replay"),
            make_mesh((2, 2), ("x", "v")),
        )
        local = functools.partial(rows_score, chunk=4, axis_name="v")
        fn = jax.shard_map(
            local, mesh=mesh, in_specs=self.specs(case), out_specs=P("x"), check_vma=check_vma
        )
        with jax.set_mesh(mesh):
            self.assert_matches(with_gradient(fn)(*self.placed(case, mesh)), case)

    def test_vmap_over_a_split_axis(self):
        case, mesh = random_case(5, "plain"), make_mesh((2, 2), ("x", "v"))

        def mapped(floats, tokens, _):
            def one_row(hidden, tokens, temperature):
                got = jaxdecode.score(hidden, floats["head"], tokens[0], temperature=temperature)
                return got.logprob[None], got.entropy

            return jax.vmap(one_row)(floats["hidden"], tokens, floats["temperature"])

        with jax.set_mesh(mesh):
            self.assert_matches(with_gradient(mapped)(*self.placed(case, mesh)), case)

    def test_auto(self):
        case = random_case(6, "plain")
        mesh = make_mesh((2, 2), ("x", "v"), (jax.sharding.AxisType.Auto,) * 2)
        self.assert_matches(compiled(chunk=4)(*self.placed(case, mesh)), case)


class SeveralIdsTest(ScoreTestCase):
    def test_logprobs_match_the_oracle(self):
        def from_logits(floats, tokens, options):
            logits = (jnp.nan_to_num(floats["hidden"]) @ floats["head"])[:, None]
            settings = {"temperature": floats["temperature"][:, None], "top_k": 300}
            spread = jaxdecode.entropy(logits, where=(tokens >= 0).any(1)[:, None], **settings)
            return jaxdecode.logprobs(logits, tokens, **settings), spread[:, 0]

        run = with_gradient(from_logits)
        for seed in range(5):
            case = random_case(seed, "several")._replace(options={"top_k": np.full(ROWS, 300)})
            del case.floats["soft_cap"]
            self.assert_matches(run(*case), case)

    def test_strays_and_none(self):
        got = jaxdecode.logprobs(np.zeros((1, 4)), [0, 4, -1, -100, -2, 0])
        np.testing.assert_allclose(got, [-np.log(4), np.nan, 0, 0, np.nan, -np.log(4)], 1e-6)
        self.assertEqual(
            jaxdecode.logprobs(np.zeros((2, 1, 4)), np.zeros((2, 0), int)).shape, (2, 0)
        )

    def test_any_other_widening_is_an_error(self):
        for logits, tokens in (
            ((1, 1, 9), (3,)),
            ((1, 9), (2, 3)),
            ((1, 2, 9), (3, 2)),
            ((9,), (3,)),
        ):
            with self.assertRaisesRegex(ValueError, "logprobs: tokens must be of shape"):
                jaxdecode.logprobs(np.zeros(logits), np.zeros(tokens, int))

    def test_the_gradient_of_a_likely_token_survives_bfloat16(self):
        gradient = jax.grad(lambda x: jaxdecode.logprobs(x[None], [0, 0]).mean())(
            jnp.bfloat16([8, 0])
        )
        np.testing.assert_allclose(wide(gradient), np.array([1, -1]) / (1 + np.e**8), 2**-7)

    def test_many_ids_take_no_copy_of_the_logits_each(self):
        logits = jax.ShapeDtypeStruct((64, 1, 50257), jnp.float32)
        gradient = jax.jit(jax.grad(lambda x, ids: jaxdecode.logprobs(x, ids).sum()))
        program = gradient.lower(logits, jax.ShapeDtypeStruct((64, 32), jnp.int32)).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 2.25 * 4 * logits.size)


if __name__ == "__main__":
    absltest.main()
