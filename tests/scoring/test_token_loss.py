"""token_loss against the same loss through score, and the gradients that it must refuse."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from tests.scoring.cases import ROWS, WIDTH, keywords, placed, random_case, specs
from tests.util import FULL, make_mesh, wide

RNG = np.random.default_rng(0)
HIDDEN, HEAD = np.float32(RNG.normal(size=(2, 3, 4))), np.float32(RNG.normal(size=(4, 9)))
TOKENS = np.int32([[1, 2, -100], [8, 0, 3]])


def policy_loss(score, old, advantages, bonus):
    ratio = jnp.exp(jnp.maximum(score.logprob, -20) - old)
    loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    loss -= bonus * jnp.tanh(score.entropy)
    return loss if score.divergence is None else loss + jnp.log1p(score.divergence)


def in_one_pass(floats, tokens, per_token, options, bonus, **static):
    given = keywords(floats, options) | static
    if jax.sharding.get_abstract_mesh().explicit_axes:
        loss_fn, per_token = policy_loss, (*per_token, bonus)
    else:
        loss_fn = functools.partial(policy_loss, bonus=bonus)
    return jaxdecode.token_loss(
        loss_fn, given.pop("hidden"), given.pop("head"), tokens, *per_token, **given
    )


def through_score(floats, tokens, per_token, options, bonus, **static):
    score = jaxdecode.score(**keywords(floats, options), tokens=tokens, **static)
    per_token = (jnp.where(tokens == -1, 0, x) for x in per_token)
    return policy_loss(score, *per_token, bonus).sum(where=tokens != -1), score


@functools.cache
def differentiated(function, **static):
    """In the floats, in `per_token`, and in a number that the loss closes over."""

    def scaled(*args):
        total, score = function(*args, **static)
        return 0.3 * total, score

    return jax.jit(jax.value_and_grad(scaled, (0, 2, 4), has_aux=True))


def random_loss(seed, kind, dtype=np.float32):
    """Padding holds NaN in `per_token` too."""
    case = random_case(seed, kind, dtype)
    old = np.float32(np.where(case.tokens == -1, np.nan, -2 - case.weights[0] ** 2))
    return case._replace(weights=(old, case.weights[1][:, None]))


class LossTestCase(parameterized.TestCase):
    def assert_same(self, got, expected):
        self.assertEqual(jax.tree.structure(got), jax.tree.structure(expected))
        self.assertTrue(np.isfinite(jax.tree.leaves(expected)[0]).all())
        for (path, a), b in zip(
            jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True
        ):
            self.assertEqual((a.shape, a.dtype), (b.shape, b.dtype))
            near = 2e-5 if a.dtype.itemsize == 4 else 2**-6
            slack = near * np.abs(wide(b)).max(where=np.isfinite(wide(b)), initial=0)
            np.testing.assert_allclose(wide(a), wide(b), 0, slack, err_msg=str(path))


class TokenLossTest(LossTestCase):
    @parameterized.named_parameters(
        ("replay", "replay", jnp.float32, {"chunk": 4}),
        ("filters", "filters", jnp.float16, {"chunk": 5, "raw": True, "top_n": 2}),
        ("several_top", "several_top", jnp.float32, {"chunk": 7, "beta": 0.5}),
        ("teacher", "teacher", jnp.bfloat16, {"beta": 0.5}),
    )
    @pytest.mark.ci("several_top", "teacher")
    @pytest.mark.full("filters")
    def test_it_equals_the_same_loss_through_score(self, kind, dtype, static):
        for seed in range(20 if FULL else 4):
            case = random_loss(seed, kind, dtype)
            both = (differentiated(f, **static)(*case, 0.1) for f in (in_one_pass, through_score))
            self.assert_same(*both)

    @pytest.mark.quick
    def test_per_token_broadcasts_and_may_be_a_pytree_with_more_axes(self):
        extras = {"rows": np.float32([[2], [3]]), "pairs": np.ones((1, 3, 2), np.float32)}

        def loss_fn(score, extras, scale, flags):
            return (
                jnp.where(flags, scale * extras["rows"] * extras["pairs"].sum(-1), 0)
                * score.logprob
            )

        def ours(head):
            return jaxdecode.token_loss(
                loss_fn, HIDDEN, head, TOKENS, extras, 0.5, [[True, False, True]]
            )[0]

        def stock(head):
            logprobs = jnp.take_along_axis(
                jax.nn.log_softmax(HIDDEN @ head), TOKENS[..., None] % 9, 2
            )
            return (logprobs[..., 0] * np.float32([[2, 0, 0], [3, 0, 3]])).sum()

        self.assert_same(*(jax.value_and_grad(f)(HEAD) for f in (ours, stock)))

    def test_it_makes_the_logits_once_and_only_the_gradients_that_are_used(self):
        def products(transform):
            def loss(hidden, head):
                return jaxdecode.token_loss(lambda score: -score.logprob, hidden, head, TOKENS)[0]

            text = jax.jit(transform(loss)).lower(HIDDEN, HEAD).compile().as_text()
            return set(re.findall(r'op_name="[^"]*/(\w+,\w+->\w+)/dot_general', text))

        self.assertLen(products(lambda loss: loss), 1)
        self.assertLen(products(jax.grad), 2)
        self.assertLen(products(functools.partial(jax.grad, argnums=(0, 1))), 3)

    @pytest.mark.ci
    def test_under_vmap_scan_and_checkpoint(self):
        def loss(head, hidden, tokens):
            return jaxdecode.token_loss(
                lambda s: s.logprob * s.entropy, hidden, head, tokens, chunk=2
            )

        def mapped(head):
            totals, score = jax.vmap(loss, (None, 0, 0))(head, HIDDEN, tokens)
            return totals.sum(), score

        def scanned(head):
            step = jax.checkpoint(lambda _, rows: (None, loss(head, *rows)))
            totals, score = jax.lax.scan(step, None, (HIDDEN, tokens))[1]
            return totals.sum(), score

        tokens = np.int32([[-1, -1, 2], [8, 0, 3]])
        whole = functools.partial(loss, hidden=HIDDEN, tokens=tokens)
        results = [
            jax.jit(jax.value_and_grad(f, has_aux=True))(HEAD) for f in (whole, mapped, scanned)
        ]
        self.assert_same(results[1], results[0])
        self.assert_same(results[2], results[0])

    @parameterized.named_parameters(("no_rows", (0,), 1), ("scalar", (), 1), ("padding", (2,), -1))
    @pytest.mark.ci
    def test_any_batch(self, batch, token):
        def loss(head):
            hidden = jnp.ones((*batch, 4))
            return jaxdecode.token_loss(lambda s, x: s.logprob / x, hidden, head, token, 1.0)

        (total, score), slope = jax.jit(jax.value_and_grad(loss, has_aux=True))(0 * HEAD)
        count = np.prod(batch) * (token >= 0)
        self.assertEqual(score.logprob.shape, batch)
        np.testing.assert_allclose([total, slope[0, 1]], [-count * np.log(9), count * 8 / 9], 1e-6)

    def test_a_gradient_that_it_cannot_give_is_an_error(self):
        def loss(head):
            return jaxdecode.token_loss(lambda score: score.logprob, HIDDEN, head, TOKENS)

        def both(head):
            total, score = loss(head)
            return total + score.entropy.sum()

        for function in (both, jax.jit(both)):
            with self.assertRaisesRegex(
                TypeError, "token_loss: the Score is for logging, .* entropy"
            ):
                jax.eval_shape(jax.grad(function), HEAD)
        with self.assertRaisesRegex(TypeError, "token_loss: it has no second derivatives"):
            jax.eval_shape(jax.grad(lambda x: jax.grad(lambda x: loss(x)[0])(x).sum()), HEAD)
        with self.assertRaisesRegex(TypeError, "forward-mode"):
            jax.jit(jax.jacfwd(lambda x: loss(x)[0])).lower(HEAD)

    @pytest.mark.quick
    def test_padding_alone_gives_no_gradient_to_a_closure(self):
        @jax.jit
        @jax.grad
        def slope(scale, tokens):
            return jaxdecode.token_loss(
                lambda s, n: -scale * s.logprob / n, HIDDEN, 0 * HEAD, tokens, 4.0
            )[0]

        self.assertEqual(slope(1.0, np.full_like(TOKENS, -1)), 0)
        np.testing.assert_allclose(slope(1.0, TOKENS), 5 * np.log(9) / 4, 1e-6)

    @parameterized.named_parameters(("token_loss", True), ("score", False))
    @pytest.mark.quick
    def test_a_bad_row_adds_no_gradient_through_another_field(self, in_one_pass):
        def loss_fn(score, weight):
            return weight * score.divergence * jnp.exp(score.logprob)

        @jax.jit
        @jax.grad
        def slope(head, tokens, logits, weight=1.0):
            teacher = jaxdecode.Teacher.from_logits(logits)
            if in_one_pass:
                return jaxdecode.token_loss(loss_fn, HIDDEN, head, tokens, weight, teacher=teacher)[
                    0
                ]
            return loss_fn(jaxdecode.score(HIDDEN, head, tokens, teacher=teacher), weight).sum()

        logits, first = HIDDEN @ HEAD[::-1], TOKENS == 1
        expected = slope(HEAD, np.where(first, -1, TOKENS), logits, 1.0)
        spoilt = np.where(first[..., None], np.nan, logits)
        self.assert_same(slope(HEAD, TOKENS, spoilt, 1.0), expected)
        self.assert_same(slope(HEAD, np.where(first, 99, TOKENS), logits, 1.0), expected)
        self.assertTrue(np.isnan(slope(HEAD, TOKENS, logits, np.nan)).all())  # Not the Score's NaN.

    @pytest.mark.quick
    def test_a_loss_that_depends_on_other_tokens_is_refused(self):
        def call(function):
            return jaxdecode.token_loss(lambda s: function(s.logprob), HIDDEN, HEAD, TOKENS)

        for function in (
            lambda x: x / len(x),
            lambda x: x * (1 / x.size),
            lambda x: x * np.arange(len(x), dtype=x.dtype),
            lambda x: x * jnp.arange(len(x), dtype=x.dtype),
            lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
            lambda x: x[::-1],
            lambda x: x[x.astype(int)],
            lambda x: x.at[0].set(0),
            lambda x: (x[:, None] * x[None]).sum(1),
            lambda x: jnp.roll(x, 1),
            lambda x: jnp.convolve(x, jnp.ones(1), "same"),
            lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0)]),
            lambda x: jax.lax.scan(lambda total, y: (total + y,) * 2, 0.0, x)[1],
            jnp.cumsum,
            jnp.sort,
        ):
            with self.assertRaisesRegex(ValueError, "values alone.*divide the total after it"):
                call(function)

    @pytest.mark.quick
    def test_a_loss_may_work_along_a_tokens_own_axes(self):
        def loss_fn(score):
            top, rank = score.top_logprobs, score.rank
            top = jnp.pad(top[:, ::-1].cumsum(1).at[:, 0].set(0), ((0, 0), (1, 0)))
            own = jnp.take_along_axis(top, top.argsort(1), 1).mean(1) + jnp.zeros(len(top))
            own += jax.vmap(lambda x, i: x[i])(top, rank) + jax.nn.one_hot(rank, 4)[:, 0]
            return jnp.interp(own, jnp.arange(3.0), jnp.ones(3)) * jnp.arange(9.0)[rank]

        total, _ = jax.eval_shape(
            lambda: jaxdecode.token_loss(loss_fn, HIDDEN, HEAD, TOKENS, raw=True, top_n=3)
        )
        self.assertEqual(total.shape, ())

    def test_bad_arguments(self):
        mask = np.float32(TOKENS >= 0)
        for loss_fn, per_token, message in (
            (lambda s: s.logprob.mean(), (), r"one value for each token.*got shape \(\)"),
            (lambda s: (s.logprob, s.entropy), (), "one value for each token.*got tuple"),
            (lambda s: s.logprob * mask.ravel(), (), "one value for each token.*not by closure"),
            (lambda s, m: s.logprob * m / m.sum(), (mask,), "values alone.*reduce_sum over tokens"),
            (lambda s, a: s.logprob * jax.nn.standardize(a), (mask,), "values alone"),
            (lambda s, a: s.logprob, (np.ones((3, 1)),), r"per_token\[0\] must be .* \(2, 3\)"),
            (lambda s, a: s.logprob, (np.ones(3),), r"per_token\[0\] must be a scalar, or have"),
            (lambda s, a: s.logprob, (jax.random.key(0),), "must be numbers"),
            (lambda s: s.divergence, (), r"is None. Pass teacher=\.$"),
            (lambda s: s.logprob - s.raw_logprob, (), r"is None. Pass raw=True\.$"),
            (lambda s: s.top_logprobs.sum(1) * s.divergence, (), "Pass teacher= and top_n="),
            (HIDDEN, (), "loss_fn must be a function"),
        ):
            with self.assertRaisesRegex((ValueError, TypeError), f"token_loss: .*{message}"):
                jaxdecode.token_loss(loss_fn, HIDDEN, HEAD, TOKENS, *per_token)


@pytest.mark.ci
class MeshTest(LossTestCase):
    def setUp(self):
        self.case, self.mesh = random_loss(0, "replay"), make_mesh((2, 2), ("x", "v"))
        self.expected = differentiated(through_score, chunk=4)(*self.case, 0.1)
        self.enter_context(jax.set_mesh(self.mesh))

    def test_explicit(self):
        arguments = *placed(self.case, self.mesh), jnp.float32(0.1)
        program = differentiated(in_one_pass, chunk=4).lower(*arguments).compile()
        self.assert_same(program(*arguments), self.expected)
        self.assertNotRegex(program.as_text(), rf"f32\[(\d+,)*{WIDTH}[,\]]")  # Nothing is gathered.

    def test_a_closure_over_an_array_is_refused_with_the_fix(self):
        scale = jax.device_put(np.float32(2), P())
        with self.assertRaisesRegex(ValueError, "token_loss: loss_fn must be .* Pass them after"):
            jaxdecode.token_loss(lambda score: scale * score.logprob, HIDDEN, HEAD, TOKENS)

    @pytest.mark.full
    def test_nothing_split(self):
        arguments = jax.device_put((*self.case, jnp.float32(0.1)), P())
        self.assert_same(differentiated(in_one_pass, chunk=4)(*arguments), self.expected)

    @parameterized.named_parameters(("checked", True), ("unchecked", False))
    @pytest.mark.full("checked")
    def test_shard_map(self, check_vma):
        floats, rows, options = specs(self.case)

        @jax.shard_map(
            in_specs=(floats, rows, rows, options, P()), out_specs=(P(), rows), check_vma=check_vma
        )
        def loss(*args):
            total, score = in_one_pass(*args, chunk=4, axis_name="v")
            return jax.lax.psum(total, "x"), score

        got = differentiated(loss)(*placed(self.case, self.mesh), jnp.float32(0.1))
        self.assert_same(got, self.expected)

    @parameterized.named_parameters(("checked", True), ("unchecked", False))
    def test_a_shard_of_padding_gives_no_gradient_to_a_closure(self, check_vma):
        @jax.jit
        @jax.grad
        @jax.shard_map(in_specs=(P(), P("x")), out_specs=P(), check_vma=check_vma)
        def slope(scale, tokens):
            def loss_fn(score, count, flag):
                return -scale * score.logprob / jnp.where(flag, count, 0.0)

            total, _ = jaxdecode.token_loss(loss_fn, HIDDEN[:1], 0 * HEAD, tokens, 4.0, True)
            return jax.lax.psum(total, "x")

        for last, count in (([1, 2, -1], 2), ([-1] * 3, 0)):
            tokens = jax.device_put(np.int32([[-1] * 3, last]), P("x"))
            np.testing.assert_allclose(slope(1.0, tokens), count * np.log(9) / 4, 1e-6)

    def test_a_gradient_for_each_index_of_a_split_axis(self):
        floats, tokens, per_token, options = placed(self.case, self.mesh)
        shared = {k: floats.pop(k) for k in ("head", "head_bias")}

        def loss(shared, own, bonus):
            floats, tokens, per_token, options = jax.tree.map(lambda x: x[None], own)
            return 0.3 * in_one_pass(floats | shared, tokens, per_token, options, bonus)[0]

        each = jax.jit(jax.vmap(jax.grad(loss), (None, 0, None)))
        got = each(shared, (floats, tokens, per_token, options), jnp.float32(0.1))
        self.assertLen(got["head"], ROWS)
        expected = {k: self.expected[1][0][k] for k in shared}
        self.assert_same({k: np.asarray(x).sum(0) for k, x in got.items()}, expected)


if __name__ == "__main__":
    absltest.main()
