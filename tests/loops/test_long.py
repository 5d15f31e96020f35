"""A long limit or a long prompt gives the same tokens, at a cost in proportion."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest

import jaxdecode
from tests.oracles import decoding
from tests.oracles.constraints import constrained, unpadded

pytestmark = pytest.mark.ci

VOCAB = 40
TABLE = np.float32(np.random.default_rng(0).normal(size=(VOCAB, VOCAB)))


def step_fn(table, tokens):
    return table[tokens], table


def generate(size, table, **options):
    key = jax.random.key(0)
    options |= {"no_repeat_ngram": 3, "bad_words": [[1, 2]], "max_kept": 4, "top_k": 4}
    return jaxdecode.generate(key, step_fn, table, table[:2], max_new_tokens=size, **options)


class LongTest(absltest.TestCase):
    def test_room_to_spare_changes_no_token(self):
        short, long = (generate(size, TABLE, token_limits=700) for size in (700, 5000))
        self.assertEqual(short.lengths.tolist(), [700, 700])
        np.testing.assert_array_equal(long.tokens[:, :700], short.tokens)

    @pytest.mark.quick
    def test_no_step_copies_the_outputs(self):
        program = jax.jit(functools.partial(generate, 200_000)).lower(TABLE).compile().as_text()
        computations = program.partition("\nENTRY")[0]
        self.assertIn("[2,200000,4]", computations)
        self.assertEmpty(re.findall(r".*\[2,200000(?:,4)?\]\S* copy\(.*", computations))

    def test_beams_on_a_long_prompt(self):
        rng = np.random.default_rng(1)
        prompts = rng.integers(-1, VOCAB - 9, (2, 3000))
        own = {
            "no_repeat_ngram": [3, 2],
            "repetition": [1.2, 1],
            "bad_words": [[[p, 33]] for p in prompts[:, -1]],
        }
        got = jaxdecode.beam_search(
            step_fn,
            TABLE,
            TABLE[:2],
            num_beams=3,
            max_new_tokens=5,
            state_axes=None,
            prompt_tokens=prompts,
            **own,
        )
        for row, prompt in enumerate(prompts):
            options = {name: values[row] for name, values in own.items()} | {
                "prompt_tokens": prompt
            }
            beams = decoding.beam_search(
                lambda tokens, row=row: TABLE[[row, *tokens][-1]],
                num_beams=3,
                max_new_tokens=5,
                processor=lambda tokens, x, options=options: constrained(x, tokens, **options),
            )
            self.assertEqual(list(map(unpadded, got.tokens[row])), [tokens for _, tokens in beams])
            np.testing.assert_allclose(got.scores[row], [score for score, _ in beams], atol=1e-5)

    def test_a_requests_beams_share_its_prompt(self):
        def search(table, prompt):
            options = {
                "no_repeat_ngram": 3,
                "repetition": 1.2,
                "bad_words": [[1, 2]],
                "state_axes": None,
            }
            return jaxdecode.beam_search(
                step_fn,
                table,
                table[:1],
                num_beams=512,
                max_new_tokens=8,
                prompt_tokens=prompt,
                **options,
            )

        program = jax.jit(search).lower(TABLE, jax.ShapeDtypeStruct((1, 200_000), jnp.int32))
        self.assertLess(
            program.compile().memory_analysis().temp_size_in_bytes, 512 * 200_000 * 4 / 8
        )


if __name__ == "__main__":
    absltest.main()
