"""Lowered for a TPU, no op sorts a long row, or gathers in a way that becomes a loop."""

import functools

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jaxdecode
from jaxdecode.bench import lowered
from jaxdecode.bench.suites.next_token import every_edit
from jaxdecode.bench.suites.sample import row_params

ROWS, WIDTH, LONGEST_SORT = 64, 151936, 2048


def whole_step(key, x, settings, **how):
    edits = every_edit(ROWS, WIDTH)
    return jaxdecode.next_token(key, x, top_n=5, max_kept=64, **settings, **edits, **how)


def ruled_step(key, x, settings, **how):
    rules = jaxdecode.rules
    every = [rules.SequenceBias([[1, 2]], [1]), rules.TopNSigma(2), rules.TypicalP(0.9)]
    every += [rules.Epsilon(1e-4), rules.Eta(1e-4), rules.Xtc(0.5, 0.1)]
    return jaxdecode.next_token(key, x, rules=every, output_tokens=[3, 1], **settings, **how)


OPS = {
    "sample": lambda key, x, settings, **how: jaxdecode.sample(key, x, **settings, **how),
    "greedy": lambda key, x, _, **how: jaxdecode.sample(key, x, temperature=0, **how),
    "next_token": whole_step,
    "logprobs": lambda _, x, settings, **how: jaxdecode.logprobs(x, 0, **settings, **how),
    "top_k": lambda _, x, __, **how: jaxdecode.top_k(x, 1024, **how),
    "beam_top_k": lambda _, x, __, **how: jaxdecode.beam_top_k(
        x.reshape(16, 4, -1), jnp.zeros(4), 50, **how
    ),
}


def arguments(width=WIDTH, dtype=jnp.bfloat16):
    return jax.random.key(0), jax.ShapeDtypeStruct((ROWS, width), dtype), row_params((ROWS,))


class LoweredTest(parameterized.TestCase):
    def assert_suits_a_tpu(self, program):
        self.assertLessEqual(program.longest_sort, LONGEST_SORT)
        self.assertEqual(program.partial_gathers, 0)
        # A TPU lays out the last two axes in tiles, so this shape is a copy with much padding.
        self.assertNotRegex(program.hlo, rf"\[{ROWS},1,\d{{5,}}\]")

    @parameterized.parameters(list(OPS))
    @pytest.mark.quick
    def test_one_device(self, name):
        self.assert_suits_a_tpu(lowered.describe(OPS[name], *arguments()))

    @pytest.mark.ci
    def test_rules(self):
        self.assert_suits_a_tpu(lowered.describe(ruled_step, *arguments()))

    @parameterized.parameters((50257, jnp.float32), (262144, jnp.bfloat16))
    def test_other_widths(self, width, dtype):
        for name in ("sample", "top_k"):
            self.assert_suits_a_tpu(lowered.describe(OPS[name], *arguments(width, dtype)))

    @parameterized.parameters(list(OPS))
    @pytest.mark.ci
    def test_a_split_vocabulary(self, name):
        mesh = lowered.tpu_mesh(v=4)  # The shards start inside groups.
        fn = jax.shard_map(
            functools.partial(OPS[name], axis_name="v"),
            mesh=mesh,
            in_specs=(jax.P(), jax.P(None, "v"), jax.P()),
            out_specs=jax.P(),
        )
        self.assert_suits_a_tpu(lowered.describe(fn, *arguments(), mesh=mesh))

    def test_an_automaton(self):
        def search(logits, automaton):
            model = (lambda state, tokens: (logits, state)), None, logits[:2]
            beams = jaxdecode.beam_search(
                *model, num_beams=32, max_new_tokens=4, automaton=automaton
            )
            return automaton.lookup(beams.tokens)

        automaton = jaxdecode.Automaton.from_sequences([[1]], vocab_size=WIDTH, capacity=10**5)
        self.assert_suits_a_tpu(lowered.describe(search, arguments()[1], automaton))

    def test_score(self):
        def objective(hidden, head, kept):
            scored = jaxdecode.score(hidden, head, kept[:, 0], kept=kept, bitmask=kept)
            several = jaxdecode.score(hidden[:, None], head, kept)
            total = (scored.logprob + scored.entropy).sum() + several.logprob.sum()
            for teacher in (
                jaxdecode.Teacher(hidden, head),
                jaxdecode.Teacher.from_top(kept, hidden[:, :64]),
            ):
                options = {"teacher": teacher, "beta": 0.5, "raw": True, "top_n": 5}
                loss = jaxdecode.token_loss(lambda s: s.divergence, hidden, head, 0, **options)
                total += loss[0] + jax.lax.stop_gradient(loss[1].top_logprobs).sum()
            return total

        shapes = ((2**17, 512), jnp.bfloat16), ((512, WIDTH), jnp.bfloat16), ((2**17, 64), "i4")
        operands = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
        self.assert_suits_a_tpu(lowered.describe(jax.grad(objective, (0, 1)), *operands))

    @parameterized.parameters(("sample", 10), ("top_k", 1))
    def test_rare_paths_stay_branches_under_vmap(self, name, branches):
        """A `cond` on each row's own condition would become a select, and run both sides."""
        mapped = lowered.describe(jax.vmap(OPS[name], (None, 0, 0)), *arguments())
        self.assertGreaterEqual(mapped.hlo.count(" conditional("), branches)


class DescribeTest(absltest.TestCase):
    X = jax.ShapeDtypeStruct((8, 3000), jnp.float32)

    def figures(self, fn):
        program = lowered.describe(fn, self.X)
        return program.longest_sort, program.longest_top_k, program.partial_gathers

    def test_sorts(self):
        self.assertEqual(self.figures(jnp.sort), (3000, 0, 0))
        self.assertEqual(self.figures(lambda x: jnp.argsort(x, axis=0)), (8, 0, 0))
        self.assertEqual(self.figures(lambda x: lax.top_k(x, 2)), (0, 3000, 0))
        self.assertEqual(self.figures(lambda x: lax.top_k(jnp.int32(x), 2)), (3000, 0, 0))

    def test_gathers(self):
        def window(row):
            return lax.dynamic_slice_in_dim(row, row.argmax(), 128)

        self.assertEqual(self.figures(jax.vmap(window)), (0, 0, 1))
        self.assertEqual(self.figures(lambda x: x[x.argmax(0)]), (0, 0, 0))


if __name__ == "__main__":
    absltest.main()
