"""What keeps a step cheap changes no token: its widths, its uploads, and `run`'s head start."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

import jaxdecode
from jaxdecode import Finish, Request
from jaxdecode.batcher import device, jobs, seeds, slot_state, uploads
from tests.batcher import cached_model
from tests.batcher.cached_model import VOCAB, compilations, greedy, make_batcher
from tests.util import make_mesh

WIDTH, MAX_LEN = 256, 520  # The only two widths.
TABLE = np.random.default_rng(0).standard_normal((VOCAB, VOCAB), np.float32)


@jax.jit
def look_up(table, cache, batch):
    return table[batch.tokens], cache


def table_batcher(max_len=MAX_LEN, **options):
    sizes = {"max_slots": 1, "max_len": max_len, "token_budget": 128, "vocab_size": VOCAB}
    return jaxdecode.Batcher(look_up, cached_model.head_fn, TABLE, None, **sizes | options)


def alone(request):
    """Its greedy tokens under penalties, forced tokens and an n-gram ban, in NumPy."""
    tokens, start, n = list(request.prompt), len(request.prompt), request.no_repeat_ngram
    for step in range(request.max_new_tokens):
        row, seen = TABLE[tokens[-1]].copy(), sorted(set(tokens))
        row[seen] *= np.where(row[seen] > 0, 1 / request.repetition, request.repetition)
        row -= np.float32(request.frequency) * np.bincount(
            np.int32(tokens[start:]), minlength=VOCAB
        )
        for at in range(len(tokens) - n + 1) if n else ():
            if tokens[at : at + n - 1] == tokens[1 - n :]:
                row[tokens[at + n - 1]] = -np.inf
        forced = request.forced_tokens[step] if step < len(request.forced_tokens) else -1
        tokens.append(int(row.argmax()) if forced < 0 else forced)
    return tokens[start:]


class WidthTest(parameterized.TestCase):
    def assert_each_runs_alone(self, batcher, requests):
        """They follow each other through one slot, which has what the last one left."""
        rows = batcher.run(requests).tokens.tolist()
        for row, request in zip(rows, requests, strict=True):
            self.assertEqual(row[: request.max_new_tokens], alone(request))

    @parameterized.named_parameters(("plain", 0), ("drafts", 3))
    @pytest.mark.ci("drafts")
    def test_penalties_see_every_token_and_none_of_an_earlier_request(self, max_draft):
        request = functools.partial(Request, temperature=0, repetition=4.0, frequency=0.5)
        requests = [request([1], MAX_LEN - 1), Request([2], MAX_LEN - 1, temperature=0)]
        for length in (WIDTH + 9, 2, *range(WIDTH - 7, WIDTH + 2)):
            requests.append(request([3] * (length - 1) + [length % VOCAB], 8))
        self.assert_each_runs_alone(table_batcher(max_draft=max_draft), requests)

    @parameterized.named_parameters(("plain", 0), ("drafts", 3))
    @pytest.mark.ci("plain")
    @pytest.mark.full("drafts")
    def test_constraints_cross_a_width_with_nothing_to_compile_after_warmup(self, max_draft):
        request = functools.partial(Request, [1, 2], WIDTH + 40, temperature=0)
        late = [-1] * (WIDTH - 3) + [7] * 30
        requests = [request(forced_tokens=late), request(forced_tokens=[5])]
        requests += [request(forced_tokens=late), request(), request(no_repeat_ngram=8)]
        batcher = table_batcher(max_draft=max_draft)
        batcher.warmup()
        with compilations() as compiled:
            self.assert_each_runs_alone(batcher, requests)
        self.assertEmpty(compiled)

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    @pytest.mark.ci
    def test_nothing_compiles_after_warmup_if_the_head_splits_its_rows(self, kind):
        mesh = make_mesh((2,), ("x",), (kind,))
        split = jax.reshard if kind is AxisType.Explicit else jax.lax.with_sharding_constraint
        batcher = jaxdecode.Batcher(
            look_up,
            lambda table, hidden: split(hidden, jax.NamedSharding(mesh, jax.P("x"))),
            jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P())),
            None,
            **{"max_slots": 2, "max_len": MAX_LEN, "token_budget": 4, "vocab_size": VOCAB},
        )
        request = functools.partial(Request, [1, 2], temperature=0)
        requests = [request(WIDTH + 9, no_repeat_ngram=8), request(5), request(WIDTH, frequency=1)]
        batcher.warmup()
        with compilations() as compiled:
            self.assert_each_runs_alone(batcher, requests)
        self.assertEmpty(compiled)

    @pytest.mark.ci
    def test_a_draft_is_found_at_the_far_end_of_a_long_prompt(self):
        batcher, chain, filler = table_batcher(max_draft=3, decode_shape=False), range(5), 8
        batcher.params = np.eye(VOCAB, k=1, dtype=np.float32)  # It counts.
        for gap in (3, WIDTH - 13, WIDTH - 12, WIDTH):
            batcher.submit(Request([*chain, *[filler] * gap, 0], 5, temperature=0))
            drafts = []
            while batcher.pending:
                drafts += batcher.step().drafts
            self.assertEqual(drafts[0][2:], (3, 3))

    def test_the_work_and_scratch_of_a_step_do_not_grow_with_the_room(self):
        def costs(max_len):
            batcher = table_batcher(max_len)
            batcher.submit(Request([1], 4, presence=0.5))
            batcher.step()
            own = batcher._device
            ran = own.forward(device.Shape.DECODE, None, {})
            config, form, *arrays = own._draw_operands(ran, batcher._jobs.level(), 4, {})
            draw = jax.jit(
                functools.partial(device.draw, config.value, form.value), donate_argnums=2
            )
            compiled = draw.lower(*arrays).compile()
            return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

        np.testing.assert_allclose(costs(1 << 17), costs(MAX_LEN), rtol=0.1)


class AdmissionTest(absltest.TestCase):
    @mock.patch.object(uploads, "_BYTES", 2000)  # Two rows at a time.
    def test_rows_that_take_several_uploads_prefill_in_the_order_of_their_arrival(self):
        batcher, prompts = make_batcher(max_slots=5), [(n,) * 8 for n in range(5)]
        for prompt in prompts:
            batcher.submit(Request(prompt, 1, temperature=0))
        events = [batcher.step().events for _ in prompts]
        expected = [[(n, *greedy(prompt, 1), Finish.LENGTH)] for n, prompt in enumerate(prompts)]
        self.assertEqual(events, expected)

    def test_arrays_of_any_dtype_survive_the_trip(self):
        blank = (
            np.int32(-1),
            np.zeros((2, 2), jnp.bfloat16),
            np.ones(3, bool),
            np.zeros(0, np.uint8),
        )
        row = 4, np.array([[1.5]], jnp.bfloat16), np.array([False]), blank[3]
        packed = jax.device_put(uploads.Packer(blank, 2)([row]))
        expected = [4, [[1.5, 0], [0, 0]], [False, True, True], []]
        self.assertEqual([x.tolist() for x in packed.row(0)], expected)
        self.assertEqual([x.tolist() for x in packed.row(1)], [x.tolist() for x in blank])
        self.assertEqual([x.dtype for x in packed.row(0)], [x.dtype for x in blank])

    def test_a_default_key_is_the_batchers_with_the_id_folded_in(self):
        own = seeds.Seeds(7)
        for request_id in (0, 255, 256, 3, 2**31, 2**32 - 1, 2**32 + 5):
            key = jax.random.fold_in(jax.random.key(7), np.uint32(request_id % 2**32))
            np.testing.assert_array_equal(own.key_data(request_id), jax.random.key_data(key))

    def test_an_integer_seed_is_the_key_that_jax_makes_of_it(self):
        for kind in ("threefry2x32", "rbg"):
            with jax.default_prng_impl(kind):
                expected = jax.random.key_data(jax.random.key(9))
                np.testing.assert_array_equal(seeds.Seeds(None).key_data(9), expected)


class RunAheadTest(parameterized.TestCase):
    def order(self, batcher, requests):
        """`run`'s result, with an "s" for each step that it starts and an "r" for each read."""
        order, forward, record = [], batcher._device.forward, batcher._jobs.record
        batcher._device.forward = lambda *x: order.append("s") or forward(*x)
        batcher._jobs.record = lambda *x: order.append("r") or record(*x)
        return batcher.run(requests), "".join(order)

    @parameterized.parameters(
        (1, (), "srssrsrr"),  # Not while it prefills, nor past its last token.
        (4, (), "srssrsrr" * 2),  # The fourth waits for a slot.
        (1, (0,), "srsrsrsr"),  # It may end at any step, which would waste the next.
    )
    def test_it_starts_a_step_early_only_if_that_step_is_certain(self, count, eos_ids, expected):
        requests = [Request([1, 2], 4, temperature=0, eos_ids=eos_ids)] * count
        result, order = self.order(make_batcher(), requests)
        self.assertEqual((result.tokens.tolist(), order), ([greedy((1, 2), 4)] * count, expected))

    def test_requests_that_all_stop_at_once_leave_no_step_behind(self):
        batcher, tokens = make_batcher(max_slots=5), greedy((1,), 3)
        result, order = self.order(batcher, [Request([1], 9, temperature=0, eos_ids=tokens[2])] * 5)
        self.assertEqual((result.tokens.tolist(), order), ([tokens] * 5, "srssrsr"))
        request_id = batcher.submit(Request([4], 1, temperature=0))
        self.assertEqual(batcher.step().events, [(request_id, *greedy((4,), 1), Finish.LENGTH)])


class InterruptTest(absltest.TestCase):
    def test_ctrl_c_while_run_fills_a_slot_leaves_nothing_in_it(self):
        batcher = make_batcher(max_slots=1)
        plain, expected = Request([1, 2], 3, temperature=0), greedy((1, 2), 3)
        for owner, name in ((slot_state, "narrowed"), (jobs._BySlot, "of")):
            batcher.run([Request([1, 2], 3, forced_tokens=[0, 0, 0])])
            with mock.patch.object(owner, name, side_effect=KeyboardInterrupt):
                self.assertRaises(KeyboardInterrupt, batcher.run, [plain])
            request_id = batcher.submit(plain)
            steps = [batcher.step(bitmasks={request_id: [-1] * -(-VOCAB // 32)}) for _ in expected]
            self.assertEqual([event.token for step in steps for event in step.events], expected)

    def test_ctrl_c_before_the_draw_runs_no_token_twice(self):
        batcher = make_batcher()
        kept, dropped = (batcher.submit(Request([n, 2], 3, temperature=0)) for n in (1, 5))
        with mock.patch.object(device.Device, "draw", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, batcher.step)
        batcher.cancel(dropped)
        late = batcher.submit(Request([7], 3, temperature=0))
        with mock.patch.object(device.Device, "forward", side_effect=AssertionError):
            events = batcher.step().events
        while batcher.pending:
            events += batcher.step().events
        for request_id, prompt in ((kept, (1, 2)), (late, (7,)), (dropped, None)):
            tokens = [event.token for event in events if event.request_id == request_id]
            self.assertEqual(tokens, greedy(prompt, 3) if prompt else [])
