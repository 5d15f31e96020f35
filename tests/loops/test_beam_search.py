"""beam_search, and the single steps that it is made of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding

import jaxdecode
from tests.loops.table_model import as_function, prefill, random_tables, step_fn, take_rows
from tests.oracles import decoding as oracle
from tests.util import FULL, KERNEL, each_implementation, load_json, make_mesh

CASES = load_json("table_beam.json")["cases"]
# Each shape below compiles a loop, and the interpreter takes seconds a step. So the default run
# takes every case once, and make test TIER=full takes each in every way on every implementation.
ROWS, VOCAB, STEPS = 4, 12, 8


def search(tables, num_beams=3, **options):
    options.setdefault("max_new_tokens", tables["by_step"].shape[1])
    return jaxdecode.beam_search(step_fn, *prefill(tables), num_beams=num_beams, **options)


def beams_of(result, row):
    """The filled beams of one request, as (score, tokens)."""
    fields = (np.asarray(x)[row].tolist() for x in (result.scores, result.tokens, result.lengths))
    return [(score, tokens[:n]) for score, tokens, n in zip(*fields, strict=True) if n]


def assert_beams(result, row, expected):
    found = beams_of(result, row)
    np.testing.assert_equal([tokens for _, tokens in found], [tokens for _, tokens in expected])
    np.testing.assert_allclose([s for s, _ in found], [s for s, _ in expected], atol=1e-4, rtol=0)
    padding = np.arange(result.tokens.shape[-1]) >= np.asarray(result.lengths)[row][:, None]
    np.testing.assert_array_equal(np.asarray(result.tokens)[row] == -1, padding)


class TransformersTest(parameterized.TestCase):
    """Against what transformers returned for the same table-driven models."""

    def check(self, cases, implementation, mapped=False):
        width = 3 if len(cases) > 1 else len(cases[0]["eos_ids"])
        eos_ids = np.array([(case["eos_ids"] + [-1] * width)[:width] for case in cases])
        penalties = np.array([case["length_penalty"] for case in cases])
        tables = {name: np.float32([c[name] for c in cases]) for name in ("by_token", "by_step")}
        tables["start"] = np.int32([case["start"] for case in cases])
        static = {name: cases[0][name] for name in ("num_beams", "early_stopping")}

        def run(tables, eos_ids, penalties):
            options = {"eos_ids": eos_ids, "length_penalty": penalties, **static}
            return search(tables, implementation=implementation, **options)

        if mapped:
            args = jax.tree.map(lambda x: x[:, None], (tables, eos_ids, penalties))
            result = take_rows(jax.jit(jax.vmap(run))(*args), np.s_[:, 0])
        else:
            result = run(tables, eos_ids, penalties)
        self.assertTrue(result.ok.all())
        for row, case in enumerate(cases):
            assert_beams(result, row, list(zip(case["scores"], case["tokens"], strict=True)))

    def groups(self):
        """The cases that can share a batch, the smallest group first."""
        groups = {}
        for case in CASES:
            groups.setdefault((case["num_beams"], case["early_stopping"]), []).append(case)
        return sorted(groups.values(), key=len)

    def some(self, items, implementation, xla, kernel):
        return items if FULL else items[kernel if implementation == KERNEL else xla]

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_alone(self, implementation):
        for case in self.some(CASES, implementation, xla=np.s_[::12], kernel=np.s_[1:2]):
            self.check([case], implementation)

    @each_implementation
    @pytest.mark.full("xla", "interpret")
    def test_batched(self, implementation):
        self.assertLessEqual(max(map(len, self.groups())), ROWS)
        for cases in self.groups():
            # Repeating cases gives XLA one batch size to compile. The interpreter pays by the row.
            self.check(cases if implementation == KERNEL else (cases * ROWS)[:ROWS], implementation)

    @each_implementation
    @pytest.mark.full("interpret")
    @pytest.mark.ci("xla")
    def test_under_vmap(self, implementation):
        for cases in self.some(self.groups(), implementation, xla=np.s_[-1:], kernel=np.s_[:1]):
            self.check(cases, implementation, mapped=True)


class SearchTest(parameterized.TestCase):
    @parameterized.parameters(True, False, "never")
    def test_random_models_match_the_oracle(self, early_stopping):
        for seed in range(15):
            rng = np.random.default_rng(seed)
            tables = random_tables(seed, ROWS, VOCAB, STEPS)
            tables["by_step"][..., :2] += 1.5
            tables["by_token"][rng.random((ROWS, VOCAB, VOCAB)) < 0.2] = -np.inf
            per_row = {
                "length_penalty": rng.choice([-1, 0, 0.6, 1, 2], ROWS),
                "min_new_tokens": rng.choice([0, 0, 2, 4, STEPS], ROWS),
            }
            shared = {"num_beams": 3, "eos_ids": [0, 1, 1], "early_stopping": early_stopping}
            result = search(tables, **shared, **per_row)
            for row in range(ROWS):
                options = shared | take_rows(per_row, row) | {"max_new_tokens": STEPS}
                assert_beams(result, row, oracle.beam_search(as_function(tables, row), **options))

    def test_enough_beams_equal_exhaustive_search(self):
        tables, penalties = random_tables(0, 6, 3, 4), [1.0, 0.0, -1.0, 2.0, 0.5, 1.0]
        result = search(tables, num_beams=40, eos_ids=[1], length_penalty=penalties)
        for row, penalty in enumerate(penalties):
            options = {"max_new_tokens": 4, "eos_ids": [1], "length_penalty": penalty}
            expected = oracle.exhaustive_search(as_function(tables, row), 3, **options)
            self.assertLen(expected, 31)
            assert_beams(result, row, expected)

    def test_one_beam_that_stops_early_is_greedy(self):
        tables = random_tables(1, 32, VOCAB, STEPS)
        result = search(tables, num_beams=1, eos_ids=[0, 1], early_stopping=True)
        for row in range(32):
            expected, _ = oracle.greedy(as_function(tables, row), eos_ids=[0, 1], limit=STEPS)
            self.assertEqual(beams_of(result, row)[0][1], expected)

    def test_a_processor_acts_on_logprobs_and_its_state_follows_the_beams(self):
        def tax_repeats(counts, logprobs, tokens, lengths):
            newest = jnp.arange(STEPS)[None] == lengths[:, None] - 1
            counts += jax.nn.one_hot(jnp.where(newest, tokens, -1), VOCAB).sum(1)
            return logprobs - 2 * counts - 0.1, counts

        def reference(tokens, logprobs):
            return logprobs - 2 * np.bincount(tokens, minlength=VOCAB) - 0.1

        tables = random_tables(2, ROWS, VOCAB, STEPS)
        tables["by_token"][0, 3] = -np.inf  # A beam with no way on just ends.
        options = {"num_beams": 3, "max_new_tokens": STEPS, "eos_ids": [0], "min_new_tokens": 3}
        counts = np.zeros((ROWS, VOCAB), np.float32)
        result = search(tables, processor=tax_repeats, processor_state=counts, **options)
        for row in range(ROWS):
            with np.errstate(invalid="ignore"):
                model = as_function(tables, row)
                assert_beams(result, row, oracle.beam_search(model, processor=reference, **options))

    def test_bad_requests_leave_the_others_alone(self):
        tables = random_tables(3, ROWS, VOCAB, STEPS)
        options = {"eos_ids": [0, 1, 1], "min_new_tokens": np.full(ROWS, 3)}
        expected = search(tables, length_penalty=np.ones(ROWS), **options)
        tables["by_step"][0, 2, 5] = np.nan
        tables["by_step"][1, 1] = -np.inf
        result = search(tables, length_penalty=jnp.array([1, 1, np.nan, 1]), **options)
        self.assertEqual(result.ok.tolist(), [False, False, False, True])
        np.testing.assert_array_equal(result.scores[:3, 0], [np.nan, -np.inf, np.nan])
        self.assertTrue((result.tokens[:3] == -1).all() and not result.lengths[:3].any())
        self.assertEqual(beams_of(result, 3), beams_of(expected, 3))

    @parameterized.parameters("Explicit", "shard_map")
    def test_sharded_requests(self, kind):
        def run(tables):
            return search(tables, eos_ids=[0, 1], processor=lambda s, x, *_: (x, s))

        mesh = make_mesh((2,), ("x",), (AxisType.Explicit,))
        if kind == "shard_map":
            run = jax.shard_map(run, mesh=mesh, out_specs=jax.P("x"))
        tables = random_tables(4, ROWS, VOCAB, STEPS)
        result = jax.jit(run)(jax.device_put(tables, NamedSharding(mesh, jax.P("x"))))
        options = {"num_beams": 3, "max_new_tokens": STEPS, "eos_ids": [0, 1]}
        for row in range(ROWS):
            assert_beams(result, row, oracle.beam_search(as_function(tables, row), **options))

    def test_x64_new_values_and_no_transfers(self):
        tables = random_tables(5, 1, VOCAB, STEPS)
        state, logits = prefill(tables)
        model = jax.jit(step_fn)  # A plain function would be traced at each call.
        run = functools.partial(jaxdecode.beam_search, model, state, logits)
        sizes = {"num_beams": 2, "max_new_tokens": STEPS}
        options = {"eos_ids": [3], "length_penalty": 0.5, "min_new_tokens": 2, **sizes}
        options["early_stopping"] = "never"
        with jax.enable_x64(), jax.transfer_guard("disallow"):
            run(eos_ids=[0], min_new_tokens=1, **sizes)
            with jax.no_tracing():
                result = run(**options)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(result)]
        self.assertEqual(dtypes, [np.int32, np.int32, np.float32, bool])
        assert_beams(result, 0, oracle.beam_search(as_function(tables, 0), **options))

    def test_an_empty_batch(self):
        self.assertEqual(search(random_tables(0, 0, VOCAB, STEPS)).tokens.shape, (0, 3, STEPS))

    @parameterized.parameters(
        (ValueError, "num_beams must be at least 1", {"num_beams": 0}),
        (ValueError, "early_stopping must be True, False or 'never'", {"early_stopping": "no"}),
        (ValueError, "length_penalty must be finite", {"length_penalty": np.inf}),
        (ValueError, "eos_ids must be from -1 to 11", {"eos_ids": 12}),
        (ValueError, "state_axes must be an int, None, or a prefix", {"state_axes": (0, 0)}),
        (TypeError, "state_axes must be an int", {"state_axes": "batch"}),
        (ValueError, r"state\['by_step'\] must be of size 2 .* on axis 1", {"state_axes": 1}),
        (ValueError, r"processor_state\[0\] must be of size 2", {"processor_state": [np.ones(3)]}),
    )
    def test_bad_arguments(self, error, message, options):
        with self.assertRaisesRegex(error, "beam_search: " + message):
            search(random_tables(0, 2, VOCAB, STEPS), **options)


class StateTest(absltest.TestCase):
    """A model whose logits depend on the whole history, which only its cache holds."""

    WEIGHTS = np.random.default_rng(0).standard_normal((STEPS, VOCAB, VOCAB), np.float32)
    FIRST = np.random.default_rng(1).standard_normal((2, VOCAB), np.float32)
    OPTIONS = (("num_beams", 3), ("max_new_tokens", STEPS), ("eos_ids", (0,)))

    def check(self, model, state, **options):
        result = jaxdecode.beam_search(model, state, self.FIRST, **dict(self.OPTIONS), **options)
        for row, first in enumerate(self.FIRST):

            def reference(tokens, first=first):
                return first + self.WEIGHTS[np.arange(len(tokens)), np.int32(tokens)].sum(0)

            assert_beams(result, row, oracle.beam_search(reference, **dict(self.OPTIONS)))

    def test_batch_axes_and_leaves_without_one(self):
        def model(state, tokens):
            weights, cache, (first, step) = state
            cache = cache.at[step].set(weights[step, tokens])
            return first.T + cache.sum(0), (weights, cache, (first, step + 1))

        state = (self.WEIGHTS, np.zeros((STEPS, 2, VOCAB), np.float32), (self.FIRST.T, 0))
        self.check(model, state, state_axes=(None, 1, -1))

    def test_a_paged_cache_reorders_only_its_page_table(self):
        def model(state, tokens):
            pool, table, step = state
            pages = 3 + step * len(tokens) + jnp.arange(len(tokens))
            pool = pool.at[pages].set(jnp.asarray(self.WEIGHTS)[step, tokens])
            table = table.at[:, step + 1].set(pages)
            return pool[table].sum(1), (pool, table, step + 1)

        pool = np.zeros((3 + 6 * STEPS, VOCAB), np.float32)
        pool[1:3] = self.FIRST
        table = np.zeros((2, STEPS), np.int32)
        table[:, 0] = [1, 2]
        self.check(model, (pool, table, 0), reorder_fn=lambda s, rows: (s[0], s[1][rows], s[2]))

    def test_the_loop_holds_two_copies_of_the_state_and_none_of_the_weights(self):
        def model(state, tokens):
            weights, caches, step = state
            x = weights[tokens]
            caches = [cache.at[:, step].set(x + layer) for layer, cache in enumerate(caches)]
            return sum(cache[:, step // 2] for cache in caches), (weights, caches, step + 1)

        def run(weights, caches, logits):
            options = {"num_beams": 4, "max_new_tokens": STEPS, "state_axes": (None, 0, None)}
            return jaxdecode.beam_search(model, (weights, caches, 0), logits, **options)

        floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
        args = floats((1 << 20, VOCAB)), [floats((2, 50_000, VOCAB))] * 2, floats((2, VOCAB))
        scratch = jax.jit(run).lower(*args).compile().memory_analysis().temp_size_in_bytes
        expanded = 2 * (2 * 4) * 50_000 * VOCAB * 4
        self.assertBetween(scratch, expanded, 2.01 * expanded)


class StepTest(parameterized.TestCase):
    def steps(self, logprobs, implementation="auto", **options):
        """The states after each step of `logprobs[steps, B, K, V]`, given as they are."""
        _, batch, num_beams, _ = np.shape(logprobs)
        states = [jaxdecode.beam_init(batch, num_beams=num_beams, **options)]
        for step in np.float32(logprobs):
            states.append(
                jaxdecode.beam_step(
                    states[-1], step, normalize=False, implementation=implementation
                )
            )
        return states[1:]

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_more_beams_than_tokens(self, implementation):
        logprobs = np.log(np.tile([0.75, 0.25], (2, 1, 3, 1)))
        one, two = map(
            jaxdecode.beam_finalize, self.steps(logprobs, implementation, max_new_tokens=2)
        )
        self.assertEqual(one.tokens.tolist(), [[[0, -1], [1, -1], [-1, -1]]])
        self.assertEqual(one.lengths.tolist(), [[1, 1, 0]])
        np.testing.assert_allclose(np.exp(one.scores), [[0.75, 0.25, 0]], rtol=1e-6)
        self.assertEqual(two.tokens.tolist(), [[[0, 0], [0, 1], [1, 0]]])

    def test_the_length_counts_new_tokens_only(self):
        no = -np.inf
        a_ends, b_goes_on, b_ends = [-1.5, no, no], [no, no, -0.75], [-0.75, no, no]
        logprobs = [[[no, -0.5, -0.75]] * 2, [a_ends, b_goes_on], [b_goes_on] * 2, [b_ends] * 2]
        beams = self.steps(np.array(logprobs)[:, None], max_new_tokens=9, eos_ids=[0])[-1]
        self.assertTrue(beams.done.all())
        expected = [(-3 / 4, [2, 2, 2, 0]), (-2 / 2, [1, 0])]
        assert_beams(jaxdecode.beam_finalize(beams), 0, expected)

    def test_a_request_is_done_when_it_cannot_beat_its_worst_beam_and_is_then_frozen(self):
        no, goes_on = -np.inf, [[-np.inf, -1, -2]] * 2
        request = [
            [[-1, -1.25, -1.375]] * 2,
            [[-0.75, no, -7.75], [no, -0.125, no]],  # Finished: -1, -2. Live: -1.5, -9.
            [[no, -1.5, no], [no, 0, no]],  # Live: -3, -9.
            [[0, 0, 0], [np.nan] * 3],
        ]
        options = {"max_new_tokens": 9, "eos_ids": [0], "length_penalty": 0}
        states = self.steps([[step, goes_on] for step in request], **options)
        self.assertEqual(states[1].scores[0].tolist(), [-1.5, -9])
        self.assertEqual([s.done.tolist() for s in states[1:]], [[0, 0], [1, 0], [1, 0]])
        jax.tree.map(np.testing.assert_array_equal, *(take_rows(s, 0) for s in states[2:]))
        assert_beams(jaxdecode.beam_finalize(states[-1]), 0, [(-1, [0]), (-2, [1, 0])])

    def test_parents_say_how_to_reorder(self):
        logprobs = [[[[-1, -2, -3]] * 3], [[[-2, -3, -9], [0, -9, -9], [-9, -9, -9]]]]
        beams = self.steps(logprobs, max_new_tokens=3)[-1]
        self.assertEqual(beams.parents.tolist(), [[1, 0, 0]])
        self.assertEqual(beams.tokens.tolist(), [[[1, 0, -1], [0, 0, -1], [0, 1, -1]]])

    def test_an_extreme_length_penalty_loses_no_beam(self):
        logprobs = np.log(np.tile([0.75, 0.25], (2, 1, 3, 1)))
        for penalty in (-500, 500):
            beams = self.steps(logprobs, max_new_tokens=2, length_penalty=penalty)[-1]
            self.assertEqual(jaxdecode.beam_finalize(beams).lengths.tolist(), [[2, 2, 2]])

    def test_bad_arguments(self):
        beams = jaxdecode.beam_init(2, num_beams=3, max_new_tokens=4)
        with self.assertRaisesRegex(ValueError, r"beam_step: logits .* \[2, 3, V\] or \[6, V\]"):
            jaxdecode.beam_step(beams, np.zeros((2, 5)))
        with self.assertRaisesRegex(TypeError, "beam_finalize: beams must be a BeamState"):
            jaxdecode.beam_finalize(None)
        with self.assertRaisesRegex(ValueError, "beam_init: length_penalty must be of shape"):
            jaxdecode.beam_init(2, num_beams=3, max_new_tokens=4, length_penalty=[1, 1, 1])
