"""`Batcher.from_model`, `run` and `check`, and a request's `data` and default seed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

import jaxdecode
from jaxdecode import Batcher, Finish, Request
from jaxdecode.demo import sampled
from jaxdecode.demo.models import attention
from tests.batcher import cached_model
from tests.batcher.test_properties import ENCODER
from tests.demo.util import LLAMA, WEIGHTS

VOCAB, WIDTH, MAX_LEN, SLOTS = 12, 8, 70, 3
SIZES = {"max_slots": SLOTS, "max_len": MAX_LEN, "token_budget": 64, "vocab_size": VOCAB}
_rng = np.random.default_rng(0)
PARAMS = {
    name: _rng.standard_normal((rows, WIDTH), np.float32)
    for name, rows in {"embed": VOCAB + 1, "place": MAX_LEN, "adapters": 3}.items()
}
PARAMS["embed"][VOCAB] = np.nan  # No id reaches it, unless a test shifts them.


def inputs(params, tokens, positions):
    return params["embed"][tokens] * (1 + params["place"][positions] / 4)


def attend(x, seen, positions):
    """As most models do, it gives what it must not see a weight of 0."""
    visible = jnp.arange(seen.shape[-2])[None] <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, (x[:, None] * seen).sum(-1) / 8, -1e9))
    return x + 2 * (weights[..., None] * seen).sum(1)


def forward(params, cache, tokens, start, data=None):
    positions = start + jnp.arange(len(tokens))
    x = inputs(params, tokens + (0 if data is None else data["shift"]), positions)
    if data is not None:
        x += params["adapters"][data["adapter"]][None]
    seen = lax.dynamic_update_slice_in_dim(cache["seen"], x, start, 0)
    return attend(x, seen[None], positions), {"seen": seen, "calls": cache["calls"] + 1}


def head_fn(params, hidden):
    return hidden @ params["embed"][:VOCAB].T / 4


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def oracle(tokens, adapter=None):
    """The logprobs after each token."""
    params = {name: x.astype(float) for name, x in PARAMS.items()}
    x = inputs(params, np.array(tokens), np.arange(len(tokens)))
    x = x if adapter is None else x + params["adapters"][adapter]
    weights = np.exp(log_softmax(np.where(np.tri(len(x)), x @ x.T / 8, -np.inf)))
    return log_softmax(head_fn(params, x + 2 * weights @ x))


def from_model(model=forward, length=MAX_LEN, **keywords):
    cache = {"seen": np.zeros((length, WIDTH), np.float32), "calls": np.int32(0)}
    keywords = SIZES | {"report": "raw", "check": False} | keywords
    return Batcher.from_model(model, head_fn, PARAMS, cache, **keywords)


@functools.cache
def with_data():
    return from_model(data={"adapter": 0, "shift": 0}, decode_shape=False)


class FromModelTest(parameterized.TestCase):
    def assert_runs_alone(self, result, requests):
        result = jax.device_get(result)
        for row, request in enumerate(requests):
            new = result.tokens[row, : request.max_new_tokens].tolist()
            adapter = request.data and request.data["adapter"]
            expected = oracle([*request.prompt, *new], adapter)[len(request.prompt) - 1 : -1]
            self.assertEqual(new, expected.argmax(1).tolist())
            np.testing.assert_allclose(result.logprobs[row, : len(new)], expected.max(1), atol=1e-4)

    @parameterized.parameters({"max_draft": 3}, {"token_budget": 5, "length": MAX_LEN + 3})
    def test_a_request_gets_the_tokens_of_its_model_alone(self, **keywords):
        batcher, rng = from_model(**keywords), np.random.default_rng(1)
        stem = rng.integers(VOCAB, size=MAX_LEN).tolist()
        for _ in range(4):
            requests = []
            for length in [MAX_LEN - 1, *rng.integers(1, MAX_LEN, 6).tolist()]:
                shared = int(rng.integers(length + 1))
                prompt = stem[:shared] + rng.integers(3, size=length - shared).tolist()
                requests.append(Request(prompt, MAX_LEN - length, temperature=0))
            self.assert_runs_alone(batcher.run(requests), requests)

    def test_an_idle_slot_keeps_its_cache(self):
        batcher = from_model(max_draft=3)
        batcher.run([Request([n] * (MAX_LEN - 1), 1) for n in range(SLOTS)])
        before = jax.tree.map(np.array, batcher.cache)
        batcher.submit(Request([5, 6] * 4, 20, temperature=0))
        reports = [batcher.step(drafts={SLOTS: [1, 2]}), batcher.step(drafts={SLOTS: [1, 2]})]
        reports.append(batcher.step(drafts={SLOTS: []}))
        others = np.arange(SLOTS) != reports[0].work[0].slot
        self.assertNotEmpty(reports[1].drafts)
        for name, old in before.items():
            np.testing.assert_array_equal(np.asarray(batcher.cache[name])[others], old[others])

    def test_each_request_has_its_own_data_and_shares_only_with_its_like(self):
        batcher, prompt = with_data(), [4, 5, 6, 7, 8]
        requests = [
            Request(prompt, 6, temperature=0, data={"adapter": n, "shift": 0}) for n in (1, 2, 1, 0)
        ]
        self.assert_runs_alone(batcher.run(requests), requests)
        for data, reused in ((requests[3].data, 4), (None, 4), ({"adapter": 0, "shift": 1}, 0)):
            request_id = batcher.submit(Request(prompt, 1, data=data))
            self.assertEqual(batcher.step().reused.get(request_id, 0), reused)

    @parameterized.parameters(1, 2)  # One token runs with the decodes, and more run alone.
    def test_a_row_that_fails_keeps_its_place_and_harms_no_later_request(self, length):
        bad = Request([1] * 9 + [VOCAB - 1], 4, data={"adapter": 0, "shift": 1})
        good = Request([2, 3][:length], 4, temperature=0, data={"adapter": 1, "shift": 0})
        result = with_data().run([*[bad] * SLOTS, good])
        self.assertEqual(result.finish.tolist(), [Finish.ERROR] * SLOTS + [Finish.LENGTH])
        self.assertEqual((result.lengths.tolist()[0], result.tokens.tolist()[0]), (0, [-1] * 4))
        self.assert_runs_alone(jax.tree.map(lambda x: x[SLOTS:], result), [good])

    @parameterized.parameters(
        ({"adapter": 1}, "data must be a pytree like the batcher's data"),
        ({"adapter": np.int32([1]), "shift": 0}, r"data\['adapter'\] must be int32\[\]"),
        ({"adapter": 0.5, "shift": 0}, "got float32"),
        ({"adapter": "first", "shift": 0}, "data must be an array of numbers"),
    )
    def test_data_of_another_kind_is_refused_before_any_request_starts(self, data, message):
        with self.assertRaisesRegex((TypeError, ValueError), rf"in requests\[1\], .*{message}"):
            with_data().run([Request([1], 1), Request([1], 1, data=data)])
        self.assertEqual(with_data().pending, 0)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "data must be None.*data="):
            cached_model.make_batcher().submit(Request([1], 1, data=1))
        with self.assertRaisesRegex(ValueError, "encoder must be None"):
            from_model(encoder=jaxdecode.ItemEncoder(print, 0, 1))
        with self.assertRaisesRegex((TypeError, ValueError), "look swapped"):
            from_model(lambda *args: forward(*args)[::-1], check=True)


class PromptTest(parameterized.TestCase):
    @parameterized.parameters(5, 150)
    def test_each_token_is_scored_given_those_before_it_whatever_the_budget(self, budget):
        batcher = from_model(token_budget=budget, top_n=2, max_draft=1, decode_shape=False)
        batcher.warmup()
        stem = np.random.default_rng(0).integers(VOCAB, size=MAX_LEN).tolist()
        plain = Request(stem[:30], 9, temperature=0)
        scored = [
            Request(stem[:length], new, prompt_logprobs=True, temperature=0)
            for length, new in ((MAX_LEN, 0), (1, 0), (20, 3), (MAX_LEN - 1, 1))
        ]
        with cached_model.compilations() as compiled:
            result = jax.device_get(batcher.run([plain, *scored, plain]))
        self.assertEmpty(compiled)
        self.assertEqual(result.lengths.tolist(), [9, 0, 0, 3, 1, 9])
        self.assertEqual(set(result.finish.tolist()), {Finish.LENGTH})
        np.testing.assert_array_equal(result.tokens[0], result.tokens[-1])

        logprobs = oracle(stem)[:-1]
        own, best = logprobs[range(MAX_LEN - 1), stem[1:]], np.argsort(-logprobs)[:, :2]
        expected = {
            "logprob": (own, 0),
            "raw_logprob": (own, 0),
            "entropy": (-(np.exp(logprobs) * logprobs).sum(1), 0),
            "rank": ((logprobs >= own[:, None]).sum(1), 0),
            "top_tokens": (best, -1),
            "top_logprobs": (np.take_along_axis(logprobs, best, 1), -np.inf),
        }
        for name, (values, padding) in expected.items():
            table = np.full((6, MAX_LEN, *values.shape[1:]), padding, float)
            for row, request in enumerate(scored, 1):
                table[row, 1 : len(request.prompt)] = values[: len(request.prompt) - 1]
            np.testing.assert_allclose(getattr(result.prompt, name), table, atol=1e-4, err_msg=name)

    def test_items_and_a_padded_head_count_for_nothing(self):
        def padded(params, hidden):
            return jnp.pad(hidden, ((0, 0), (0, 3)), constant_values=50)

        batcher = cached_model.make_batcher(head_fn=padded, encoder=ENCODER, decode_shape=False)
        prompt = [1, 2, *[ENCODER.placeholder_id] * 2, 3]
        items = [(2, np.int32([4, 5]))]
        batcher.submit(Request(prompt, 0, items=items, prompt_logprobs=True))
        report = batcher.step()
        self.assertEqual(report.events, [(0, -1, Finish.LENGTH)])
        self.assertEqual((report.prompts[0].rank > 0).tolist(), [False, True, False, False, True])
        self.assertGreater(report.prompts[0].logprob.min(), -10)

    def test_a_prompt_with_bad_logits_ends_in_an_error(self):
        requests = [
            Request([1, VOCAB - 1, 2], 0, prompt_logprobs=True, data={"adapter": 0, "shift": shift})
            for shift in (1, 0)
        ]
        result = with_data().run(requests)
        self.assertEqual(result.finish.tolist(), [Finish.ERROR, Finish.LENGTH])
        self.assertEqual(np.isfinite(result.prompt.logprob).all(1).tolist(), [False, True])

    def test_no_new_tokens_need_a_prompt_to_score(self):
        with self.assertRaisesRegex(ValueError, "max_new_tokens must be at least 1"):
            with_data().submit(Request([1], 0))


class RunTest(parameterized.TestCase):
    def test_it_returns_what_generate_does_with_the_batchers_seed(self):
        options = {"top_n": 2, "max_kept": 4}
        batcher = cached_model.make_batcher(seed=7, **options)
        batcher.run([Request([1], 1)])
        prompts, settings = [[1, 2, 3], [4], [5, 6], [7]], {"top_p": 0.9, "eos_ids": [0]}
        result = batcher.run(Request(prompt, 6, **settings) for prompt in prompts)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(7), np.arange(1, 5))
        expected = cached_model.generate(keys, prompts, max_new_tokens=6, **settings, **options)
        self.assertIsNone(result.state)
        self.assertLess(expected.lengths.min(), 6)
        for name, value in vars(result).items():
            if value is not None and name != "stop_index":
                np.testing.assert_allclose(value, getattr(expected, name), atol=1e-5, err_msg=name)

    def test_no_requests_give_no_rows(self):
        self.assertEqual(cached_model.make_batcher(top_n=2).run([]).top_tokens.shape, (0, 0, 2))

    def test_it_needs_an_idle_batcher(self):
        batcher = cached_model.make_batcher()
        batcher.submit(Request([1], 1))
        for call in (batcher.check, lambda: batcher.run([])):
            with self.assertRaisesRegex(RuntimeError, "must be idle.*cancel"):
                call()
        self.assertEqual(batcher.pending, 1)

    def test_a_model_that_fails_leaves_nothing_pending(self):
        batcher = cached_model.make_batcher(cached_model.fallible_model_fn)
        cached_model.faults.append(OSError("no luck"))
        with self.assertRaisesRegex(Exception, "no luck"):
            batcher.run([Request([1], 2)] * 5)
        self.assertEqual(batcher.pending, 0)


def packed(params, cache, batch, fault=None):
    slots, positions = batch.slots, batch.positions
    if fault == "positions":
        positions -= batch.past_lens[slots]
    x, owners = inputs(params, batch.tokens, positions), jnp.where(slots < 0, SLOTS, slots)
    if fault == "clamps":
        first = batch.past_lens[slots]
        positions += jnp.minimum(first, MAX_LEN - 8) - first
    owners = {"last slot": slots, "first slot": jnp.maximum(slots, 0)}.get(fault, owners)
    cache = cache.at[owners, positions].set(x, mode="drop")
    seen = cache[0 * slots if fault == "one slot" else slots]
    return attend(x, seen, positions + (MAX_LEN if fault == "stale" else 0)), cache


def recurrent(params, state, batch):
    def one(state, row):
        token, slot, position = row
        new = jnp.where(position > 0, state[slot] / 2, 0) + params["embed"][token]
        return state.at[jnp.where(slot < 0, SLOTS, slot)].set(new, mode="drop"), new

    return lax.scan(one, state, (batch.tokens, batch.slots, batch.positions))[::-1]


def copy_fn(cache, source, target, length):
    return cache.at[target].set(cache[source])


class CheckTest(parameterized.TestCase):
    def batcher(self, model_fn, cache=(SLOTS, MAX_LEN, WIDTH), **keywords):
        keywords = SIZES | {"token_budget": 8, "decode_shape": False} | keywords
        return Batcher(model_fn, head_fn, PARAMS, jnp.zeros(cache), **keywords)

    def test_a_right_model_passes_and_serves_afterwards(self):
        batcher = self.batcher(packed, copy_fn=copy_fn, max_draft=1, decode_shape=True)
        request = Request([3, 1, 4, 1, 5], 4, temperature=0)
        before = batcher.run([request] * SLOTS)
        batcher.check()
        np.testing.assert_array_equal(batcher.run([request] * SLOTS).tokens, before.tokens)

    @parameterized.parameters(
        ("positions", "in chunks.*ignores the positions"),
        ("clamps", "end of the cache.*clamped"),
        ("stale", "stale contents.*stale slot"),
        ("one slot", "beside others.*another slot"),
        ("last slot", "unused row"),
        ("first slot", "unused row"),
    )
    def test_each_fault_is_named(self, fault, message):
        with self.assertRaisesRegex(ValueError, message):
            self.batcher(functools.partial(packed, fault=fault)).check()

    def test_a_recurrent_state_fails_only_under_drafts_or_shared_prefixes(self):
        self.batcher(recurrent, (SLOTS, WIDTH)).check()
        with self.assertRaisesRegex(ValueError, "rejected draft.*recurrent state"):
            self.batcher(recurrent, (SLOTS, WIDTH), max_draft=2).check()
        with self.assertRaisesRegex(ValueError, "shared prefix.*keep every position"):
            self.batcher(recurrent, (SLOTS, WIDTH), copy_fn=copy_fn).check()

    @pytest.mark.ci
    def test_from_model_checks_unless_told_not_to(self):
        from_model(check=True, max_draft=3)
        with self.assertRaisesRegex(ValueError, "shorter than max_len"):
            from_model(check=True, length=MAX_LEN - 4)
        with self.assertRaisesRegex(ValueError, "ignores the positions"):
            from_model(lambda *args: forward(*args[:3], 0), check=True)

    @parameterized.parameters((1, 1, 2), (1, 8, 3), (2, 2, 5))
    @pytest.mark.ci
    def test_the_smallest_batchers_pass(self, max_slots, token_budget, max_len):
        sizes = {"max_slots": max_slots, "token_budget": token_budget, "max_len": max_len}
        from_model(check=True, length=max_len, max_draft=2, **sizes)

    @parameterized.parameters("float32", "bfloat16")
    @pytest.mark.ci
    def test_the_demos_model_passes(self, dtype):
        Batcher(
            *sampled.model_functions(LLAMA, 16),
            LLAMA.params(WEIGHTS, dtype),
            LLAMA.new_cache(SLOTS, MAX_LEN, dtype),
            **SIZES | {"token_budget": 16, "vocab_size": LLAMA.vocab_size},
            copy_fn=attention.copy_slot,
            max_draft=2,
        ).check()
