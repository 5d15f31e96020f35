"""The constraints mean the same in `generate`, `beam_search` and `Batcher`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jaxdecode
from jaxdecode import Finish
from tests.loops import table_model
from tests.oracles import decoding
from tests.oracles.constraints import constrained, unpadded
from tests.util import each_implementation, make_mesh

ROWS, VOCAB, STEPS, EOS = 16, 7, 8, 0
KEYS = jax.random.split(jax.random.key(0), ROWS)


def random_case(seed, rows=ROWS):
    """A model for each row, and every constraint. Each is off in some rows."""
    rng = np.random.default_rng(seed)
    tables = table_model.random_tables(seed, rows, VOCAB, STEPS)

    def ids(share, *shape):
        shape = (rows, *shape)
        return np.where(rng.random(shape) < share, rng.integers(VOCAB, size=shape), -1)

    options = {
        "prompt_tokens": np.c_[ids(0.7, 3), tables["start"]],
        "bias_ids": ids(0.6, 2),
        "bias": rng.choice([-np.inf, -1.0, 0.5, 2.0], (rows, 2)),
        "repetition": rng.choice([1, 1.3], rows),
        "frequency": rng.choice([0, 0.3], rows),
        "presence": rng.choice([0, -0.4], rows),
        "no_repeat_ngram": rng.integers(4, size=rows),
        "bad_words": ids(0.7, 3, 3),
        "forced_tokens": ids(0.15, 6),
        "banned_tokens": ids(0.3, 5, 2),
        "thinking_limit": rng.integers(-1, 6, size=rows),
        "thinking_end": rng.integers(VOCAB, size=rows),
        "min_new_tokens": rng.integers(6, size=rows),
        "dry_multiplier": rng.choice([0, 0.4, 3], rows),
        "dry_base": rng.choice([1, 1.75], rows),
        "dry_allowed": rng.integers(1, 3, size=rows),
        "dry_breakers": ids(0.4, 2),
    }
    start = ids(0.6)
    options["thinking_start"] = np.where(start == options["thinking_end"], -1, start)
    return tables, options


def for_row(options, row):
    return {name: values[row].tolist() for name, values in options.items()}


def unchanged(state, logits, tokens, lengths):
    return logits, state


def generate(tables, options, keys=KEYS, **more):
    arguments = keys, table_model.step_fn, *table_model.prefill(tables)
    return jaxdecode.generate(*arguments, max_new_tokens=STEPS, eos_ids=EOS, **options, **more)


def beam_search(tables, options, **more):
    arguments = table_model.step_fn, *table_model.prefill(tables)
    sizes = {"num_beams": 3, "max_new_tokens": STEPS}
    return jaxdecode.beam_search(*arguments, **sizes, eos_ids=EOS, **options, **more)


def outputs(result):
    rows = zip(result.tokens.tolist(), result.finish.tolist(), strict=True)
    return [(unpadded(tokens), Finish(finish).name) for tokens, finish in rows]


def greedy(model, options):
    tokens = []
    while not (reason := decoding.finish(tokens, eos_ids=[EOS], limit=STEPS)):
        logits = constrained(model(tokens), tokens, eos_ids=[EOS], **options)
        if logits.max() == -np.inf:
            return tokens, "ERROR"
        tokens.append(int(logits.argmax()))
    return tokens, reason


class GenerateTest(parameterized.TestCase):
    def check_greedy(self, seed, rows=ROWS, **more):
        tables, options = random_case(seed, rows)
        got = outputs(generate(tables, options, KEYS[:rows], temperature=0, **more))
        models = (table_model.as_function(tables, row) for row in range(rows))
        self.assertEqual(got, [greedy(m, for_row(options, row)) for row, m in enumerate(models)])
        return {reason for _, reason in got}

    @parameterized.parameters(None, unchanged)
    @pytest.mark.quick
    def test_greedy_matches_the_oracle(self, processor):
        reasons = set().union(*(self.check_greedy(seed, processor=processor) for seed in range(12)))
        self.assertEqual(reasons, {"EOS", "LENGTH", "ERROR"})

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_each_implementation(self, implementation):
        self.check_greedy(1, rows=2, report=None, implementation=implementation)

    @parameterized.parameters("filtered", "raw")
    @pytest.mark.ci
    def test_reports_describe_the_constrained_row_or_the_models_own(self, report):
        tables, options = random_case(0)
        result = jax.device_get(generate(tables, options, report=report, top_n=2, max_kept=VOCAB))
        self.assertTrue((options["forced_tokens"][:, 0] >= 0).any())
        for row, length in enumerate(result.lengths):
            tokens = result.tokens[row].tolist()
            for step in range(length):
                raw = table_model.as_function(tables, row)(tokens[:step])
                edited = constrained(raw, tokens[:step], eos_ids=[EOS], **for_row(options, row))
                logprobs = decoding.log_softmax(raw if report == "raw" else edited)
                best, at = np.argsort(-logprobs)[:2], (row, step)
                assert_allclose(result.logprobs[at], logprobs[tokens[step]], atol=1e-5)
                assert_allclose(result.top_logprobs[at], logprobs[best], atol=1e-5)
                assert_array_equal(
                    result.top_tokens[at], np.where(logprobs[best] > -np.inf, best, -1)
                )
                self.assertCountEqual(unpadded(result.kept[at]), np.flatnonzero(edited > -np.inf))
                self.assertEqual(result.kept_count[at], np.sum(edited > -np.inf))

    @pytest.mark.ci
    def test_a_traced_value_out_of_range_ends_its_row_alone(self):
        tables, good = random_case(0)
        good["thinking_limit"][:5] = 2
        bad = dict(good)
        for row, (name, value) in enumerate(
            [
                ("forced_tokens", VOCAB),
                ("forced_tokens", -9),
                ("no_repeat_ngram", 129),
                ("thinking_limit", -5),
                ("thinking_end", -1),
                ("dry_multiplier", np.nan),
                ("dry_base", 0.5),
                ("dry_allowed", 0),
            ]
        ):
            bad[name] = jnp.asarray(bad[name]).at[row].set(value)
        got, expected = (outputs(generate(tables, x, temperature=0)) for x in (bad, good))
        self.assertEqual(got, [([], "ERROR")] * 8 + expected[8:])
        got, expected = (beam_search(tables, options) for options in (bad, good))
        self.assertTrue(np.isnan(got.scores[:8]).all() and not got.ok[:8].any())
        assert_array_equal(got.tokens[8:], expected.tokens[8:])

    @parameterized.parameters(generate, beam_search)
    def test_what_is_off_compiles_to_nothing(self, loop):
        off = {"no_repeat_ngram": 0, "thinking_limit": -1, "thinking_end": 3, "repetition": 1.0}
        off |= {"dry_multiplier": 0, "dry_base": 2.0, "dry_breakers": [1], "thinking_start": -1}
        off |= dict.fromkeys(
            ("bias_ids", "bias", "bad_words", "forced_tokens", "banned_tokens"), ()
        )
        tables, _ = random_case(0)
        more = {"temperature": 0} if loop is generate else {}
        texts = {
            jax.jit(lambda tables, given=given: loop(tables, given, **more)).lower(tables).as_text()
            for given in ({}, off)
        }
        self.assertLen(texts, 1)

    @parameterized.parameters(generate, beam_search)
    @pytest.mark.ci
    def test_rows_on_a_mesh(self, loop):
        tables, options = random_case(0)
        more = {"temperature": 0} if loop is generate else {}
        expected = loop(tables, options, **more).tokens
        with jax.set_mesh(make_mesh((2,), ("rows",))):
            got = loop(jax.device_put(tables, P("rows")), options, **more).tokens
        assert_array_equal(got, expected)

    @parameterized.parameters(
        ("forced_tokens must be from -1 to 6", {"forced_tokens": [1, VOCAB]}),
        ("thinking_end must be from -1 to 6", {"thinking_limit": 2, "thinking_end": VOCAB}),
        ("thinking_end must be a token id", {"thinking_limit": 2}),
        ("no_repeat_ngram must be from 0 to 128", {"no_repeat_ngram": -2}),
        ("no_repeat_ngram must be from 0 to 128", {"no_repeat_ngram": 4000}),
        ("dry_base must be", {"dry_multiplier": 1, "dry_base": 0.5}),
        ("dry_multiplier must be", {"dry_multiplier": -1}),
        ("thinking_start must be another id", {"thinking_start": 2, "thinking_end": 2}),
        ("bad_words must be a list of sequences", {"bad_words": [1, 2]}),
        ("banned_tokens must be of shape", {"banned_tokens": [[[1]]] * 3}),
        ("bias_ids and bias must be given together", {"bias_ids": [1]}),
    )
    def test_bad_arguments(self, message, options):
        for loop in (generate, beam_search):
            with self.assertRaisesRegex(ValueError, f"{loop.__name__}: {message}"):
                loop(random_case(0)[0], options)


@pytest.mark.quick
class BeamSearchTest(parameterized.TestCase):
    def test_beams_match_the_oracle(self):
        counts = set()
        for seed in range(4):
            tables, options = random_case(seed)
            got = jax.device_get(beam_search(tables, options))
            for row in range(ROWS):
                edit = functools.partial(constrained, eos_ids=[EOS], **for_row(options, row))
                beams = decoding.beam_search(
                    table_model.as_function(tables, row),
                    num_beams=3,
                    max_new_tokens=STEPS,
                    eos_ids=[EOS],
                    processor=lambda tokens, logprobs, edit=edit: edit(logprobs, tokens),
                )
                counts.add(len(beams))
                self.assertEqual(got.ok[row], bool(beams))
                found = [unpadded(tokens) for tokens in got.tokens[row] if tokens[0] >= 0]
                self.assertEqual(found, [tokens for _, tokens in beams])
                assert_allclose(got.scores[row, : len(beams)], [s for s, _ in beams], atol=1e-5)
        self.assertContainsSubset({0, 1, 3}, counts)


class BatcherTest(parameterized.TestCase):
    TABLES = table_model.random_tables(0, 1, VOCAB, STEPS)

    @staticmethod
    def model_fn(table, cache, batch):
        return table[batch.tokens], cache

    @staticmethod
    def head_fn(table, hidden):
        return hidden

    def batcher(self, **room):
        sizes = {"max_slots": 3, "max_len": 16, "token_budget": 2, "vocab_size": VOCAB}
        table = self.TABLES["by_token"][0]
        return jaxdecode.Batcher(self.model_fn, self.head_fn, table, None, **sizes, **room)

    @parameterized.named_parameters(("plain", 0), ("drafts", 1))
    @pytest.mark.ci("drafts")
    def test_a_request_gives_the_tokens_of_generate(self, max_draft):
        batcher = self.batcher(max_draft=max_draft)
        for seed in range(4):
            tables, options = random_case(seed)
            tables["by_token"][:], tables["by_step"][:] = self.TABLES["by_token"], 0
            options["bias_ids"][:, 1] = (options["bias_ids"][:, 0] + 1) % VOCAB  # A dict's keys.
            for name, off in (("bias_ids", -1), ("no_repeat_ngram", 0), ("min_new_tokens", 0)):
                options[name][8:] = off
            options["dry_multiplier"][8:], options["thinking_start"][8:] = 0, -1
            for name in ("bad_words", "forced_tokens", "banned_tokens", "thinking_limit"):
                options[name][8:] = -1
            expected = outputs(generate(tables, options, report="raw", top_n=2, max_kept=VOCAB))

            got = {}
            for row in range(ROWS):
                own = for_row(options, row)
                biases = zip(own.pop("bias_ids"), own["bias"], strict=True)
                own["bias"] = {token: amount for token, amount in biases if token >= 0}
                prompt = unpadded(own.pop("prompt_tokens"))
                if row >= 8:  # These run beside constrained requests, and then without.
                    own = {name: own[name] for name in ("repetition", "frequency", "presence")}
                request = jaxdecode.Request(prompt, STEPS, seed=KEYS[row], eos_ids=EOS, **own)
                got[batcher.submit(request)] = [], None
            while batcher.pending:
                for request_id, token, finish in batcher.step().events:
                    got[request_id] = [*got[request_id][0], token], finish and finish.name
            self.assertEqual([(unpadded(tokens), why) for tokens, why in got.values()], expected)

    @parameterized.parameters(
        ({"bias": [1, 2]}, "bias must be a mapping"),
        ({"bias": {"1": 2.0}}, "the keys of bias must be an array of numbers"),
        ({"bias": {VOCAB: 2.0}}, "the keys of bias must be ids from 0"),
        ({"bias": {1: np.nan}}, "bias must be finite, or -inf"),
        ({"bias": {1: 1, 2: 1, 3: 1}}, "bias must be no longer than max_biases = 2"),
        ({"bad_words": [[1], [2], [3]]}, "bad_words must be no longer than max_bad_words = 2"),
        ({"bad_words": [[1, 2, 3]]}, r"bad_words\[0\] must be no longer than max_bad_word_len"),
        ({"banned_tokens": [[1], [], [2, 3]]}, "no longer than max_banned_tokens = 2"),
        ({"banned_tokens": [1]}, "banned_tokens must be a list of sequences"),
        ({"forced_tokens": [VOCAB]}, "forced_tokens must be from -1 to 6"),
        ({"forced_tokens": [[1], [2]]}, "forced_tokens must be of shape"),
        ({"thinking_limit": 1}, "thinking_end must be a token id"),
        ({"thinking_limit": 1, "thinking_end": -1}, "thinking_end must be a token id"),
        ({"min_new_tokens": -1}, "min_new_tokens must be at least 0"),
        ({"no_repeat_ngram": 4000}, "no_repeat_ngram must be from 0 to 128"),
        ({"no_repeat_ngram": 1.5}, "no_repeat_ngram must be an int"),
    )
    def test_refusals(self, options, message):
        batcher = self.batcher(
            max_biases=2, max_bad_words=2, max_bad_word_len=2, max_banned_tokens=2
        )
        with self.assertRaisesRegex((TypeError, ValueError), "Batcher.submit: .*" + message):
            batcher.submit(jaxdecode.Request([1], 2, **options))
        self.assertEqual(batcher.pending, 0)
