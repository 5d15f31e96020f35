"""A divergence from each kind of teacher: values, gradients, meshes and bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from jaxdecode import Teacher
from tests.scoring.cases import (
    WIDTH,
    ScoreTestCase,
    compiled,
    placed,
    random_case,
    rows_score,
    specs,
    with_gradient,
)
from tests.util import FULL, load_json, make_mesh


@functools.partial(jax.jit, static_argnames="beta")
def of_logits(logits, teacher, beta=0.0):
    """One row's divergence, and its gradient in the student's logits."""

    def divergence(x):
        hidden, head = jnp.zeros(2), jnp.zeros((2, len(x)))
        return jaxdecode.score(hidden, head, 0, head_bias=x, teacher=teacher, beta=beta).divergence

    return jax.value_and_grad(divergence)(jnp.asarray(logits, jnp.float32))


def log(probabilities):
    return jnp.log(jnp.float32(probabilities))


class DivergenceTest(ScoreTestCase):
    @parameterized.named_parameters(
        (f"{kind}_{name}", kind, beta, chunk, dtype)
        for kind, chunk, dtype in (
            ("teacher", None, jnp.bfloat16),
            ("replay_teacher", 4, jnp.float32),
            ("filters_logits", 5, jnp.float16),
            ("several_top", 7, jnp.float32),
        )
        for name, beta in (("forward", 0), ("between", 0.3), ("reverse", 1))
    )
    @pytest.mark.full
    @pytest.mark.ci("replay_teacher_reverse", "filters_logits_forward", "several_top_between")
    @pytest.mark.quick("replay_teacher_between")
    def test_matches_the_oracle(self, kind, beta, chunk, dtype):
        for seed in range(10 if FULL else 2):
            case = random_case(seed, kind, dtype)
            self.assert_matches(compiled(chunk=chunk, beta=beta)(*case), case, beta=beta)

    @parameterized.named_parameters(("forward", 0), ("between", 0.3), ("reverse", 1))
    @pytest.mark.ci("between", "reverse")
    def test_equal_models_bans_and_nan(self, beta):
        logits = np.float32([3, -1, 0.5, -np.inf])
        value, slope = of_logits(logits, Teacher.from_logits(logits), beta)
        self.assertEqual((value, slope.tolist()), (0, [0] * 4))

        # The token that both ban counts for nothing, even if one bans it with a finite number.
        p, q = np.array([0.5, 0.25, 0.25, 0]), np.array([0.25, 0.25, 0.5, 0])
        mixture = (beta * p + (1 - beta) * q)[:3]
        expected = beta * p[:3] @ np.log(p[:3] / mixture) + (1 - beta) * q[:3] @ np.log(
            q[:3] / mixture
        )
        for teacher in (log(p), jnp.nan_to_num(log(p))):
            value, slope = of_logits(log(q), Teacher.from_logits(teacher), beta)
            np.testing.assert_allclose(value, expected or np.log(2) / 4, 1e-5)
            self.assertTrue(slope[0] < 0 == slope[3] < slope[2])

        value, slope = of_logits(logits, Teacher.from_logits(log([0.5, np.nan, 0.5, 0])), beta)
        self.assertTrue(np.isnan(value) and not slope.any())
        value, slope = of_logits(log([1, 0, 0, 0]), Teacher.from_logits(log([0, 1, 0, 0])), beta)
        apart = np.inf if beta in (0, 1) else -beta * np.log(beta) - (1 - beta) * np.log(1 - beta)
        np.testing.assert_allclose([value, *slope], [apart, 0, 0, 0, 0], atol=1e-6)

    def test_a_teachers_nan_spoils_only_that_tokens_divergence(self):
        case = random_case(0, "replay_teacher")
        bad = np.flatnonzero(case.tokens[:, 0] >= 0)[:3]
        case.weights[2][bad] = 0
        teacher = case.options["teacher"] | {"hidden": case.options["teacher"]["hidden"].copy()}
        teacher["hidden"][bad], weights = np.nan, case.weights[2].copy()
        weights[bad] = np.nan
        run = compiled(chunk=4, beta=0.3)
        values, slopes = jax.tree.map(
            np.array,
            run(*case[:2], (*case.weights[:2], weights), case.options | {"teacher": teacher}),
        )
        self.assertTrue(np.isnan(values[2][bad]).all())
        values[2][bad] = np.asarray(run(*case)[0][2])[bad]
        self.assert_matches((values, slopes), case, beta=0.3)

    def test_the_top_tokens_and_all_the_others(self):
        def divergence(student, tokens, teacher):
            return of_logits(log(student), Teacher.from_top(np.int32(tokens), log(teacher)))

        value, _ = divergence([0.625, 0.375, 1e-9], [0, 1, -1], [0.5, 0.3, 0])
        np.testing.assert_allclose(value, 0.8 * np.log(0.8) + 0.2 * np.log(0.2e9), 1e-5)  # 3.6
        for tokens, teacher in (
            ([0, 1, -1], [0.5, 0.3, 9]),
            ([1, 0, 1], [0.3, 0.5, 0.3]),
            ([2, 1, 0], [0.2, 0.3, 0.5]),
            ([-1, -1, -1], [0, 0, 0]),
        ):
            value, slope = divergence([0.5, 0.3, 0.2], tokens, teacher)
            np.testing.assert_allclose([value, *slope], 0, atol=2e-7)
        np.testing.assert_allclose(
            divergence([0.5, 0.5, 0], [0, 1, -1], [0.5, 0.5, 0])[0], 0, 0, 1e-7
        )
        self.assertGreaterEqual(divergence([0.5, 0.5, 1e-9], [0, 1, -1], [0.51, 0.51, 0])[0], 0)
        for tokens, teacher in (
            ([0, 3, -1], [0.5, 0.3, 0]),
            ([-1] * 3, [np.nan] * 3),
            ([0, 1, -1], [0.8, 0.4, 0]),
        ):
            value, slope = divergence([0.5, 0.3, 0.2], tokens, teacher)
            self.assertTrue(np.isnan(value) and not slope.any())

        # A remainder that float32 cannot hold as a probability.
        value, slope = of_logits(
            [0.0, -300, -300], Teacher.from_top(np.int32([0, -1, -1]), log([0.5] * 3))
        )
        np.testing.assert_allclose(value, 150 - 1.5 * np.log(2), 1e-6)
        np.testing.assert_allclose(slope, [0.5, -0.25, -0.25], 1e-5)

    @pytest.mark.quick
    def test_top_logits_or_probabilities_are_refused(self):
        for values in ([0.5, 0.3], [900.0, 2.0], [[np.nan, 0.0], [-0.1, -0.2]]):
            with self.assertRaisesRegex(ValueError, "from_top: logprobs must be .* not logits"):
                Teacher.from_top([0, 1], values)
        # Rounding, a repeat and padding are no excess.
        Teacher.from_top([1, 0, 1, -1, -100], np.log([0.53, 0.53, 0.53, 9, 9]))

    @pytest.mark.ci
    def test_the_teacher_gets_no_gradient_and_may_be_shared(self):
        rng = np.random.default_rng(0)
        hidden, head = np.float32(rng.normal(size=(2, 3, 4))), np.float32(rng.normal(size=(4, 9)))

        def total(teacher):
            return jaxdecode.score(hidden, head, 0, teacher=teacher).divergence.sum()

        value, slopes = jax.value_and_grad(total)(Teacher(hidden[0], head))
        self.assertFalse(slopes.hidden.any() or slopes.head.any())
        alone = jaxdecode.score(hidden[1], head, 0, teacher=Teacher(hidden[0], head))
        np.testing.assert_allclose(value, alone.divergence.sum(), 1e-5)

    @parameterized.named_parameters(("forward", 0), ("between", 1), ("reverse", 2))
    @pytest.mark.full("forward", "reverse")
    @pytest.mark.ci("between")
    def test_it_agrees_with_liger(self, index):
        given = load_json("liger_jsd.json")
        case = given["cases"][index]
        student, teacher = (tuple(map(jnp.float32, given[name])) for name in ("student", "teacher"))
        labels = np.int32(given["labels"])

        def mean(hidden, head, bias):
            total, _ = jaxdecode.token_loss(
                lambda score: 0.75 * score.divergence - 0.25 * score.raw_logprob,
                hidden,
                head,
                labels,
                head_bias=bias,
                teacher=Teacher(*teacher[:2], head_bias=teacher[2]),
                beta=case["beta"],
                temperature=given["temperature"],
                raw=True,
            )
            return total / int((labels >= 0).sum())

        value, slopes = jax.jit(jax.value_and_grad(mean, (0, 1, 2)))(*student)
        np.testing.assert_allclose(value, case["loss"], 1e-5)
        for got, expected in zip(slopes, case["gradients"], strict=True):
            np.testing.assert_allclose(got, expected, 1e-4, 1e-6)

    def test_bad_arguments(self):
        hidden, head = np.ones((3, 4)), np.ones((4, 9))
        top = Teacher.from_top([[0, 1]], [[-1.0, -2.0]])
        for keywords, message in (
            (
                {"teacher": Teacher(hidden, np.ones((4, 12)))},
                r"vocabulary of 12 and the student one of 9.*teacher's head: head\[..., :9\]",
            ),
            ({"teacher": Teacher.from_logits(np.ones(12))}, r"teacher's logits: logits\[..., :9\]"),
            ({"teacher": Teacher.from_logits(np.ones(7))}, r"student's head: head\[..., :7\]"),
            ({"teacher": Teacher(hidden, np.ones((5, 9)))}, "teacher's head must be .* E = 4"),
            ({"teacher": Teacher(hidden[:2], head)}, "teacher's hidden must be of shape"),
            ({"teacher": Teacher.from_top([0, 1], [-1.0])}, "teacher's logprobs must be .* K = 2"),
            ({"teacher": top, "bitmask": [1]}, "bitmask must be left out with Teacher.from_top"),
            ({"teacher": top, "temperature": 0}, "temperature must be above 0 with a teacher"),
            ({"teacher": top, "beta": 1.5}, "beta must be from 0"),
            ({"teacher": top, "beta": np.nan}, "beta must be from 0"),
            ({"teacher": top, "beta": jnp.float32(1)}, "beta must be a Python number"),
            ({"beta": 0.5}, "beta must be left out when there is no teacher"),
            ({"teacher": np.ones((3, 9))}, "teacher must be a Teacher"),
        ):
            with self.assertRaisesRegex((ValueError, TypeError), f"score: .*{message}"):
                jaxdecode.score(hidden, head, 0, **keywords)


@pytest.mark.ci
class MeshTest(ScoreTestCase):
    @parameterized.named_parameters(
        ("hidden", "replay_teacher", 0.3),
        ("logits", "filters_logits", 1),
        ("top", "several_top", 0),
    )
    @pytest.mark.full("hidden")
    def test_explicit(self, kind, beta):
        raw = {"raw": True, "top_n": 3} if "top" in kind else {}
        case, mesh = random_case(3, kind, raw=bool(raw)), make_mesh((2, 2), ("x", "v"))
        with jax.set_mesh(mesh):
            program = compiled(chunk=4, beta=beta, **raw).lower(*placed(case, mesh)).compile()
            got = program(*placed(case, mesh))
        self.assert_matches(got, case, beta=beta)
        self.assertNotRegex(program.as_text(), rf"f(32|16)\[(\d+,)*{WIDTH}[,\]]")  # No gather.

    @parameterized.named_parameters(
        ("checked", "teacher", True),
        ("unchecked", "teacher", False),
        ("top_unchecked", "several_top", False),
    )
    @pytest.mark.full("checked", "top")
    def test_shard_map(self, kind, check_vma):
        case, mesh = random_case(4, kind), make_mesh((2, 2), ("x", "v"))
        local = functools.partial(rows_score, chunk=4, beta=0.3, axis_name="v")
        fn = jax.shard_map(
            local, mesh=mesh, in_specs=specs(case), out_specs=P("x"), check_vma=check_vma
        )
        with jax.set_mesh(mesh):
            self.assert_matches(with_gradient(fn)(*placed(case, mesh)), case, beta=0.3)


if __name__ == "__main__":
    absltest.main()
