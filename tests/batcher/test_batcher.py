"""Tests of the batching loop, on a model that is a table."""

import collections
import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxdecode
from jaxdecode import Finish, Request
from tests.util import FULL, each_implementation, make_mesh

VOCAB, MAX_LEN, STATES = 12, 40, 101
PLACEHOLDER = VOCAB - 1  # The model can produce it too.
POISON = 10**6  # An item row with this value turns the logits to NaN.
TABLE = np.random.default_rng(0).normal(size=(STATES, VOCAB)).astype(np.float32)
ONE_SLOT = {"max_slots": 1, "token_budget": 32, "decode_shape": False}
traced_shapes = []


def logits_after(table, history, length):
    """The model. Its logits depend on the value and the place of every input so far."""
    places = jnp.arange(MAX_LEN)[None]
    history = jnp.where(places < length[:, None], history, 0)
    logits = table[(history * (places + 1)).sum(-1) % STATES]
    return jnp.where((history == POISON).any(-1, keepdims=True), jnp.nan, logits)


def model_fn(table, cache, batch):
    traced_shapes.append(batch.tokens.shape)
    inputs = batch.tokens
    if batch.item_rows is not None:
        inputs = jnp.where(batch.is_item, batch.item_rows[:, 0], inputs)
    slots = jnp.where(batch.slots < 0, len(cache), batch.slots)
    cache = cache.at[slots, batch.positions].set(inputs, mode="drop")
    hidden = logits_after(table, cache[jnp.maximum(batch.slots, 0)], batch.positions + 1)

    # The other description of the rows must agree, or the request fails.
    row = jnp.arange(len(inputs)) - batch.offsets[batch.slots]
    agree = (batch.positions == batch.past_lens[batch.slots] + row) & (row >= 0)
    agree &= row < batch.seq_lens[batch.slots]
    return jnp.where(agree[:, None], hidden, jnp.nan), cache


def head_fn(table, hidden):
    return 2 * hidden


def encode_fn(table, payload):
    return np.array(payload, np.int32)[:, None]


def make_batcher(max_slots=3, token_budget=5, encode=encode_fn, item_budget=None, **options):
    encoder = jaxdecode.ItemEncoder(
        encode, PLACEHOLDER, width=1, dtype=jnp.int32, max_items=3, item_budget=item_budget
    )
    sizes = {"max_slots": max_slots, "token_budget": token_budget, "max_len": MAX_LEN}
    arrays = jax.device_put((TABLE, np.zeros((max_slots, MAX_LEN), np.int32)))
    options = {"encoder": encoder, "max_stops": 2, "max_stop_len": 2, **options}
    return jaxdecode.Batcher(model_fn, head_fn, *arrays, **sizes, vocab_size=VOCAB, **options)


def random_requests(count):
    rng = np.random.default_rng(1)
    requests = []
    for seed in range(count):
        prompt, items = [], []
        for _ in range(rng.integers(4)):
            prompt += rng.integers(0, PLACEHOLDER, rng.choice([0, 1, 3])).tolist()
            payload = rng.integers(20, 90, rng.choice([2, 5])).tolist()
            prompt += [PLACEHOLDER] * len(payload)
            items.append((len(payload), payload))
        prompt += rng.integers(0, PLACEHOLDER, rng.integers(not prompt, 5)).tolist()
        settings = {
            "temperature": rng.choice([0, 0.7, 1.5]),
            "top_k": rng.choice([0, 3]),
            "top_p": rng.choice([1, 0.8]),
            "min_p": rng.choice([0, 0.1]),
            "repetition": rng.choice([1, 1.5]),
            "frequency": rng.choice([0, 0.5]),
            "presence": rng.choice([0, 0.5]),
        }
        stop = [rng.integers(0, VOCAB, 2), rng.integers(0, VOCAB, 1)]
        limit = rng.integers(1, 11)
        requests.append(
            Request(prompt, limit, items=items, seed=seed, eos_ids=3, stop=stop, **settings)
        )
    return requests


def generated(requests, **order):
    """Each request's `(tokens, finish)` from `generate`, which does no scheduling."""
    prompts = np.full((len(requests), MAX_LEN), -1, np.int32)
    history, stop = prompts.copy(), np.full((len(requests), 2, 2), -1)
    for row, request in enumerate(requests):
        prompts[row, : len(request.prompt)] = history[row, : len(request.prompt)] = request.prompt
        history[row, prompts[row] == PLACEHOLDER] = [x for _, item in request.items for x in item]
        stop[row, 0], stop[row, 1, :1] = request.stop

    def logits(history, lengths):
        return head_fn(None, logits_after(jnp.asarray(TABLE), history, lengths))

    def step_fn(state, tokens):
        history, lengths = state
        state = history.at[jnp.arange(len(tokens)), lengths].set(tokens, mode="drop"), lengths + 1
        return logits(*state), state

    def column(name):
        return np.array([getattr(request, name) for request in requests])

    state = history, (prompts >= 0).sum(1, dtype=np.int32)
    names = "temperature", "top_k", "top_p", "min_p", "repetition", "frequency", "presence"
    result = jaxdecode.generate(
        jax.vmap(jax.random.key)(column("seed")),
        step_fn,
        state,
        jax.jit(logits)(*state),
        max_new_tokens=10,
        token_limits=column("max_new_tokens"),
        eos_ids=[3],
        stop=stop,
        prompt_tokens=prompts,
        **{name: column(name) for name in names},
        **order,
    )
    rows = zip(result.tokens.tolist(), result.lengths.tolist(), result.finish.tolist(), strict=True)
    return [(tokens[:length], finish) for tokens, length, finish in rows]


def drain(batcher, reports=()):
    """Steps until nothing is pending. Returns `(tokens, finish)` by request id."""
    reports = list(reports)
    while batcher.pending:
        reports.append(batcher.step())
        assert len(reports) < 2000, "the loop makes no progress"
    results = {}
    for request_id, token, finish in (event for report in reports for event in report.events):
        tokens, earlier_finish = results.get(request_id, ([], None))
        assert earlier_finish is None, "an event followed the last"
        results[request_id] = [*tokens, token], finish
    return results


def serve(requests, **options):
    batcher = make_batcher(**options)
    ids = [batcher.submit(request) for request in requests]
    results = drain(batcher)
    return [results[request_id] for request_id in ids]


class BatcherTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.requests = random_requests(40)
        cls.expected = generated(cls.requests)

    def test_the_requests_end_in_every_way(self):
        finishes = {finish for _, finish in self.expected}
        self.assertEqual(finishes, {Finish.EOS, Finish.STOP, Finish.LENGTH})

    @parameterized.named_parameters(
        ("two_shapes", 2, {}),
        ("more_slots_than_budget", 1, {"max_slots": 7, "item_budget": 1}),
        ("one_slot", 1, ONE_SLOT | {"implementation": "xla"}),
    )
    def test_tokens_equal_those_of_generate(self, shapes, options):
        rng, encoded = np.random.default_rng(2), []
        traced_shapes.clear()

        def encode(table, payload):
            encoded.append(payload)
            return encode_fn(table, payload)

        batcher = make_batcher(encode=encode, **options)
        order, reports = rng.permutation(len(self.requests)), []
        waiting, work = list(order), collections.defaultdict(int)
        while waiting or batcher.pending:
            for _ in range(min(rng.poisson(0.5), len(waiting))):
                batcher.submit(self.requests[waiting.pop(0)])
            before = len(encoded)
            reports.append(batcher.step())
            counts = np.reshape([row[2:] for row in reports[-1].work], (-1, 3))
            self.assertLessEqual(counts.sum(), options.get("token_budget", 5))
            self.assertEqual(counts[:, 1].sum(), sum(map(len, encoded[before:])))
            self.assertLessEqual(len(encoded) - before, options.get("item_budget", 3))
            for row, count in zip(reports[-1].work, counts, strict=True):
                work[row.request_id] += count

        results = drain(batcher, reports)
        for request_id, index in enumerate(order):
            self.assertEqual(results[request_id], self.expected[index])
            prompt, (tokens, _) = self.requests[index].prompt, self.expected[index]
            items = prompt.count(PLACEHOLDER)
            self.assertEqual(list(work[request_id]), [len(prompt) - items, items, len(tokens) - 1])
        self.assertCountEqual(encoded, [item for r in self.requests for _, item in r.items])
        self.assertLessEqual(len(traced_shapes), shapes)

    @each_implementation
    @pytest.mark.ci("interpret")
    @pytest.mark.quick("native")
    def test_one_request(self, implementation):
        index = next(i for i, r in enumerate(self.requests) if r.temperature and r.items)
        request = dataclasses.replace(self.requests[index], max_new_tokens=2)
        [(tokens, _)] = serve([request], implementation=implementation, **ONE_SLOT)
        self.assertEqual(tokens, self.expected[index][0][:2])

    def test_the_order_of_the_filters(self):
        requests = [dataclasses.replace(r, top_k=3, top_p=0.7, min_p=0.1) for r in self.requests]
        order = {"min_p_first": True, "top_p_first": True}
        results = serve(requests, **ONE_SLOT, **order)
        self.assertEqual(results, generated(requests, **order))
        self.assertNotEqual(results, generated(requests))

    def test_seeds(self):
        seeds = [None, None, 1, jax.random.key(1), jax.random.PRNGKey(1)]
        first, *rest = serve([Request([1], 9, temperature=3.0, seed=seed) for seed in seeds])
        self.assertEqual(rest, [rest[0]] * 4)
        self.assertNotEqual(first, rest[0])

    def test_a_request_may_fill_the_cache(self):
        [(tokens, finish)] = serve([Request([1], MAX_LEN - 1)])
        self.assertEqual((len(tokens), finish), (MAX_LEN - 1, Finish.LENGTH))

    def test_nan_ends_one_request_and_leaves_nothing_in_its_slot(self):
        bad = Request([PLACEHOLDER] * 2, 5, items=[(2, [POISON] * 2)], eos_ids=range(2), presence=9)
        results = serve([bad, *self.requests[:8]])
        self.assertEqual(results, [([-1], Finish.ERROR), *self.expected[:8]])

    def test_cancel(self):
        batcher = make_batcher()
        decoding = batcher.submit(Request([1], 30))
        prefilling = batcher.submit(Request([1] * 30, 5))
        kept = [batcher.submit(request) for request in self.requests[:5]]
        queued = batcher.submit(Request([1], 30))
        reports = [batcher.step(), batcher.step()]
        for request_id in (decoding, prefilling, queued):
            self.assertTrue(batcher.cancel(request_id))
            self.assertFalse(batcher.cancel(request_id))
        self.assertEqual(batcher.pending, 5)

        results = drain(batcher, reports)
        self.assertLen(results.pop(decoding)[0], 2)
        self.assertEqual(results, dict(zip(kept, self.expected, strict=False)))
        self.assertFalse(batcher.cancel(kept[0]))
        self.assertEqual(batcher.step(), jaxdecode.StepReport([], []))

    @parameterized.parameters(
        ({"prompt": []}, "prompt must be at least one token long"),
        ({"prompt": [1] * 38}, "at most max_len = 40; got 38 . 3 tokens"),
        ({"prompt": [VOCAB]}, "prompt must be ids from 0 to .* 11; got 12"),
        ({"prompt": [-1]}, "prompt must be ids from 0"),
        ({"prompt": "text"}, "prompt must be an array of numbers"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"prompt": [PLACEHOLDER] * 6, "items": [(6, None)]}, "token_budget = 5; got .* 6"),
        ({"prompt": [PLACEHOLDER]}, "as many as the 0 tokens of its items; got 1"),
        ({"prompt": [PLACEHOLDER], "items": [(2, None)]}, "as many as the 2 tokens"),
        ({"prompt": [PLACEHOLDER, 1, PLACEHOLDER], "items": [(2, None)]}, "text inside an item"),
        ({"items": [(1, None)] * 4}, "max_items = 3"),
        ({"items": ["a.png"]}, r"items\[0\] must be a \(length, payload\) pair"),
        ({"temperature": -1.0}, "temperature must be at least 0"),
        ({"temperature": [1.0, 1.0]}, "temperature must be of shape"),
        ({"top_p": float("nan")}, "top_p must be from 0 to 1"),
        ({"repetition": 0.0}, "repetition must be"),
        ({"seed": 2**64}, "seed must be"),
        ({"seed": -(2**63) - 1}, "seed must be"),
        ({"seed": 0.5}, "seed must be a PRNG key"),
        ({"eos_ids": [1, 2, 3]}, "eos_ids must be no longer than max_stops = 2"),
        ({"stop": [[1]] * 3}, "stop must be no longer than max_stops = 2"),
        ({"stop": [[1, 2, 3]]}, "max_stop_len = 2"),
        ({"stop": 7}, "stop must be a sequence"),
        ({"stop": [7, 8]}, r"stop must be a list of sequences"),
    )
    def test_a_bad_request_is_refused_and_the_others_go_on(self, change, message):
        batcher = make_batcher()
        batcher.submit(self.requests[0])
        first = batcher.step()
        with self.assertRaisesRegex((ValueError, TypeError), "Batcher.submit: .*" + message):
            batcher.submit(Request(**{"prompt": [1], "max_new_tokens": 3} | change))
        self.assertEqual(drain(batcher, [first]), {0: self.expected[0]})

    def test_items_need_an_encoder(self):
        with self.assertRaisesRegex(ValueError, "the batcher has no encoder"):
            make_batcher(encoder=None).submit(Request([1], 3, items=[(1, None)]))

    def test_an_item_that_fails_to_encode_ends_its_request(self):
        batcher = make_batcher()
        batcher.submit(Request([PLACEHOLDER] * 2, 3, items=[(2, [7, 7, 7])]))
        batcher.submit(self.requests[0])
        with self.assertRaisesRegex(ValueError, "the rows from encode_fn must be of shape"):
            batcher.step()
        self.assertEqual(drain(batcher), {0: ([-1], Finish.ERROR), 1: self.expected[0]})

    def test_a_failing_item_does_not_encode_its_neighbour_twice(self):
        calls = []
        batcher = make_batcher(encode=lambda t, item: calls.append(item) or encode_fn(t, item))
        for payload in ([7, 7], [8]):
            batcher.submit(Request([PLACEHOLDER] * 2, 1, items=[(2, payload)]))
        self.assertRaises(ValueError, batcher.step)
        self.assertEqual((sorted(drain(batcher)), calls), ([0, 1], [[7, 7], [8]]))

    def test_a_model_of_the_wrong_shape_is_named(self):
        sizes = {"max_slots": 2, "max_len": 8, "token_budget": 4, "vocab_size": VOCAB}
        batcher = jaxdecode.Batcher(lambda p, c, _: (p, c), head_fn, TABLE, None, **sizes)
        batcher.submit(Request([1], 1))
        with self.assertRaisesRegex(ValueError, "model_fn's hidden must be of shape .* T = 4"):
            batcher.step()

    def test_the_cache_is_donated_and_transfers_are_explicit(self):
        with jax.transfer_guard("disallow"):
            batcher = make_batcher()
            cache = batcher.cache
            for request in self.requests[:4]:
                batcher.submit(request)
            self.assertEqual(drain(batcher), dict(enumerate(self.expected[:4])))
        self.assertTrue(cache.is_deleted())
        self.assertFalse(batcher.cache.is_deleted())

    def test_weights_on_a_mesh_compile_one_step(self):
        mesh = make_mesh((2,), ("x",), (AxisType.Auto,))
        table = jax.device_put(TABLE, NamedSharding(mesh, PartitionSpec(None, "x")))
        sizes = {"max_slots": 3, "max_len": 8, "token_budget": 2, "vocab_size": VOCAB}
        batcher = jaxdecode.Batcher(lambda p, c, b: (p[b.tokens], c), head_fn, table, None, **sizes)
        batcher.submit(Request([1, 2, 3], 2, temperature=0))
        with jax.log_compiles(), self.assertLogs("jax") as logs:
            [(tokens, _)] = drain(batcher).values()
        self.assertEqual(tokens, [TABLE[3].argmax(), TABLE[TABLE[3].argmax()].argmax()])
        self.assertLen([line for line in logs.output if "Compiling jit(forward)" in line], 1)

    def test_memory_stays_flat(self):
        batcher = make_batcher()

        def footprint_after_serving(repeats=1):
            for _ in range(repeats):
                for request in self.requests:
                    batcher.submit(request)
                batcher.cancel(batcher.submit(self.requests[0]))
                drain(batcher)
            gc.collect()
            records = [*vars(batcher).values(), *vars(batcher._jobs).values()]
            sizes = [len(x) for x in records if hasattr(x, "__len__")]
            return len(jax.live_arrays()), sizes

        repeats = -(-10_000 // len(self.requests)) if FULL else 2
        self.assertEqual(footprint_after_serving(), footprint_after_serving(repeats))
