"""With `thinking_start`, only real thinking is cut short, and stops wait for the answer."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxdecode

START, END, STEPS = 10, 11, 8


def step_fn(state, tokens):
    script, step = state
    return jax.nn.one_hot(script[step], 12)[None], (script, step + 1)


def output(script, prompt, **options):
    """Of a model that says `script`, whatever it is told."""
    logits, state = step_fn((jnp.int32(np.resize(script, STEPS)), jnp.int32(0)), None)
    options |= {"thinking_start": START, "thinking_end": END, "prompt_tokens": prompt}
    got = jaxdecode.generate(
        jax.random.key(0), step_fn, state, logits, max_new_tokens=STEPS, temperature=0, **options
    )
    return got.tokens[0, : got.lengths[0]].tolist()


class ThinkingTest(parameterized.TestCase):
    @parameterized.parameters(
        ([3], [1, START, END], [3] * STEPS),
        ([3], [1, END, START], [3, 3, 3, END, 3, 3, 3, 3]),
        ([3, END, START, 3, 3, 3, 3, 3], [1, 1, START], [3, END, START, 3, END, 3, 3, 3]),
    )
    def test_the_limit_counts_only_thinking(self, script, prompt, expected):
        self.assertEqual(output(script, prompt, thinking_limit=3), expected)

    def test_a_stop_waits_for_the_answer(self):
        self.assertEqual(output([3, 4, END, 3, 4, 5], [START], stop=[[4]]), [3, 4, END, 3, 4])
