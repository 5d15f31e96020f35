"""generate, and the rule that finishes a row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding
from jax.tree_util import Partial

import jaxdecode
from jaxdecode import Finish
from tests.loops.table_model import as_function, prefill, random_tables, step_fn, take_rows
from tests.oracles import decoding as oracle
from tests.oracles import penalties as penalty_oracle
from tests.util import KERNEL, make_mesh

ROWS, VOCAB, STEPS = 8, 24, 6
NO_STOPS = np.full((ROWS, 2, 3), -1)


def recording_step(state, tokens):
    """The table model, which also notes the tokens that it is fed."""
    here = jnp.arange(STEPS, dtype=state["step"].dtype)[None] == state["step"][:, None] - 1
    return step_fn(state | {"fed": jnp.where(here, tokens[:, None], state["fed"])}, tokens)


def run(tables, key=None, **options):
    """Passes every option in one shape, so that the tests share a compiled loop."""
    rows = len(tables["start"])
    defaults = {"token_limits": STEPS, "min_new_tokens": 0, "temperature": 0.0, "top_k": 0}
    options = {"eos_ids": [-1, -1], "stop": NO_STOPS[:rows]} | defaults | options
    options |= {name: jnp.broadcast_to(jnp.array(options[name]), rows) for name in defaults}
    state, logits = prefill(tables)
    state["fed"] = jnp.full_like(state["by_step"][..., 0], -1, jnp.int32)
    key = keys(rows) if key is None else key
    return jaxdecode.generate(key, recording_step, state, logits, max_new_tokens=STEPS, **options)


def keys(rows=ROWS):
    return jax.random.split(jax.random.key(0), rows)


def scripted(*scripts):
    """Tables whose rows say these tokens in turn."""
    tables = random_tables(0, ROWS, VOCAB, STEPS)
    for row, script in enumerate(scripts):
        tables["by_step"][row, np.arange(len(script)), script] = 100
    return tables


def outputs(result):
    rows = zip(result.tokens.tolist(), result.lengths.tolist(), result.finish.tolist(), strict=True)
    return [(tokens[:length], Finish(finish).name) for tokens, length, finish in rows]


class StoppingTest(absltest.TestCase):
    def test_a_limit_does_not_hide_an_eos(self):
        script = [10, 11, 2, 20, 21, 22]
        limits = [5, 3, 2, 0, 99, 6, 6, 6]
        result = run(scripted(*[script] * 4, [9] * 6), eos_ids=[1, 2], token_limits=limits)
        expected = [([10, 11, 2], "EOS")] * 2 + [([10, 11], "LENGTH"), ([], "LENGTH")]
        self.assertEqual(outputs(result)[:5], [*expected, ([9] * 6, "LENGTH")])

    def test_stops_belong_to_their_row(self):
        script = [7, 8, 9, 9, 9, 9]
        stop = NO_STOPS.copy()
        stop[:4, 1] = [[7, 8, -1], [5, -1, -1], [-1, 8, 9], [9, 7, -1]]
        expected = [([7, 8], "STOP"), (script, "LENGTH"), ([7, 8, 9], "STOP"), (script, "LENGTH")]
        self.assertEqual(outputs(run(scripted(*[script] * 4), stop=stop))[:4], expected)

    def test_random_rules_match_the_oracle(self):
        reasons = set()
        for seed in range(20):
            rng = np.random.default_rng(seed)
            tables = random_tables(seed, ROWS, VOCAB, STEPS)
            tables["by_step"][..., 5:] -= 100  # Few tokens, so that stops happen.
            stop = rng.integers(5, size=NO_STOPS.shape)
            stop[np.arange(3) >= rng.integers(4, size=(ROWS, 2, 1))] = -1
            limits, minimums = rng.integers(STEPS + 1, size=ROWS), rng.integers(4, size=ROWS)
            result = run(
                tables, eos_ids=[0, -1], stop=stop, token_limits=limits, min_new_tokens=minimums
            )
            for row, got in enumerate(outputs(result)):
                expected = oracle.greedy(
                    as_function(tables, row),
                    eos_ids=[0],
                    stops=[s[s >= 0].tolist() for s in stop[row]],
                    limit=limits[row],
                    min_new_tokens=minimums[row],
                )
                self.assertEqual(got, expected)
                reasons.add(got[1])
            padding = np.arange(STEPS) >= np.asarray(result.lengths)[:, None]
            np.testing.assert_array_equal(result.tokens == -1, padding)
        self.assertEqual(reasons, {"EOS", "STOP", "LENGTH"})

    def test_a_bad_row_keeps_its_tokens_and_the_others_go_on(self):
        tables = random_tables(1, ROWS, VOCAB, STEPS)
        expected = outputs(run(tables))
        tables["by_step"][0, 2, 3] = np.nan
        tables["by_step"][1, 0] = -np.inf
        tables["by_step"][2, 5, 0] = np.inf
        for row, length in enumerate([2, 0, 5]):
            expected[row] = (expected[row][0][:length], "ERROR")
        result = run(tables)
        self.assertEqual(outputs(result), expected)
        self.assertTrue(np.isfinite(result.logprobs).all())

    def test_bad_traced_parameters_fail_their_row(self):
        result = run(
            random_tables(0, ROWS, VOCAB, STEPS),
            token_limits=[-1] + [2] * 7,
            min_new_tokens=[0, -1] + [0] * 6,
            temperature=[1, 1, np.nan] + [1] * 5,
        )
        self.assertEqual(result.finish.tolist(), [Finish.ERROR] * 3 + [Finish.LENGTH] * 5)
        self.assertEqual(result.lengths.tolist(), [0] * 3 + [2] * 5)

    def test_the_model_gets_no_needless_call_and_finished_rows_get_token_0(self):
        result = run(scripted([4, 5], *[[2, 3, 4, 5]] * 7), eos_ids=[5, -1])
        fed = [[4, 0, 0, -1, -1, -1], [2, 3, 4, -1, -1, -1]]
        self.assertEqual(result.state["fed"][:2].tolist(), fed)


class SamplingTest(parameterized.TestCase):
    def test_step_n_samples_with_fold_in_n(self):
        tables = random_tables(2, ROWS, VOCAB, STEPS)
        result = run(tables, temperature=2.0)
        state, logits = prefill(tables)
        for step in range(STEPS):
            key = jax.vmap(jax.random.fold_in, (0, None))(keys(), step)
            tokens = jaxdecode.sample(key, logits, temperature=2.0)
            np.testing.assert_array_equal(result.tokens[:, step], tokens)
            logits, state = step_fn(state, tokens)

    @parameterized.named_parameters([(KERNEL,) * 2])
    @pytest.mark.ci("interpret")
    def test_the_kernels_draw_the_same_tokens(self, implementation):
        tables, options = random_tables(2, ROWS, VOCAB, STEPS), {"temperature": 2.0, "top_k": 9}
        expected = run(tables, token_limits=2, **options)
        options |= {"token_limits": 2, "implementation": implementation}
        result = run(take_rows(tables, [0]), keys()[:1], **options)
        np.testing.assert_array_equal(result.tokens, expected.tokens[:1])
        np.testing.assert_allclose(result.logprobs, expected.logprobs[:1], atol=1e-5)

    def test_logprobs_match_the_oracle(self):
        tables = random_tables(3, ROWS, VOCAB, STEPS)
        result = run(tables, temperature=0.7, top_k=5, eos_ids=[0, 1])
        for row, (tokens, _) in enumerate(outputs(result)):
            expected = np.zeros(STEPS)
            for step, token in enumerate(tokens):
                logits = as_function(tables, row)(tokens[:step]) / 0.7
                logits[logits < np.sort(logits)[-5]] = -np.inf
                expected[step] = oracle.log_softmax(logits)[token]
            np.testing.assert_allclose(result.logprobs[row], expected, atol=1e-5)

    @parameterized.named_parameters(
        ("filtered", "filtered", False), ("raw", "raw", False), ("raw_processed", "raw", True)
    )
    @pytest.mark.ci("raw")
    def test_reports_are_those_of_next_token(self, report, has_processor):
        tables = random_tables(7, ROWS, VOCAB, STEPS)
        tables["by_step"][..., 0] += 2
        options = {"temperature": 1.5, "top_k": 6, "presence": 0.5}
        options |= {"report": report, "top_n": 2, "max_kept": 7}
        hook = {"processor": lambda state, logits, *_: (logits, state)} if has_processor else {}
        result = run(tables, eos_ids=[0, -1], min_new_tokens=2, pad_id=99, **options, **hook)
        self.assertBetween(result.lengths.min(), 3, STEPS - 1)

        state, logits = prefill(tables)
        fields = ["tokens", "logprobs", "top_tokens", "top_logprobs", "kept", "kept_count"]
        for step in range(STEPS):
            drawn = jaxdecode.next_token(
                jax.vmap(jax.random.fold_in, (0, None))(keys(), step),
                logits,
                output_tokens=np.where(np.arange(STEPS) < step, result.tokens, -1),
                bitmask=[~1 if step < 2 else -1],
                **options,
            )
            running = step < np.asarray(result.lengths)
            pairs = zip(vars(drawn).values(), (99, 0, -1, -np.inf, -1, 0), strict=True)
            for name, (expected, padding) in zip(fields, pairs, strict=True):
                expected = np.where(running, np.transpose(expected), padding).T
                np.testing.assert_allclose(getattr(result, name)[:, step], expected, atol=1e-5)
            logits, state = step_fn(state, drawn.token)

    def test_greedy_logprobs_are_the_models_own_when_raw(self):
        tables = random_tables(3, ROWS, VOCAB, STEPS)
        raw, silent = run(tables, report="raw"), run(tables, report=None)
        np.testing.assert_array_equal(raw.tokens, silent.tokens)
        self.assertEqual([silent.logprobs, silent.kept, raw.top_tokens], [None] * 3)
        tokens, model = raw.tokens[0].tolist(), as_function(tables, 0)
        expected = [oracle.log_softmax(model(tokens[:step])).max() for step in range(STEPS)]
        np.testing.assert_allclose(raw.logprobs[0], expected, atol=1e-5)

    def test_a_request_is_the_same_in_any_slot_alone_with_x64_and_under_vmap(self):
        tables = random_tables(4, ROWS, VOCAB, STEPS)
        sampled = functools.partial(run, temperature=1.5, eos_ids=[0, 1])
        expected = np.asarray(sampled(tables).tokens)
        order = np.random.default_rng(0).permutation(ROWS)
        shuffled = sampled(take_rows(tables, order), keys()[order])
        np.testing.assert_array_equal(shuffled.tokens, expected[order])
        with jax.enable_x64():
            alone = sampled(take_rows(tables, [3]), keys()[3:4])
        np.testing.assert_array_equal(alone.tokens, expected[[3]], strict=True)
        dtypes = [x.dtype for x in (alone.lengths, alone.logprobs, alone.finish)]
        self.assertEqual(dtypes, [np.int32, np.float32, np.int32])
        groups = np.arange(ROWS).reshape(4, 2)
        mapped = jax.jit(jax.vmap(lambda *args: sampled(*args).tokens))
        tokens = mapped(take_rows(tables, groups), keys()[groups])
        np.testing.assert_array_equal(tokens, expected[groups])

    def test_penalties_then_a_processor_with_state(self):
        def never_twice_running(calls, logits, tokens, lengths):
            last = (
                jnp.where(jnp.arange(STEPS)[None] == lengths[:, None] - 1, tokens + 1, 0).sum(1) - 1
            )
            return jaxdecode.apply_logit_bias(logits, last[:, None], -np.inf), calls + 1

        tables = random_tables(5, ROWS, VOCAB, STEPS)
        tables["by_step"][..., :3] += 5
        prompt, penalties = [1, 4, -1], {"repetition": 1.3, "frequency": 0.4, "presence": 0.2}
        hook = {"processor": never_twice_running, "processor_state": 0}
        result = run(tables, prompt_tokens=prompt, **penalties, **hook)

        def model(tokens, row):
            logits = as_function(tables, row)(tokens)
            logits = penalty_oracle.apply_penalties(logits, prompt, tokens, **penalties)
            logits[tokens[-1:]] = -np.inf
            return logits

        models = [functools.partial(model, row=row) for row in range(ROWS)]
        self.assertEqual(outputs(result), [oracle.greedy(m, limit=STEPS) for m in models])
        self.assertEqual(result.processor_state, STEPS)


class CompilationTest(parameterized.TestCase):
    def test_new_values_and_weights_neither_recompile_nor_transfer(self):
        def model(weights, activation, state, tokens):  # No closure, which would be traced again.
            return activation(weights[tokens]), state

        def generate(n, weights, key):
            options = {"eos_ids": [n], "stop": [[n, 2]], "token_limits": 3 + n}
            # As Python numbers, those that mean off or greedy would each compile once more.
            sampling = {"temperature": 1.0 - n, "top_p": 1 / (1 + n), "min_p": n / 9}
            sampling["repetition"] = 1.0 + n
            options |= jax.tree.map(np.float32, sampling) | dict.fromkeys(
                ["top_k", "min_new_tokens"], np.int32(n)
            )
            fn = Partial(model, weights, jnp.tanh)
            return jaxdecode.generate(key, fn, None, np.eye(1, 5), max_new_tokens=4, **options)

        key, weights = jax.random.key(0), [jnp.zeros((5, 5)), jnp.eye(5)[jnp.full(5, 3)]]
        with jax.transfer_guard("disallow"):
            generate(0, weights[0], key)
            with jax.no_tracing():
                result = generate(1, weights[1], key)
        self.assertEqual(result.tokens.tolist(), [[0, 3, 3, 3]])

    def test_one_loop_and_no_penalties_unless_asked(self):
        tables = random_tables(0, ROWS, VOCAB, STEPS)
        program = jax.make_jaxpr(run)(tables)
        self.assertEqual([eqn.primitive.name for eqn in program.eqns].count("while"), 1)
        off = jax.make_jaxpr(lambda t: run(t, repetition=1.0, presence=0))(tables)
        self.assertEqual(str(off), str(program))
        self.assertGreater(
            len(str(jax.make_jaxpr(lambda t: run(t, presence=1))(tables))), len(str(off))
        )

    @parameterized.parameters("Explicit", "shard_map")
    def test_sharded_rows(self, kind):
        tables = random_tables(6, ROWS, VOCAB, STEPS)
        options = {"temperature": 1.5, "eos_ids": [0, 1], "min_new_tokens": 2}
        expected = run(tables, stop=np.tile([[3, -1, -1]], (ROWS, 2, 1)), **options)

        def sharded(tables, key):
            return run(tables, key, stop=[[3]], **options).tokens

        mesh = make_mesh((4,), ("x",), (AxisType.Explicit,))
        if kind == "shard_map":
            sharded = jax.shard_map(sharded, mesh=mesh, out_specs=jax.P("x"))
        args = jax.device_put((tables, keys()), NamedSharding(mesh, jax.P("x")))
        np.testing.assert_array_equal(jax.jit(sharded)(*args), expected.tokens)

    def test_an_empty_batch(self):
        self.assertEqual(run(random_tables(0, 0, VOCAB, STEPS)).tokens.shape, (0, STEPS))

    @parameterized.parameters(
        (ValueError, r"logits must be of shape \[B, V\]", {"logits": np.zeros(4)}),
        (ValueError, "max_new_tokens must be at least 1", {"max_new_tokens": 0}),
        (ValueError, "eos_ids must be from -1 to 3; got 4", {"eos_ids": [4]}),
        (ValueError, "stop must be of shape", {"stop": np.zeros((3, 1, 1), int)}),
        (ValueError, "token_limits must be at least 0", {"token_limits": [1, -1]}),
        (ValueError, "repetition must be at least", {"repetition": 0}),
        (ValueError, "key must be one key, or one per row", {"key": np.zeros((3, 2), np.uint32)}),
        (TypeError, "got an unexpected .* Did you mean 'top_p'", {"topp": 0.5}),
        (ValueError, "report must be 'filtered', 'raw' or None", {"report": "all"}),
        (ValueError, "pad_id must be of shape", {"pad_id": [1, 2, 3]}),
        (TypeError, "step_fn must be a function", {"step_fn": None}),
        (TypeError, "step_fn's result must be a pair", {"step_fn": lambda s, t: jnp.ones((2, 4))}),
        (
            ValueError,
            r"step_fn's logits must be of shape \[2, 4\]; got shape \(2, 1, 4\)",
            {"step_fn": lambda state, tokens: (jnp.ones((2, 1, 4)), state)},
        ),
    )
    def test_bad_arguments(self, error, message, change):
        arguments = {"key": jax.random.key(0), "step_fn": step_fn, "state": None}
        arguments |= {"logits": np.zeros((2, 4)), "max_new_tokens": 2}
        with self.assertRaisesRegex(error, "generate: " + message):
            jaxdecode.generate(**arguments | change)
