"""score, and several ids a row: values, gradients, transformations, meshes and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from tests.oracles import scoring as oracle
from tests.scoring.cases import (
    DEPTH,
    ROWS,
    TOP_N,
    WIDTH,
    ScoreTestCase,
    compiled,
    placed,
    random_case,
    rows_score,
    specs,
    with_gradient,
)
from tests.util import FULL, each_implementation, make_mesh, wide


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

    @pytest.mark.ci
    def test_several_ids_with_kept(self):
        for seed in range(40 if FULL else 6):
            case = random_case(seed, "several_replay")
            self.assert_matches(compiled(chunk=4)(*case), case)

    @pytest.mark.ci
    def test_a_token_that_joins_survivors_which_are_all_banned_is_certain(self):
        bias = np.float32([-np.inf, -np.inf, 5, np.nan, *[0] * 252])
        kept = np.int32([[[0, -1]], [[0, 1]], [[2, -1]]])
        ids = np.int32([[0, 1, 2, 3]])
        nan, no = np.nan, -np.inf
        expected = [[0, nan, 0, nan], [nan, nan, 0, nan], [no, no, 0, nan]]
        got = jaxdecode.score(
            np.ones((3, 1, 2)), np.zeros((2, 256)), ids, head_bias=bias, kept=kept
        )
        np.testing.assert_array_equal(got.logprob, expected)
        got = jaxdecode.logprobs(np.broadcast_to(bias, (3, 1, 256)), ids, kept=kept)
        np.testing.assert_array_equal(got, expected)

    @parameterized.named_parameters(
        ("replay_teacher", "replay_teacher"), ("several", "several"), ("plain", "plain")
    )
    @pytest.mark.ci("several")
    @pytest.mark.full("plain", "replay_teacher")
    def test_the_raw_fields_match_the_oracle(self, kind):
        for seed in range(3):
            case = random_case(seed, kind, raw=True)
            self.assert_matches(compiled(chunk=7, raw=True, top_n=TOP_N)(*case), case)

    def test_ranks_and_top_tokens_ignore_the_mask_and_the_settings(self):
        logits = np.float32([[1, 3, 3, -np.inf, 0], [0, np.nan, 0, 0, 0], [0] * 5])
        tokens = [[0, 1, 2, 3, 5, -1], [0] * 6, [-1] * 6]
        hidden = np.float32([[1, 0], [np.nan, 0], [1, 0]])[:, None]
        head, bias = np.float32([[1, 3, 3, 0, 0], [0] * 5]), np.float32([0, 0, 0, -np.inf, 0])
        got = jaxdecode.score(
            hidden, head, tokens, head_bias=bias, bitmask=[1], temperature=0.5, raw=True, top_n=5
        )
        logp = oracle.log_softmax(logits[0])
        self.assertEqual(got.rank.tolist(), [[3, 1, 2, 5, 0, 0], [0] * 6, [0] * 6])
        self.assertEqual(got.top_tokens[:, 0].tolist(), [[1, 2, 0, 4, -1], [-1] * 5, [-1] * 5])
        expected = [[*logp[:4], np.nan, 0], [np.nan] * 6, [0] * 6]
        np.testing.assert_allclose(got.raw_logprob, expected, 1e-6)
        expected = [np.sort(logp)[::-1], [np.nan] * 5, [-np.inf] * 5]
        np.testing.assert_allclose(got.top_logprobs[:, 0], expected, 1e-6)
        self.assertIsNone(got.divergence)

    @pytest.mark.ci
    def test_a_wide_head_is_scored_a_few_rows_at_a_time(self):
        rng = np.random.default_rng(0)
        case = random_case(0, "plain")
        case.floats["head"] = np.float32(rng.normal(size=(DEPTH, 100_000)))
        self.assert_matches(compiled(chunk=13)(*case), case)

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
            ({"kept": [0], "top_k": 2}, "top_k must be left out"),
            ({"top_n": 10}, "top_n must be from 0 to 9"),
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
    @parameterized.named_parameters((kind, kind) for kind in ("replay", "several"))
    @pytest.mark.quick("several")
    @pytest.mark.ci("replay")
    def test_explicit(self, kind):
        case, mesh = random_case(3, kind), make_mesh((2, 2), ("x", "v"))
        with jax.set_mesh(mesh):
            program = compiled(chunk=4).lower(*placed(case, mesh)).compile()
            got = program(*placed(case, mesh))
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
            local, mesh=mesh, in_specs=specs(case), out_specs=P("x"), check_vma=check_vma
        )
        with jax.set_mesh(mesh):
            self.assert_matches(with_gradient(fn)(*placed(case, mesh)), case)

    def test_vmap_over_a_split_axis(self):
        case, mesh = random_case(5, "plain"), make_mesh((2, 2), ("x", "v"))

        def mapped(floats, tokens, _):
            def one_row(hidden, tokens, temperature):
                got = jaxdecode.score(hidden, floats["head"], tokens[0], temperature=temperature)
                return got.logprob[None], got.entropy

            return jax.vmap(one_row)(floats["hidden"], tokens, floats["temperature"])

        with jax.set_mesh(mesh):
            self.assert_matches(with_gradient(mapped)(*placed(case, mesh)), case)

    def test_a_gradient_for_each_index_of_a_split_axis(self):
        case, mesh = random_case(5, "replay"), make_mesh((2, 2), ("x", "v"))

        @jax.jit
        def each_gradient(floats, *others):
            shared = {k: floats[k] for k in ("head", "head_bias")}
            own = {k: x for k, x in floats.items() if k not in shared}

            def one_row(own, tokens, weights, options):
                def score(shared, own):
                    got = jaxdecode.score(**shared, **own, tokens=tokens[0], **options)
                    return got.logprob[None], got.entropy

                values, pull = jax.vjp(score, shared, own)
                return values, pull(weights)

            return jax.vmap(one_row)(own, *others)

        with jax.set_mesh(mesh):
            values, (of_shared, of_own) = each_gradient(*placed(case, mesh))
        self.assertEqual(of_shared["head"].sharding.spec, P("x", None, "v"))
        totals = {k: np.asarray(x).sum(0) for k, x in of_shared.items()}
        self.assert_matches((values, totals | of_own), case)

    def test_auto(self):
        case = random_case(6, "plain")
        mesh = make_mesh((2, 2), ("x", "v"), (jax.sharding.AxisType.Auto,) * 2)
        self.assert_matches(compiled(chunk=4)(*placed(case, mesh)), case)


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

    @pytest.mark.ci
    def test_with_kept_each_id_gets_what_it_would_get_alone(self):
        case = random_case(0, "several_replay")
        del case.floats["head_bias"], case.options["bitmask"]

        def from_logits(floats, tokens, options):
            logits = (jnp.nan_to_num(floats["hidden"]) @ floats["head"])[:, None]
            replay = {
                "temperature": floats["temperature"][:, None],
                "kept": options["kept"][:, None],
            }
            spread = jaxdecode.entropy(logits, where=(tokens >= 0).any(1)[:, None], **replay)
            return jaxdecode.logprobs(logits, tokens, **replay), spread[:, 0]

        self.assert_matches(with_gradient(from_logits)(*case), case)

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
