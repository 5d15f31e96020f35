"""What a server asks of a batcher: masks, drafts, new weights, no compiling, and safe failures."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode import Finish, Request
from jaxdecode.loops.eager.program import Program
from tests.batcher import cached_model
from tests.batcher.cached_model import VOCAB, compilations, greedy, make_batcher, words
from tests.batcher.test_batcher import drain
from tests.util import each_implementation, make_mesh

PROMPT = (1, 2, 3)
COUNTING = (*range(VOCAB), 0, 1)  # The model mostly goes on counting, so it drafts well.
PLACEHOLDER = VOCAB + 5


def request(prompt=PROMPT, count=6, **options):
    return Request(list(prompt), count, temperature=0, **options)


def served(prompt=PROMPT, count=6, **options):
    return greedy(prompt, count, **options), Finish.LENGTH


def tokens_of(report):
    return [event.token for event in report.events]


def encoder(encode_fn=lambda params, ids: np.array(ids, np.int32)[:, None]):
    return jaxdecode.ItemEncoder(encode_fn, PLACEHOLDER, 1, jnp.int32, max_items=2)


def with_item(*ids, count=6):
    return request([PLACEHOLDER] * len(ids) + [3], count, items=[(len(ids), ids)])


class ReportTest(parameterized.TestCase):
    def test_there_are_no_logprobs_unless_asked(self):
        batcher = make_batcher()
        batcher.submit(request())
        self.assertIsNone(batcher.step().logprobs)

    def test_max_kept_brings_the_filtered_logprob(self):
        batcher, options = make_batcher(max_kept=3), {"top_k": 2, "max_new_tokens": 1}
        batcher.submit(Request(PROMPT, seed=0, **options))
        alone = cached_model.generate(jax.random.key(0)[None], [PROMPT], max_kept=3, **options)
        self.assertAlmostEqual(batcher.step().logprobs[0].logprob, alone.logprobs[0, 0], 5)

    def test_drafts_need_room(self):
        batcher = make_batcher()
        drafts = {batcher.submit(request()): [1]}
        self.assertRaisesRegex(ValueError, "drafts .* max_draft=0", batcher.step, drafts=drafts)

    def test_none_is_off_in_every_optional_field(self):
        names = [field.name for field in dataclasses.fields(Request) if field.kw_only]
        self.assertEqual(Request(PROMPT, 2, **dict.fromkeys(names)), Request(PROMPT, 2))

    @pytest.mark.ci
    def test_a_bad_row_has_the_report_of_next_token(self):
        options = {"report": "filtered", "top_n": 2, "max_kept": 3}
        batcher = make_batcher(encoder=encoder(), **options)
        batcher.submit(request([PLACEHOLDER], items=[(1, [1, 2])]))  # It encodes to two rows.
        batcher.submit(request(banned_tokens=[range(VOCAB)]))
        self.assertRaises(ValueError, batcher.step)
        report = batcher.step()
        self.assertEqual(report.events, [(0, -1, Finish.ERROR), (1, -1, Finish.ERROR)])
        np.testing.assert_equal(*map(dataclasses.astuple, report.logprobs))

    def test_the_host_reads_once_a_step(self):
        batcher = make_batcher(max_draft=3, report="raw", top_n=2)
        batcher.submit(request(COUNTING, 20))
        batcher.submit(request())
        reads = self.enterContext(mock.patch.object(jax, "device_get", wraps=jax.device_get))
        steps = 0
        with jax.transfer_guard("disallow"):
            while batcher.pending:
                batcher.step()
                steps += 1
        self.assertEqual(reads.call_count, steps)


class BitmaskTest(parameterized.TestCase):
    def test_a_mask_waits_for_its_draw_and_binds_no_other(self):
        batcher = make_batcher(max_slots=1, token_budget=2)
        batcher.submit(request(count=1))
        batcher.submit(request(count=3))
        results = drain(batcher, [batcher.step(bitmasks={1: words([9])})])
        self.assertEqual(results[0], served(count=1))
        self.assertEqual(results[1][0], [9, *greedy((*PROMPT, 9), 2)])

    @parameterized.parameters(
        ([1 << 7],),
        (np.array([[1 << 7]], np.int32),),  # As XGrammar and llguidance allocate it.
        (np.array([(1 << 7) - 2**31, -1], np.int32),),  # Bits past the vocabulary.
        (np.array([(1 << 7) + 2**31], np.uint32),),
    )
    def test_forms(self, mask):
        batcher = make_batcher()
        for given in (mask, jax.device_put(np.asarray(mask))):
            request_id = batcher.submit(request(count=1))
            self.assertEqual(tokens_of(batcher.step(bitmasks={request_id: given})), [7])

    def test_the_callers_buffer_may_be_reused(self):
        batcher, mask = make_batcher(max_slots=1, token_budget=2), words([9])
        batcher.submit(request(count=1))
        batcher.step(bitmasks={0: mask})
        mask[:] = 1
        self.assertEqual(tokens_of(batcher.step()), [9])

    def test_a_mask_of_only_eos_overrides_the_minimum(self):
        batcher = make_batcher()
        for _ in range(3):
            batcher.submit(request([1], eos_ids=[2, 5], min_new_tokens=4))
        report = batcher.step(bitmasks={0: words([2, 5]), 1: words([2, 7]), 2: words([])})
        self.assertEqual(report.events, [(0, 2, Finish.EOS), (1, 7, None), (2, -1, Finish.ERROR)])

    @pytest.mark.ci
    def test_a_masked_request_gets_no_draft(self):
        batcher = make_batcher(max_draft=3, token_budget=16)
        for _ in range(2):
            batcher.submit(request(COUNTING, 20))
        reports = [batcher.step(bitmasks={0: words(range(VOCAB))}) for _ in range(8)]
        self.assertEqual({work.request_id for r in reports for work in r.drafts}, {1})
        self.assertEqual(drain(batcher, reports), dict.fromkeys((0, 1), served(COUNTING, 20)))

    def test_a_mask_for_an_ended_request_is_ignored(self):
        batcher = make_batcher()
        batcher.submit(request(count=1))
        batcher.cancel(batcher.submit(request()))
        batcher.step()
        batcher.submit(request())
        first = batcher.step(bitmasks={0: words([9]), 1: words([9])})
        self.assertEqual(drain(batcher, [first]), {2: served()})

    @parameterized.parameters(
        ({1: np.ones(VOCAB, bool)}, r"bitmasks\[1\] must be int32 or uint32 words"),
        ({1: np.ones(1, np.float32)}, "got dtype float32"),
        ({1: np.ones(4, np.uint8)}, "got dtype uint8"),
        ({1: [2**32]}, "got 4294967296"),
        ({1: None}, "got dtype object"),
        ({1: [[1], [1, 2]]}, "ragged"),
        ({1: np.ones((2, 1), np.int32)}, "one row of words"),
        ({2: [1]}, "an id that submit has returned"),
        ({"1": [1]}, "a key of bitmasks must be an int"),
    )
    def test_a_bad_mask_changes_nothing(self, bad, message):
        batcher = make_batcher()
        batcher.submit(request())
        batcher.submit(request())
        with self.assertRaisesRegex((TypeError, ValueError), "Batcher.step: .*" + message):
            batcher.step(bitmasks={0: words([9])} | bad)
        self.assertEqual(drain(batcher), {0: served(), 1: served()})


class DraftTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.full("interpret")
    @pytest.mark.ci("xla")
    def test_drafts_save_steps(self, implementation):
        sizes = {"max_slots": 1, "token_budget": 12, "decode_shape": False}
        batcher = make_batcher(max_draft=3, **sizes, implementation=implementation)
        batcher.submit(request(COUNTING, 12))
        reports = [batcher.step() for _ in range(4)]
        self.assertEqual([len(report.events) for report in reports], [1, 4, 4, 3])
        self.assertEqual(drain(batcher, reports), {0: served(COUNTING, 12)})

    @parameterized.parameters((2, True), (3, False))
    @pytest.mark.ci
    def test_a_lone_draft_does_not_widen_a_step_of_many(self, slots, widens):
        batcher = make_batcher(max_draft=3, max_slots=slots, token_budget=32)
        batcher.submit(request(COUNTING, 10))
        for _ in range(slots - 1):
            batcher.submit(request([0], 10, forced_tokens=range(9, -1, -1)))
        drafts = [batcher.step().drafts for _ in range(5)]
        self.assertEqual(any(drafts), widens)

    @pytest.mark.ci
    def test_drafts_take_only_what_prefills_leave(self):
        def prefill(**options):
            batcher = make_batcher(**options)
            batcher.submit(request(COUNTING, 30))
            drafts = [batcher.step().drafts for _ in range(6)]
            self.assertEqual(any(drafts), bool(options))
            batcher.submit(request([1] * 20, 1))
            return [batcher.step().work[1].text_tokens for _ in range(3)]

        self.assertEqual(prefill(max_draft=4), prefill())

    @pytest.mark.ci
    def test_a_request_whose_drafts_fail_drafts_less_until_they_fit_again(self):
        forced = [2, 3, 4, 5, 6, 7, *[9, 7, 5, 3, 1, 8, 6, 4, 2, 0], *range(1, 9)]
        batcher = make_batcher(max_draft=4)
        batcher.submit(request(COUNTING, len(forced), forced_tokens=forced))
        reports = [batcher.step() for _ in range(len(forced))]
        drafted = [sum(work.drafted for work in report.drafts) for report in reports]
        self.assertRegex("".join(map(str, drafted)), "^0+4{1,3}0{8,}4")
        self.assertEqual(drain(batcher, reports)[0][0], forced)

    @pytest.mark.ci
    def test_a_draft_never_holds_a_placeholder(self):
        def model_fn(params, cache, batch):
            hidden, cache = cached_model.model_fn(params, cache, batch)
            stray = (batch.tokens == PLACEHOLDER) & ~batch.is_item
            return jnp.where(stray.any(), jnp.nan, hidden), cache

        batcher = make_batcher(model_fn, max_draft=4, encoder=encoder(), decode_shape=False)
        batcher.submit(request([1, 2, 3, PLACEHOLDER, 0], 9, items=[(1, [7])]))
        reports = [batcher.step() for _ in range(2)]
        self.assertEqual(reports[-1].drafts, [(0, 0, 2, 2)])
        self.assertEqual(drain(batcher, reports), {0: served((1, 2, 3, 7, 0), 9)})

    @pytest.mark.ci
    def test_drafts_do_not_displace_the_items_of_later_slots(self):
        def model_fn(params, cache, batch):
            if not batch.decode_only:  # It may count on item rows, with zeros in the other rows.
                tokens = jnp.where(batch.is_item, 0, batch.tokens) + batch.item_rows[:, 0]
                batch = dataclasses.replace(batch, tokens=tokens, item_rows=None)
            return cached_model.model_fn(params, cache, batch)

        batcher = make_batcher(model_fn, max_draft=3, token_budget=16, encoder=encoder())
        batcher.submit(request(COUNTING, 30))
        reports = [batcher.step() for _ in range(4)]
        batcher.submit(request([PLACEHOLDER] * 2, items=[(2, (6, 7))]))
        reports.append(batcher.step())
        self.assertEqual([work[2:] for work in reports[-1].work], [(0, 0, 4), (0, 2, 0)])
        self.assertEqual(drain(batcher, reports), {0: served(COUNTING, 30), 1: served((6, 7))})

    @pytest.mark.ci
    def test_a_draft_stays_inside_the_cache(self):
        count = cached_model.MAX_LEN - len(COUNTING)
        batcher = make_batcher(max_draft=1000, token_budget=64)
        batcher.submit(request(COUNTING, count))
        self.assertEqual(drain(batcher), {0: served(COUNTING, count)})


class WeightsTest(parameterized.TestCase):
    def test_the_next_step_uses_new_weights(self):
        batcher = make_batcher()
        batcher.submit(request(count=4))
        first = [batcher.step(), batcher.step()]
        batcher.params = cached_model.random_params(1)
        before = greedy(PROMPT, 2)
        after = greedy((*PROMPT, *before), 2, seed=1)
        self.assertNotEqual(before + after, greedy(PROMPT, 4))
        self.assertEqual(drain(batcher, first)[0][0], before + after)

    @parameterized.parameters(
        (
            {"by_token": np.zeros((VOCAB, 3), np.float32)},
            r"\['by_token'\] must be float32\[10, 10\]",
        ),
        ({"by_token": np.zeros((VOCAB, VOCAB), np.float16)}, "got float16"),
        ({"by_token": "weights.npz"}, "got str"),
        ({"more": np.zeros(1)}, "a pytree like the last"),
    )
    def test_other_shapes_are_refused(self, change, message):
        batcher = make_batcher()
        with self.assertRaisesRegex(ValueError, "Batcher: params.*" + message):
            batcher.params = cached_model.random_params(1) | change
        batcher.submit(request())
        self.assertEqual(drain(batcher), {0: served()})

    @parameterized.parameters(False, True)
    @pytest.mark.ci
    def test_nothing_compiles_after_warmup(self, on_mesh):
        params = cached_model.random_params()
        mesh = make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)) if on_mesh else None
        placed = jax.device_put(params, mesh and jax.NamedSharding(mesh, jax.P(None, "x")))
        others = [params, jax.device_put(params), jax.device_put(params, jax.devices()[-1]), placed]
        seeds = [None, -1, 2**40, jax.random.key(1), jax.random.PRNGKey(1), np.uint32([1, 2])]
        jax.clear_caches()
        options = {"params": placed, "encoder": encoder(), "report": "raw", "top_n": 1}
        batcher = make_batcher(max_draft=2, token_budget=12, **options)
        with compilations() as compiled:
            batcher.warmup()
        self.assertNotEmpty(compiled)

        with compilations() as compiled:
            for weights in others:
                batcher.params, batcher.cache = weights, np.zeros(batcher.cache.shape, np.int32)
                for one in (
                    request(COUNTING, 12),
                    request(COUNTING, 12, bias={3: 1.0}, bad_words=[[1, 5]], forced_tokens=[2]),
                    request(thinking_limit=2, thinking_end=4, banned_tokens=[[1]], stop=[[1, 1]]),
                    with_item(1, 2),
                    with_item(1, 2, 3),
                    *(Request([4], 3, top_k=2, presence=1, seed=seed, eos_ids=1) for seed in seeds),
                ):
                    batcher.cancel(batcher.submit(one))
                    request_id = batcher.submit(one)
                    batcher.step()
                    batcher.step(bitmasks={request_id: words(range(VOCAB))})
                    drain(batcher)
                running = batcher.submit(request())
                batcher.step()
                batcher.cancel(running)
        self.assertEmpty(compiled)

    def test_warmup_leaves_running_requests_alone(self):
        def model_fn(params, cache, batch):  # It clears each slot that has no past.
            cache = jnp.where(batch.past_lens[:, None] > 0, cache, 0)
            return cached_model.model_fn(params, cache, batch)

        batcher = make_batcher(model_fn, decode_shape=False)
        batcher.submit(request())
        first = batcher.step()
        cache = np.array(batcher.cache)
        batcher.warmup()
        np.testing.assert_array_equal(batcher.cache, cache)
        self.assertEqual(drain(batcher, [first]), {0: served()})


@pytest.mark.ci
class FaultTest(parameterized.TestCase):
    @parameterized.parameters(KeyboardInterrupt, MemoryError)
    def test_a_step_that_is_tried_again_keeps_its_item(self, fault):
        faults, encoded = [NameError], []

        def model_fn(*arguments):
            if faults:
                raise faults[0]
            return cached_model.model_fn(*arguments)

        def encode_fn(params, ids):
            encoded.append(ids)
            return np.array(ids, np.int32)[:, None]

        batcher = make_batcher(model_fn, encoder=encoder(encode_fn))
        batcher.submit(with_item(1, 2))
        faults[0] = fault
        self.assertRaises(fault, batcher.step)
        faults.clear()
        self.assertEqual((drain(batcher), encoded), ({0: served()}, [(1, 2)]))

    def test_ctrl_c_in_the_encoder_ends_no_request(self):
        encode_fn = mock.Mock(side_effect=[KeyboardInterrupt, np.array([[1], [2]], np.int32)])
        batcher = make_batcher(encoder=encoder(encode_fn))
        batcher.submit(with_item(1, 2))
        self.assertRaises(KeyboardInterrupt, batcher.step)
        self.assertEqual(drain(batcher), {0: served()})

    def test_the_model_fails_while_running(self):
        batcher = make_batcher(cached_model.fallible_model_fn, max_slots=2)
        for _ in range(4):
            batcher.submit(request())
        batcher.step()
        cached_model.faults.append(OSError("the model fell over"))
        report = batcher.step()
        self.assertEqual(report.events, [(0, -1, Finish.ERROR), (1, -1, Finish.ERROR)])
        self.assertIn("the model fell over", str(report.error))

        for call in (batcher.step, batcher.warmup, lambda: batcher.submit(request())):
            self.assertRaisesRegex(RuntimeError, "Set batcher.cache to a new one", call)
        self.assertTrue(batcher.cancel(3))
        with self.assertRaisesRegex(ValueError, r"cache must be int32\[2, 48\]"):
            batcher.cache = cached_model.new_cache(3)
        batcher.cache = cached_model.new_cache(2)
        self.assertEqual(drain(batcher), {2: served()})

    def test_ctrl_c_that_costs_the_cache_is_reported(self):
        def interrupted(*arguments):
            run_step(*arguments)
            raise KeyboardInterrupt

        batcher, run_step = make_batcher(), Program.__call__
        batcher.submit(request())
        batcher.step()
        with mock.patch.object(Program, "__call__", interrupted):
            self.assertRaises(KeyboardInterrupt, batcher.step)
        report = batcher.step()
        self.assertEqual(report.events, [(0, -1, Finish.ERROR)])
        self.assertIsInstance(report.error, KeyboardInterrupt)

    def test_a_padded_head_draws_no_unknown_id(self):
        def head_fn(params, hidden):
            return jnp.pad(hidden, ((0, 0), (0, 6)), constant_values=50.0).at[:, -1].set(jnp.nan)

        batcher = make_batcher(head_fn=head_fn, report="raw", top_n=1)
        batcher.submit(request())
        first = batcher.step()
        self.assertEqual(first.logprobs[0].top_tokens.tolist(), tokens_of(first))
        self.assertEqual(drain(batcher, [first]), {0: served()})

    def test_callables(self):
        @dataclasses.dataclass
        class Unhashable:
            scale: float

            def __call__(self, params, hidden):
                return hidden * self.scale

        def with_own(weights, _, cache, batch):
            return cached_model.model_fn(weights, cache, batch)

        model_fn = jax.tree_util.Partial(with_own, cached_model.random_params(1))
        batcher = make_batcher(model_fn, Unhashable(2.0))
        batcher.submit(request())
        self.assertEqual(drain(batcher), {0: served(seed=1)})
        self.assertRaisesRegex(TypeError, "Batcher: model_fn must be", make_batcher, 3)
        self.assertRaisesRegex(TypeError, "Batcher: head_fn must be", make_batcher, head_fn=None)

    def test_one_buffer_twice(self):
        def model_fn(params, cache, batch):
            hidden, new = cached_model.model_fn(params, cache["k"], batch)
            return hidden, {"k": new, "v": cache["k"], "weights": cache["weights"]}

        params, zeros = jax.device_put(cached_model.random_params()), cached_model.new_cache(3)
        cache = {"k": zeros, "v": zeros, "weights": params["by_token"]}
        batcher = make_batcher(model_fn, params=params, cache=cache)
        batcher.submit(request())
        self.assertEqual(drain(batcher), {0: served()})

    def test_any_64_bit_seed(self):
        batcher = make_batcher()
        seeds = [0, 7, 2**32 - 1, -1, 2**40, 2**40 + 7, -(2**63), np.int64(-2)]
        halves = [divmod(int(seed) % 2**64, 2**32) for seed in seeds]
        keys = [jax.random.wrap_key_data(np.array(pair, np.uint32)) for pair in halves]
        for seed in (*seeds, *keys, *map(jax.random.key, seeds[:2])):
            batcher.submit(Request([1], 12, temperature=5.0, seed=seed))
        got = [tuple(tokens) for _, (tokens, _) in sorted(drain(batcher).items())]
        self.assertEqual(got[len(seeds) :], got[: len(seeds)] + got[:2])
        self.assertLen(set(got), len(seeds))

    @parameterized.parameters(
        ([], (), Finish.LENGTH), ([[4, 5], [9]], (), Finish.STOP), ([], [5, -1], Finish.EOS)
    )
    def test_the_rules_of_generate(self, stop, eos_ids, finish):
        rules, batcher = {"stop": stop, "eos_ids": eos_ids}, make_batcher()
        batcher.submit(request(**rules))
        alone = cached_model.generate(
            jax.random.key(0), [PROMPT], max_new_tokens=6, temperature=0, **rules
        )
        self.assertEqual(alone.finish[0], finish)
        self.assertEqual(
            drain(batcher), {0: (alone.tokens[0, : alone.lengths[0]].tolist(), finish)}
        )
