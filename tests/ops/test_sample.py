"""Which tokens survive, and that `sample` draws no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.native import library
from tests.oracles import sampling as oracle
from tests.util import FULL, IMPLEMENTATIONS, awkward_logits, each_implementation, grid

INF, NAN = np.inf, np.nan
KEY = jax.random.key(0)
TOLERANCE = 1e-5  # Of mass.
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
P, Q = np.log([0.4, 0.3, 0.2, 0.1]), np.log([0.5, 0.3, 0.15, 0.05])
NEGATIVE_NAN = np.uint32(0xFFC00000).view(np.float32)

# Logits, parameters, and the survivors: None for a bad row.
CASES = [
    ([NAN, NAN], {}, None),
    ([-INF, -INF], {}, None),
    ([0, INF], {}, None),
    ([-INF, 0], {}, {1}),
    *(([0] * 700 + [NEGATIVE_NAN] + [0] * 323, {"top_k": k}, None) for k in (16, 17)),
    ([3, 11, 10, -INF], {"temperature": 0}, {1}),
    ([0, 0, 0, 0], {"top_p": 0.5}, {0, 1}),
    ([0, 0, 0, 0], {"top_p": 0.51}, {0, 1, 2}),
    ([0, 0, 0, 0], {"top_p": 0.5, "top_k": 4}, {0, 1}),
    ([0, 1, 1], {"top_p": 0}, {1}),
    ([0, 1, 1], {"min_p": 1}, {1, 2}),
    ([0, -60], {"top_p": 1}, {0, 1}),
    ([0, -60], {"top_p": 1, "top_k": 2}, {0, 1}),
    (P, {"temperature": 0.5, "top_p": 0.8}, {0, 1}),
    (P, {"top_k": 2, "top_p": 0.5}, {0}),
    *((P + shift, {"min_p": 0.6}, {0, 1}) for shift in (0, 100, -100)),
    (np.log([1, 0.1, 0.09]), {"min_p": 0.1}, {0, 1}),
    (Q, {"min_p": 0.4, "top_p": 0.6}, {0, 1}),
    ([1, 21.375, 21.375, 21.375], {"top_k": 1}, {1}),
    ([1, 21.375, 21.375, 21.375], {"top_k": 2}, {1, 2}),
    ([-0.0, 0.0, -1], {"top_k": 1}, {0}),
    *(([0, 1], {"temperature": t}, None) for t in (-1, NAN, INF)),
    ([0, 1], {"top_p": 1.5}, None),
    ([0, 1], {"min_p": -0.1}, None),
]
BOTH_FIRST = {"min_p_first": True, "top_p_first": True}
# Each order of the filters, with its cases.
ORDERS = {
    "usual": ({}, CASES),
    "min_p_first": (
        {"min_p_first": True},
        [
            (Q, {"min_p": 0.4, "top_p": 0.6}, {0}),
            (Q, {"min_p": 0.4, "top_p": 0.6, "top_k": 3}, {0}),
        ],
    ),
    "top_p_first": (
        {"top_p_first": True},
        [
            (P, {"top_k": 2, "top_p": 0.5}, {0, 1}),
            (P, {"top_k": 3, "top_p": 0.5}, {0, 1}),
            (P, {"top_k": 2, "top_p": 0.95}, {0, 1}),
            (P, {"top_k": 3, "top_p": 0.75, "min_p": 0.6}, {0, 1}),
        ],
    ),
    "both_first": (
        BOTH_FIRST,
        [
            (P, {"top_k": 3, "top_p": 0.75, "min_p": 0.4}, {0, 1}),
            (P, {"top_k": 2, "top_p": 0.5, "min_p": 0.4}, {0, 1}),
            (P, {"top_k": 2, "top_p": 0.42, "min_p": 0.4}, {0}),
        ],
    ),
}
# One of each path through the sampler.
MIXED = [
    {"top_k": 50, "top_p": 0.9, "temperature": 0.8},
    {"top_p": 0.6},
    {"min_p": 0.05, "temperature": 1.5},
    {"top_k": 200, "min_p": 0.001, "temperature": 3.0},
    {"top_k": 300, "temperature": 5.0},
    {"top_k": 400, "top_p": 0.8, "temperature": 4.0},
    {"top_p": 0.001, "temperature": 50.0},
    {},
]
# Most tests share one shape, since compiling is most of their time.
ROWS, WIDTH = 4, 1024


def per_row(settings):
    return {
        name: jnp.array([row.get(name, default) for row in settings], type(default))
        for name, default in DEFAULTS.items()
    }


def padded(row, width=WIDTH):
    return np.pad(np.float32(row), (0, width - len(row)), constant_values=-INF)


def in_batches(function, logits, settings):
    """Calls `function` on `ROWS` rows at a time. Bad rows, which are cheap, fill the last call."""
    count = len(logits)
    logits = np.pad(logits, ((0, -count % ROWS), (0, 0)), constant_values=NAN)
    settings = settings + [{}] * (-count % ROWS)
    results = [
        function(logits[i : i + ROWS], **per_row(settings[i : i + ROWS]))
        for i in range(0, count, ROWS)
    ]
    return np.concatenate(results)[:count]


def run(logits, settings, implementation, **static):
    """The filtered logits and a token for each row."""
    static["implementation"] = implementation
    return (
        in_batches(lambda x, **kw: jaxdecode.filter_logits(x, **kw, **static), logits, settings),
        in_batches(lambda x, **kw: jaxdecode.sample(KEY, x, **kw, **static), logits, settings),
    )


class SurvivorsTest(parameterized.TestCase):
    def assert_matches_oracle(self, logits, settings, implementation, **static):
        filtered, tokens = run(logits, settings, implementation, **static)
        for row, got, token, sampling in zip(logits, filtered, tokens, settings, strict=True):
            kept = got > -INF
            least, most = (
                oracle.survivors(row, **sampling, **static, slack=s)
                for s in (-TOLERANCE, TOLERANCE)
            )
            self.assertTrue((least <= kept).all() and (kept <= most).all(), sampling)
            self.assertTrue(token >= 0 and kept[token], sampling)
            row = row.astype(np.float64)
            expected = (row - row.max()) / (sampling.get("temperature") or 1)
            np.testing.assert_allclose(got[kept], expected[kept], rtol=1e-5)
        if implementation != "native" and not library.MISSING:  # It was written apart from them.
            with jax.default_device(jax.devices("cpu")[0]):
                np.testing.assert_array_equal(tokens, run(logits, settings, "native", **static)[1])

    @parameterized.named_parameters(
        (f"{order}_{name}", *ORDERS[order], name) for order in ORDERS for name in IMPLEMENTATIONS
    )
    @pytest.mark.ci("xla")
    @pytest.mark.full("interpret", "both_first_xla")
    @pytest.mark.quick("usual")
    def test_cases(self, order, cases, implementation):
        logits, settings, answers = map(list, zip(*cases, strict=True))
        results = run(np.stack(list(map(padded, logits))), settings, implementation, **order)
        for filtered, token, sampling, answer in zip(*results, settings, answers, strict=True):
            if answer is None:
                self.assertTrue(token == -1 and np.isnan(filtered).all(), sampling)
            else:
                self.assertEqual(set(np.flatnonzero(filtered > -INF)), answer, sampling)
                self.assertIn(token, answer)

    @each_implementation
    def test_every_path(self, implementation):
        self.assert_matches_oracle(awkward_logits(0, len(MIXED), WIDTH), MIXED, implementation)

    @grid(interpreted=(50257,))
    @pytest.mark.full("xla")
    @pytest.mark.ci("interpret", "1_bfloat16_xla", "262144_float32_xla")
    def test_any_width(self, implementation, width, dtype):
        settings = MIXED if implementation != "interpret" else MIXED[1::-1] + MIXED[2:3]
        logits = awkward_logits(1, len(settings), width, dtype)
        self.assert_matches_oracle(logits, settings, implementation)

    @parameterized.named_parameters(
        (f"{name}_{implementation}", order, implementation)
        for name, (order, _) in ORDERS.items()
        for implementation in ("xla", "native")
    )
    @pytest.mark.ci("xla")
    @pytest.mark.full("both_first_xla")
    def test_random_parameters(self, order, implementation):
        rng = np.random.default_rng(2)
        settings = [
            {
                "temperature": float(rng.choice([0, 0.3, 1, 2, 10])),
                "top_k": int(rng.choice([0, -1, 1, 7, 64, 65, 256, 257, 900, WIDTH, 10**6])),
                "top_p": float(rng.choice([1, 0, rng.random(), 0.999])),
                "min_p": float(rng.choice([0, 0, 1, rng.random() ** 4])),
            }
            for _ in range(400)
        ]
        logits = awkward_logits(3, len(settings), WIDTH)
        self.assert_matches_oracle(logits, settings, implementation, **order)

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_tiny_temperature(self, implementation):
        settings = [{"temperature": t} for t in (0, 2e-38, 1e-4, 1e-45)]
        for dtype in (np.float32, np.float16)[: 2 if FULL or implementation != "interpret" else 1]:
            logits = np.tile(padded([3, 11, 10, -INF]), (ROWS, 1)).astype(dtype)
            got = jaxdecode.sample(KEY, logits, **per_row(settings), implementation=implementation)
            np.testing.assert_array_equal(got, 1)

    @parameterized.named_parameters(
        (f"{width}_{name}", name, width, dtype)
        for width, dtype in ((1, jnp.bfloat16), (8193, jnp.float32), (50257, jnp.bfloat16))
        for name in IMPLEMENTATIONS
        if FULL or name != "interpret" or width == 50257
    )
    @pytest.mark.full("xla")
    @pytest.mark.ci("interpret", "8193_xla")
    def test_lanes_past_the_end(self, implementation, width, dtype):
        logits = np.full((ROWS, width), -INF, dtype)
        logits[0::2, 0] = logits[1::2, -1] = -5
        sampling = per_row([{}, {}, {"top_k": 5}, {"top_k": 5}])
        got = jaxdecode.sample(KEY, logits, **sampling, implementation=implementation)
        np.testing.assert_array_equal(got, [0, width - 1] * 2)

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_equal_logits_with_a_tiny_nucleus(self, implementation):
        settings = [{"top_p": 0.01}, {"top_p": 0.0}]
        self.assert_matches_oracle(np.zeros((2, WIDTH), np.float32), settings, implementation)

    def test_logits_made_in_the_same_program(self):
        """XLA may skip a fused producer's rounding to 16 bits, for some of its readers only."""

        def ops(logits):
            kept = jaxdecode.filter_logits(logits, top_k=5, min_p=np.arange(64) % 2) > -INF
            return kept, jaxdecode.min_p_filter(logits, 1.0) > 0

        def soft_cap(x):
            return 30 * jnp.tanh(x / 30)

        x = awkward_logits(6, 64, 200, jnp.bfloat16)
        fused, logits = jax.jit(lambda x: (ops(soft_cap(x)), soft_cap(x)))(x)
        for got, expected in zip(fused, ops(logits), strict=True):
            np.testing.assert_array_equal(got, expected)

    def test_filters_that_are_off_change_no_token(self):
        logits = awkward_logits(4, ROWS, WIDTH)
        off = per_row([{"top_k": WIDTH}, {"top_k": -3}, {"top_k": 2**30}, {}])
        np.testing.assert_array_equal(
            jaxdecode.sample(KEY, logits, **off), jaxdecode.sample(KEY, logits, **per_row([{}] * 4))
        )

    @parameterized.named_parameters(
        (f"{'_'.join(sampling) or 'none'}_{name}", sampling, name)
        for sampling in (
            {},
            {"temperature": 0},
            {"top_k": 300},
            {"top_p": 0.5},
            {"min_p": 0.01},
            {"top_p": 0.7, "min_p": 0.01, "min_p_first": True},
        )
        for name in IMPLEMENTATIONS
    )
    @pytest.mark.full("xla", "interpret")
    @pytest.mark.ci("none_xla", "none_interpret", "top_p_xla", "min_p_interpret")
    @pytest.mark.ci("top_k_xla")
    def test_settings_that_compile_to_nothing_act_as_traced_ones(self, sampling, implementation):
        logits = awkward_logits(7, ROWS, WIDTH)
        logits[-1, 5] = NAN
        first = sampling.get("min_p_first", False)
        expected = run(logits, [sampling] * ROWS, "auto", min_p_first=first)
        sampling = {"top_k": None, "top_p": None, "min_p": None} | sampling
        sampling["implementation"] = implementation
        np.testing.assert_allclose(jaxdecode.filter_logits(logits, **sampling), expected[0], 1e-6)
        np.testing.assert_array_equal(jaxdecode.sample(KEY, logits, **sampling), expected[1])


class LogprobsTest(parameterized.TestCase):
    def test_values(self):
        logits = awkward_logits(5, len(MIXED), WIDTH)
        sampling = per_row(MIXED)
        top = jaxdecode.top_logprobs(logits, 6, **sampling)
        again = jaxdecode.logprobs(logits, top.tokens[:, 1], **sampling)
        np.testing.assert_array_equal(again, np.where(top.tokens < 0, 0, top.logprobs)[:, 1])
        for row, settings, values, tokens in zip(logits, MIXED, *top, strict=True):
            probs = oracle.probabilities(row, **settings)
            best = np.argsort(-probs, kind="stable")[:6]
            np.testing.assert_array_equal(tokens, np.where(probs[best] > 0, best, -1))
            np.testing.assert_allclose(np.exp(values), probs[best], rtol=1e-4)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_gradient(self, implementation):
        settings = [{"top_k": 3, "temperature": 0.5}, {"top_p": 0.8}, {"top_k": 1}, {"top_k": 2}]
        logits = np.tile(padded([1, -INF, 2, 0.5, -3]), (ROWS, 1))
        sampling = per_row(settings)

        def total(logits, temperature):
            sampling["temperature"] = temperature
            values = jaxdecode.logprobs(
                logits, [0, 2, 0, -1], **sampling, implementation=implementation
            )
            return values.sum(), values

        (by_logit, by_temperature), values = jax.grad(total, (0, 1), has_aux=True)(
            logits, sampling["temperature"]
        )
        np.testing.assert_array_equal(values[2:], [-INF, 0])
        np.testing.assert_array_equal(by_logit[2:], 0)
        np.testing.assert_array_equal(by_temperature[2:], 0)
        for i, (token, temperature) in enumerate([(0, 0.5), (2, 1.0)]):
            probs = oracle.probabilities(logits[i], **settings[i])
            expected = (np.eye(WIDTH)[token] - probs) / temperature
            np.testing.assert_allclose(values[i], np.log(probs[token]), atol=1e-6)
            np.testing.assert_allclose(by_logit[i], expected, atol=1e-6)
            slope = -expected @ np.nan_to_num(logits[i], neginf=0) / temperature
            np.testing.assert_allclose(by_temperature[i], slope, atol=1e-5)

    def test_bad_rows_and_tokens_are_nan_with_zero_gradient(self):
        logits = np.stack([padded(row) for row in ([0, NAN], [-INF], [0, 1], [0, 1])])
        tokens = np.array([0, 0, 2**32 + 1, -2])
        values, pullback = jax.vjp(
            lambda x: jaxdecode.logprobs(x, tokens, **per_row([{}] * 4)), logits
        )
        self.assertTrue(np.isnan(values).all())
        np.testing.assert_array_equal(pullback(jnp.ones(ROWS))[0], 0)

    def test_gradient_of_filter_logits(self):
        jacobian = jax.jacobian(lambda x: jaxdecode.filter_logits(x, temperature=0.5, top_k=2))
        np.testing.assert_array_equal(
            jacobian(jnp.array([1.0, 3.0, 0.0])), [[2, -2, 0], [0, 0, 0], [0, 0, 0]]
        )


if __name__ == "__main__":
    absltest.main()
