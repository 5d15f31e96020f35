"""Rows with more survivors than `max_kept` replay exactly, and no ban comes back in silence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import jaxdecode
from tests.oracles import step as oracle
from tests.oracles.sampling import survivors
from tests.oracles.selection import ranking
from tests.util import FULL, IMPLEMENTATIONS, make_mesh

KEY = jax.random.key(0)
WIDTH = 200  # Split in two, a group and a word of the bitmask straddle the shards.


def random_case(seed, rows):
    """Logits with ties. Bans take a row's best few tokens, or a share of all, as a grammar does."""
    rng = np.random.default_rng(seed)
    logits = np.float32(rng.normal(size=(rows, WIDTH)) * rng.choice([1, 4], (rows, 1))).round(1)
    best = np.argsort(-logits, kind="stable")[:, :12]
    allowed = rng.random((rows, 224)) >= rng.choice([0, 0, 0.02, 0.6], (rows, 1))
    edits = {
        "bitmask": np.packbits(allowed, axis=1, bitorder="little").view(np.uint32),
        "bias_ids": np.take_along_axis(best, rng.integers(12, size=(rows, 2)), 1).astype(np.int32),
        "bias": np.float32(rng.choice([0, 0, -np.inf], (rows, 2))),
    }
    settings = {
        "temperature": np.float32(rng.choice([0, 0.5, 1, 1, 2], rows)),
        "top_k": np.int32(rng.choice([0, 0, 3, 30], rows)),
        "top_p": np.float32(rng.choice([1, 0.95, 0.6], rows)),
        "min_p": np.float32(rng.choice([0, 0, 0.01], rows)),
    }
    return logits, edits, settings


def replay(logits, drawn, temperature, **how):
    """Each row's logprob and entropy, and the gradient of their sum where they are finite."""

    def total(x):
        options = {"kept": drawn.kept, "temperature": temperature, **how}
        values = jaxdecode.logprobs(x, drawn.token, **options), jaxdecode.entropy(x, **options)
        return sum(values).sum(), values

    gradient, values = jax.grad(total, has_aux=True)(logits)
    return *values, gradient


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw_and_replay(max_kept, implementation, logits, masked, edits, settings):
    how = {"implementation": implementation}
    drawn = jaxdecode.next_token(KEY, logits, **edits, **settings, max_kept=max_kept, **how)
    return drawn, *(replay(x, drawn, settings["temperature"], **how) for x in (logits, masked))


def truth(logits, mask, token, temperature):
    logp = oracle.logprobs(logits, mask, temperature)
    p, spread = np.exp(logp), oracle.entropy(logits, mask, temperature)
    slope = (np.arange(len(p)) == token) - p - p * (np.where(mask, logp, 0) + spread)
    return logp[token], spread, slope / (temperature or np.inf)


class OverflowTest(parameterized.TestCase):
    def check(self, seed, rows, max_kept, implementation, place=lambda x: x):
        """Returns the kinds of row that it met."""
        logits, edits, settings = random_case(seed, rows)
        masked = np.float32(
            [oracle.edited(x, **{k: v[i] for k, v in edits.items()}) for i, x in enumerate(logits)]
        )
        drawn, *replays = jax.device_get(
            draw_and_replay(max_kept, implementation, place(logits), place(masked), edits, settings)
        )
        kinds = set()
        for i, token in enumerate(drawn.token):
            own = {name: values[i].item() for name, values in settings.items()}
            mask, temperature = survivors(masked[i], **own), own["temperature"]
            self.assertEqual(drawn.kept_count[i], mask.sum())
            self.assertEqual((drawn.kept[i] >= 0).sum(), mask.sum() * (mask.sum() <= max_kept))

            order = ranking(logits[i])
            inside = order[: np.flatnonzero(mask[order])[-1]]
            bans = inside[~mask[inside]] if mask.sum() > max_kept else inside[:0]
            weights = np.exp((np.float64(logits[i]) - logits[i].max()) / (temperature or 1))
            needs_mask = weights[bans[max_kept - 1 :]].sum() > 1e-5 * weights[mask].sum()
            kinds.add(
                "needs mask" if needs_mask else "lists" if len(bans) else mask.sum() > max_kept
            )

            expected = truth(masked[i], mask, token, temperature)
            for got, is_nan in zip(
                replays, (needs_mask, needs_mask and max_kept == 1), strict=True
            ):
                if is_nan:
                    self.assertTrue(np.isnan([got[0][i], got[1][i]]).all() and not got[2][i].any())
                    continue
                np.testing.assert_allclose(got[0][i], drawn.logprob[i], atol=1e-5)
                # Bans that weigh under 1e-5 may come back, and an entropy feels them more.
                for a, b in zip(got, expected, strict=True):
                    np.testing.assert_allclose(a[i], b, atol=2e-5 if len(bans) < max_kept else 4e-4)
        return kinds

    @parameterized.named_parameters(
        (f"{max_kept}_{name}", max_kept, name)
        for max_kept in (1, 2, 9)
        for name in IMPLEMENTATIONS
        if FULL or name == "native" or max_kept == 9
    )
    @pytest.mark.ci
    @pytest.mark.quick("2_native")
    def test_replay_on_the_rollouts_own_logits(self, max_kept, implementation):
        seeds, rows = (1, 6) if implementation == "interpret" else (6, 48)
        kinds = [self.check(seed, rows, max_kept, implementation) for seed in range(seeds)]
        self.assertGreaterEqual(len(set().union(*kinds)), 3)

    @pytest.mark.ci
    def test_rows_and_vocabulary_split_over_devices(self):
        with jax.set_mesh(make_mesh((2, 2), ("rows", "v"))):
            kinds = self.check(0, 48, 9, "auto", lambda x: jax.device_put(x, P("rows", "v")))
        self.assertLen(kinds, 4)

    def test_a_ban_that_fits_needs_no_mask(self):
        logits = np.float32([10, 0, 0, 0])
        drawn = jaxdecode.next_token(KEY, logits, bitmask=[0b1110], max_kept=2)
        self.assertEqual(drawn.kept.tolist(), [-(2**31) + 4, -2])  # The format that users store.
        logprob, _, gradient = replay(logits, drawn, 1.0)
        np.testing.assert_allclose([logprob, gradient[0]], [-np.log(3), 0], atol=1e-6)

    def test_other_logits_replay_as_their_own_best_tokens(self):
        logits, edits, _ = random_case(0, 48)
        edits = {"bias_ids": edits["bias_ids"], "bias": -np.inf}
        drawn = jax.device_get(jaxdecode.next_token(KEY, logits, **edits, top_k=13, max_kept=9))
        noisy = np.float32(logits + np.random.default_rng(0).normal(size=logits.shape))
        got = jaxdecode.logprobs(noisy, drawn.token, kept=drawn.kept)
        for row, bans, token, logprob in zip(
            noisy, edits["bias_ids"], drawn.token, got, strict=True
        ):
            best = [i for i in ranking(row) if i not in bans][:13]
            expected = oracle.logprobs(row, np.isin(np.arange(WIDTH), [*best, token]))[token]
            np.testing.assert_allclose(logprob, expected, atol=1e-5)

    def test_any_integers_harm_no_other_row_and_old_rows_keep_their_meaning(self):
        rng = np.random.default_rng(0)
        logits, tokens = random_case(0, 48)[0], np.zeros(48, np.int32)
        kept = rng.choice([-(2**31), -100, -2, 2**31 - 1], (48, 9)) + rng.integers(
            500, size=(48, 9)
        )
        kept = kept.astype(np.int32)
        kept[:4] = [[-1] * 9, [-100] * 9, [3, 5, *[-100] * 7], [-7, 3, 5, *[-1] * 6]]
        got = jaxdecode.logprobs(jnp.asarray(logits), tokens, kept=kept)
        for row in range(4):
            mask = oracle.replayed(WIDTH, kept[row], 0)
            np.testing.assert_allclose(got[row], oracle.logprobs(logits[row], mask)[0], atol=1e-5)
        self.assertFalse((np.asarray(got) > 0).any())


class LoopTest(absltest.TestCase):
    LOGITS = jnp.log(jnp.arange(1.0, 9))[None]

    def replayed(self, trainers, **options):
        step_fn = jax.tree_util.Partial(lambda state, _: (state, state))
        arguments = KEY, step_fn, self.LOGITS, self.LOGITS
        got = jaxdecode.generate(*arguments, max_new_tokens=1, max_kept=2, **options)
        return got.logprobs[0], jaxdecode.logprobs(trainers, got.tokens[0], kept=got.kept[0])

    def test_a_processor_that_reranks_hides_no_ban(self):
        def processor(state, logits, tokens, lengths):
            return (-logits).at[:, 0].set(-jnp.inf), state

        np.testing.assert_allclose(*self.replayed(-self.LOGITS, processor=processor), atol=1e-5)

    def test_a_forced_token_that_the_model_bans_replays_as_certain(self):
        got = self.replayed(self.LOGITS.at[:, 3].set(-jnp.inf), forced_tokens=[3])
        np.testing.assert_array_equal(got, [[0], [0]])


if __name__ == "__main__":
    absltest.main()
