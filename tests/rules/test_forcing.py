"""Where forced tokens, grammars and bad logits meet, and how the loops' bans are replayed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode import Finish
from tests.oracles.constraints import unpadded
from tests.rules.test_keywords import outputs, unchanged

ROWS, VOCAB, STEPS, EOS = 48, 7, 6, 0
KEYS = jax.random.split(jax.random.key(0), ROWS)
TABLE = np.float32(np.random.default_rng(0).normal(size=(VOCAB, VOCAB)))


def step_fn(table, tokens):
    return table[tokens], table


def masking(masks, logits, tokens, lengths):
    """`masks[rows, STEPS]` has a word for each step."""
    return jaxdecode.apply_token_mask(
        logits, jnp.take_along_axis(masks, lengths[:, None], 1)
    ), masks


def generate(table=TABLE, **options):
    logits = np.tile(table[1], (ROWS, 1))
    return jaxdecode.generate(
        KEYS, step_fn, table, logits, max_new_tokens=STEPS, eos_ids=EOS, **options
    )


def model_fn(table, cache, batch):
    return table[batch.tokens], cache


def head_fn(table, hidden):
    return hidden


def serve(requests, masks=None, table=TABLE, **options):
    """Each request's tokens and finish, and the reports of its draws."""
    sizes = {"max_slots": 8, "max_len": 8, "token_budget": 8, "vocab_size": VOCAB}
    batcher = jaxdecode.Batcher(model_fn, head_fn, table, None, **sizes, **options)
    for key, own in zip(KEYS, requests, strict=False):
        batcher.submit(jaxdecode.Request([1], STEPS, seed=key, eos_ids=EOS, **own))
    tokens, finishes, reports = [[] for _ in requests], {}, [[] for _ in requests]
    while batcher.pending:
        running = [] if masks is None else set(range(len(requests))) - finishes.keys()
        report = batcher.step(bitmasks={i: [masks[i][len(tokens[i])]] for i in running})
        for index, (i, token, finish) in enumerate(report.events):
            tokens[i].append(token)
            reports[i].append(report.logprobs and report.logprobs[index])
            finishes |= {} if finish is None else {i: finish.name}
    return [(unpadded(row), finishes[i]) for i, row in enumerate(tokens)], reports


@pytest.mark.ci
class ForcingTest(parameterized.TestCase):
    def test_a_mask_means_the_same_as_a_processor_and_as_a_bitmask(self):
        finishes = set()
        for seed in range(4):
            rng = np.random.default_rng(seed)
            masks = np.int32(rng.integers(128, size=(2, ROWS, STEPS)))
            masks = masks[0] | masks[1] | 1 << rng.integers(1, VOCAB, (ROWS, STEPS), np.int32)
            options = {
                "forced_tokens": rng.choice([-1] * 20 + [0, 2, 6], (ROWS, STEPS)),
                "thinking_limit": rng.integers(-1, 4, ROWS),
                "thinking_end": rng.choice([0, 6], ROWS),
                "bad_words": rng.choice([-1, 2, 6], (ROWS, 1, 1)),
                "min_new_tokens": rng.integers(4, size=ROWS),
            }
            expected = outputs(generate(**options, processor=masking, processor_state=masks))
            requests = [{k: v[i].tolist() for k, v in options.items()} for i in range(ROWS)]
            self.assertEqual(serve(requests, masks)[0], expected)
            for (tokens, finish), words, own in zip(expected, masks, requests, strict=True):
                finishes.add(finish)
                self.assertTrue(all(words[i] >> token & 1 for i, token in enumerate(tokens)))
                free = [i for i in range(len(tokens)) if own["forced_tokens"][i] < 0]
                end, limit = own["thinking_end"], own["thinking_limit"]
                due = [i for i in free if 0 <= limit <= i and words[i] >> end & 1]
                self.assertTrue(not due or end in tokens[: due[0] + 1])
        self.assertEqual(finishes, {"EOS", "LENGTH", "ERROR"})

    def test_the_end_of_thinking_waits_for_a_grammar(self):
        options, masks = (
            {"thinking_limit": 1, "thinking_end": 6},
            np.full((ROWS, STEPS), 1 << 3, np.int32),
        )
        masks[1, 2] |= 1 << 6
        expected = [([3] * STEPS, "LENGTH"), ([3, 3, 6, 3, 3, 3], "LENGTH")]
        self.assertEqual(serve([options] * 2, masks)[0], expected)
        hook = {"processor": masking, "processor_state": masks[:2]}
        beams = jaxdecode.beam_search(
            step_fn,
            TABLE,
            TABLE[:2],
            num_beams=2,
            max_new_tokens=STEPS,
            state_axes=None,
            **options,
            **hook,
        )
        self.assertEqual(beams.tokens[:, 0].tolist(), [tokens for tokens, _ in expected])

    @parameterized.parameters(None, unchanged)
    def test_a_forced_token_hides_no_bad_logit(self, processor):
        for value, expected in (
            (np.nan, ([2], "ERROR")),
            (np.inf, ([2], "ERROR")),
            (-np.inf, ([2, 0], "EOS")),
        ):
            table, options = TABLE.copy(), {"forced_tokens": [2, EOS]}
            table[2, 5 if value > 0 or np.isnan(value) else slice(None)] = value
            self.assertEqual(outputs(generate(table, processor=processor, **options))[0], expected)
            self.assertEqual(serve([options], table=table)[0], [expected])
            beams = jaxdecode.beam_search(
                step_fn,
                table,
                table[1:2],
                num_beams=2,
                max_new_tokens=2,
                state_axes=None,
                processor=processor,
                **options,
            )
            self.assertEqual(beams.ok[0], expected[1] != "ERROR")

    def test_a_forced_token_hides_no_bad_setting(self):
        result = generate(forced_tokens=[2] * STEPS, top_p=jnp.ones(ROWS).at[0].set(2))
        self.assertEqual(result.finish[:2].tolist(), [Finish.ERROR, Finish.LENGTH])

    def test_a_batcher_refuses_a_mask_that_is_not_packed(self):
        batcher = jaxdecode.Batcher(
            model_fn, head_fn, TABLE, None, max_slots=8, max_len=8, token_budget=8, vocab_size=VOCAB
        )
        request = batcher.submit(jaxdecode.Request([1], 2))
        with self.assertRaisesRegex(ValueError, r"bitmasks\[0\] must be .*To pack"):
            batcher.step(bitmasks={request: [0, 1, 0, 1, 1, 0, 0]})


class ReplayTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_a_loops_bans_and_a_processors_are_replayed(self, has_processor):
        masks = np.full((ROWS, STEPS), ~0b100, np.int32)
        hook = {"processor": masking, "processor_state": masks} if has_processor else {}
        result = generate(min_new_tokens=3, forced_tokens=[-1, 4], max_kept=3, **hook)
        logits = TABLE[np.c_[np.ones(ROWS, int), result.tokens[:, :-1]]]
        self.assertTrue((result.kept_count > 3).any())
        got = jaxdecode.logprobs(logits, result.tokens, kept=result.kept)
        np.testing.assert_allclose(got, result.logprobs, atol=1e-5)

    @parameterized.parameters({}, {"min_new_tokens": 2})
    @pytest.mark.ci
    def test_a_batchers_padded_ids_are_replayed(self, **options):
        padded = np.c_[TABLE, np.full((VOCAB, 2), 3, np.float32)]
        results, reports = serve([options] * 4, table=padded, report="filtered", max_kept=4)
        for (tokens, _), drawn in zip(results, reports, strict=True):
            kept, expected = np.stack([x.kept for x in drawn]), [x.logprob for x in drawn]
            for table in (padded, TABLE):  # A trainer may cut the padding off.
                got = jaxdecode.logprobs(table[[1, *tokens[:-1]]], tokens, kept=kept)
                np.testing.assert_allclose(got, expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
