"""On the logits of a draw, a replay gives the very float that the draw reported."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from tests.step_cases import random_case
from tests.util import each_implementation, make_mesh

KEY, ROOM = jax.random.key(0), 70


def some_logits(implementation, width=1000, dtype=np.float32):
    rng, rows = np.random.default_rng(0), 4 if implementation == "interpret" else 96
    logits = rng.normal(size=(rows, width)) * rng.uniform(1, 5, (rows, 1)) + 10 * rng.normal()
    return logits.astype(dtype), np.float32(rng.uniform(0.3, 1.5, rows))


@functools.partial(jax.jit, static_argnames="implementation")
def replayed(logits, tokens, temperature, kept=None, implementation="auto"):
    """Under `grad`, and in a batch of another shape."""

    def total(x):
        arrays = jax.tree.map(
            lambda x: x.reshape(2, -1, *x.shape[1:]), (x, tokens, temperature, kept)
        )
        options = {"temperature": arrays[2], "kept": arrays[3], "implementation": implementation}
        logprobs = jaxdecode.logprobs(*arrays[:2], **options).ravel()
        return logprobs.sum(), logprobs

    return jax.grad(total, has_aux=True)(logits)


class BitsTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.ci("xla", "interpret")
    @pytest.mark.quick("native")
    def test_with_no_filter(self, implementation):
        (logits, temperature), how = some_logits(implementation), {"implementation": implementation}
        drawn = jaxdecode.next_token(KEY, logits, temperature=temperature, **how)
        got = replayed(logits, drawn.token, temperature, **how)[1]
        np.testing.assert_array_equal(got, drawn.logprob)
        alone = jaxdecode.logprobs(
            logits[1], drawn.token[1], temperature=temperature[1].item(), **how
        )
        self.assertEqual(alone, drawn.logprob[1])

    @each_implementation
    @pytest.mark.ci("xla", "interpret")
    @pytest.mark.quick("native")
    def test_with_survivors_that_fit(self, implementation):
        (logits, temperature), how = some_logits(implementation), {"implementation": implementation}
        filters = {"top_k": np.resize(np.int32([64, 0]), len(logits)), "top_p": 0.95}
        drawn = jaxdecode.next_token(
            KEY, logits, temperature=temperature, **filters, max_kept=ROOM, top_n=ROOM + 1, **how
        )
        fits, got = (
            drawn.kept_count <= ROOM,
            replayed(logits, drawn.token, temperature, drawn.kept, **how)[1],
        )
        self.assertGreaterEqual(fits.mean(), 0.5)
        np.testing.assert_array_equal(got[fits], drawn.logprob[fits])
        np.testing.assert_allclose(got, drawn.logprob, atol=1e-5)
        # The order and the width of the list do not matter, and the top n have the same bits.
        kept = np.pad(drawn.kept[fits][:, None, ::-1], ((0, 0), (0, 0), (3, 9)), constant_values=-1)
        ids, options = drawn.top_tokens[fits], {"temperature": temperature[fits][:, None]}
        top = jaxdecode.logprobs(logits[fits][:, None], ids, kept=kept, **options)
        np.testing.assert_array_equal(np.where(ids >= 0, top, -np.inf), drawn.top_logprobs[fits])

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    @pytest.mark.ci("native")
    @pytest.mark.full("xla")
    def test_after_edits_in_bfloat16(self, implementation):
        keys, logits, edits, settings = random_case(0, 32, 5000, jnp.bfloat16)
        how, temperature = {"implementation": implementation}, settings["temperature"]
        edited = jaxdecode.apply_logit_bias(logits, edits["bias_ids"], edits["bias"])
        penalties = {k: x for k, x in edits.items() if not k.startswith("bi")}
        edited = jaxdecode.apply_penalties(edited, **penalties)
        edited = jaxdecode.apply_token_mask(edited, edits["bitmask"])
        drawn = jaxdecode.next_token(keys, logits, **edits, **settings, max_kept=ROOM, **how)
        fits, got = (
            drawn.kept_count <= ROOM,
            replayed(edited, drawn.token, temperature, drawn.kept, **how)[1],
        )
        self.assertGreater(fits.sum(), 8)
        np.testing.assert_array_equal(got[fits], drawn.logprob[fits])
        for room in (0, 2):  # With no filter, a row that overflows needs no `kept`.
            drawn = jaxdecode.next_token(
                keys, logits, **edits, temperature=temperature, max_kept=room, **how
            )
            np.testing.assert_array_equal(
                replayed(edited, drawn.token, temperature, **how)[1], drawn.logprob
            )

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    @pytest.mark.ci("native")
    @pytest.mark.full("xla")
    def test_a_rollout_through_score_and_token_loss(self, implementation):
        rng, how = np.random.default_rng(0), {"temperature": 0.7, "implementation": implementation}
        # Any order of adding up these products is exact.
        table, head = (np.float32(rng.integers(-64, 64, s) / 64) for s in ((2048, 16), (16, 2048)))
        for options in ({}, {"top_k": np.int32([20, 50] * 4), "max_kept": 50}):  # By both routes.
            logits = jnp.asarray(table @ head)
            rollout = jaxdecode.generate(
                KEY,
                lambda x, tokens: (x[tokens], x),
                logits,
                logits[:8],
                max_new_tokens=9,
                **how,
                **options,
            )
            hidden = table[np.column_stack([np.arange(8), rollout.tokens[:, :-1]])]

            @jax.jit
            @functools.partial(jax.grad, has_aux=True)
            def logprobs(head, hidden=hidden, rollout=rollout):
                arguments, kept = (hidden, head, rollout.tokens), rollout.kept
                scored = jaxdecode.score(*arguments, kept=kept, **how).logprob
                total, logged = jaxdecode.token_loss(
                    lambda s: s.logprob, *arguments, kept=kept, **how
                )
                return total + scored.sum(), (scored, logged.logprob)

            np.testing.assert_array_equal(logprobs(head)[1], [rollout.logprobs] * 2)

    @pytest.mark.full
    def test_on_a_split_vocabulary(self):
        logits, temperature = some_logits("xla")
        with jax.set_mesh(make_mesh((2,), ("v",))):
            logits = jax.device_put(logits, P(None, "v"))
            for options in ({}, {"top_k": 50, "max_kept": ROOM}):
                drawn = jaxdecode.next_token(KEY, logits, temperature=temperature, **options)
                got = replayed(logits, drawn.token, temperature, drawn.kept)[1]
                np.testing.assert_array_equal(got, drawn.logprob)


if __name__ == "__main__":
    absltest.main()
