"""Tests of schedule_step."""

import functools
import itertools

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxdecode
from tests.oracles import scheduling as oracle
from tests.oracles.scheduling import Slot
from tests.util import make_mesh

pytestmark = pytest.mark.quick

SLOTS, ITEMS = 6, 3


def as_arrays(slots):
    slots = [*slots, *[Slot()] * (SLOTS - len(slots))]
    items = np.array([[*slot.items, *[(0, 0)] * (ITEMS - len(slot.items))] for slot in slots])
    columns = np.array([(s.prompt_len, s.past_len, s.arrival, s.waited) for s in slots]).T
    return (*columns, items[..., 0], items[..., 1])


def plan_for(slots, token_budget=4, **options):
    plan = jaxdecode.schedule_step(*as_arrays(slots), token_budget=token_budget, **options)
    return jax.device_get(plan)


def advance(slots, plan):
    for slot, tokens, waited in zip(slots, plan.seq_lens, plan.waited, strict=False):
        slot.past_len += int(tokens)
        slot.waited = int(waited)


def run(slots, steps, **options):
    """Each step's tokens by slot."""
    history = []
    for _ in range(steps):
        plan = plan_for(slots, **options)
        history.append(plan.seq_lens[: len(slots)].tolist())
        advance(slots, plan)
    return history


class ScheduleStepTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"budget": 4, "policy": "shrink"},  # Fewer tokens than slots.
            {"budget": 11, "policy": "shrink"},
            {"budget": 4, "policy": "split"},
        ],
        item_budget=[1, 3],
    )
    def test_serving_random_requests(self, budget, policy, item_budget):
        rng = np.random.default_rng(item_budget)
        longest_item = budget if policy == "shrink" else 2 * budget
        queue = [Slot(*oracle.random_prompt(rng, ITEMS, longest_item), n) for n in range(40)]
        requests, new_tokens = list(queue), rng.integers(1, 20, 40)
        slots = [Slot() for _ in range(SLOTS)]
        ran, began, drawn = ([[] for _ in queue] for _ in range(3))

        for step in itertools.count():
            for i in rng.permutation(SLOTS):
                if queue and not slots[i].prompt_len and rng.random() < 0.7:
                    slots[i] = queue.pop(0)
            if not queue and not any(slot.prompt_len for slot in slots):
                break
            self.assertLess(step, 2000)
            plan = plan_for(slots, budget, item_budget=item_budget, policy=policy)
            expected = oracle.schedule_step(slots, budget, item_budget, policy)
            self.assertEqual(plan.seq_lens.tolist(), expected)
            self.assertLessEqual(plan.seq_lens.sum(), budget)
            self.assertLessEqual(plan.new_items.sum(), item_budget)
            owners = np.repeat(np.arange(SLOTS), expected).tolist()
            self.assertEqual(plan.slots.tolist(), owners + [-1] * (budget - len(owners)))
            self.assertFalse(plan.positions[len(owners) :].any())

            advance(slots, plan)
            for i, slot in enumerate(slots):
                if not slot.prompt_len:
                    continue
                positions = plan.positions[plan.slots == i].tolist()
                ran[slot.arrival] += positions
                for index in np.flatnonzero(plan.new_items[i]):
                    self.assertIn(slot.items[index][0], positions)
                    began[slot.arrival].append(index)
                if policy == "shrink":
                    self.assertFalse(oracle.is_inside(slot.items, slot.past_len))
                if plan.samples[i]:
                    drawn[slot.arrival].append(slot.past_len - slot.prompt_len)
                if len(drawn[slot.arrival]) == new_tokens[slot.arrival]:
                    slots[i] = Slot()

        for n, request in enumerate(requests):
            self.assertEqual(ran[n], list(range(request.prompt_len + new_tokens[n] - 1)))
            self.assertEqual(began[n], list(range(len(request.items))))
            self.assertEqual(drawn[n], list(range(new_tokens[n])))

    def test_a_lone_prompt_is_cut_as_by_split_fuse(self):
        chunks = jaxdecode.split_fuse(9, [3], [4], budget=4, max_chunks=3)
        self.assertEqual(run([Slot(9, ((3, 4),))], 3), chunks.lens[:, None].tolist())

    def test_all_slots_idle(self):
        plan = plan_for([Slot(past_len=5, items=((2, 9),))])
        self.assertEqual(plan.slots.tolist(), [-1] * 4)
        self.assertFalse(plan.seq_lens.any() or plan.samples.any() or plan.new_items.any())
        self.assertTrue(plan.ok.all())

    def test_only_the_last_chunk_of_a_prompt_samples(self):
        # Both run one token. It is the last of the first prompt, but not of the second.
        slots = [Slot(5, past_len=4), Slot(5, ((1, 4),), arrival=1)]
        plan = plan_for(slots)
        self.assertEqual(plan.seq_lens[:2].tolist(), [1, 1])
        self.assertEqual(plan.samples[:2].tolist(), [True, False])

    def test_a_last_chunk_of_one_token_is_still_a_prefill(self):
        slots = [Slot(9), Slot(5, past_len=4, arrival=1)]
        self.assertEqual(run(slots, 3), [[4, 0], [4, 0], [1, 1]])

    def test_an_item_that_needs_the_whole_budget_takes_turns_with_decodes(self):
        slots = [Slot(1, past_len=1), Slot(1, past_len=1), Slot(8, ((0, 4), (4, 4)), arrival=1)]
        self.assertEqual(run(slots, 5), [[1, 1, 0], [0, 0, 4], [1, 1, 0], [0, 0, 4], [1, 1, 1]])

    def test_later_prefills_use_the_room_that_an_item_cannot(self):
        slots = [Slot(1, past_len=1), Slot(4, ((0, 4),), arrival=1), Slot(9, arrival=2)]
        self.assertEqual(run(slots, 2), [[1, 0, 3], [0, 4, 0]])

    @parameterized.parameters("decodes", "prefill")
    def test_endless_arrivals_starve_nobody(self, victim):
        slots = [Slot(1, past_len=1) for _ in range(SLOTS)]
        if victim == "prefill":
            slots[-1] = Slot(12, ((0, 4), (4, 4), (8, 4)))
        newcomers = range(3) if victim == "decodes" else range(4, 5)
        for step in range(1, 100):
            for i in newcomers:
                if slots[i].past_len >= slots[i].prompt_len:
                    slots[i] = Slot(4, ((0, 4),), arrival=step)
            advance(slots, plan_for(slots))
            watched = [slot.waited for i, slot in enumerate(slots) if i not in newcomers]
            self.assertLessEqual(max(watched), SLOTS)

    @parameterized.named_parameters(
        ("item_over_the_budget", Slot(9, ((1, 6),))),
        ("overlap", Slot(9, ((1, 3), (3, 2)))),
        ("item_past_the_end", Slot(9, ((8, 2),))),
        ("negative_prompt", Slot(-1)),
        ("negative_past", Slot(9, past_len=-1)),
        ("negative_wait", Slot(1, past_len=1, waited=-1)),
    )
    def test_bad_data_spoils_its_own_slot(self, bad):
        arrays = jax.device_put(as_arrays([bad, Slot(9, arrival=1)]))
        plan = jaxdecode.schedule_step(*arrays, token_budget=4)
        self.assertEqual(plan.ok[:2].tolist(), [False, True])
        self.assertEqual(plan.slots.tolist(), [1] * 4)

    @parameterized.parameters(
        ({"token_budget": 0}, ValueError, "schedule_step: token_budget must be at least 1"),
        ({"item_budget": 0}, ValueError, "item_budget must be at least 1"),
        ({"policy": "extend"}, ValueError, "policy must be one of 'shrink', 'split'"),
        ({"past_lens": [0, 0]}, ValueError, "past_lens must be of shape .* S = 1"),
        ({"item_lens": [[1]]}, TypeError, "must be given together"),
        ({"prompt_lens": []}, ValueError, "at least one slot"),
    )
    def test_bad_arguments(self, change, error, message):
        good = {"prompt_lens": [3], "past_lens": [0], "arrival": [0], "waited": [0]}
        with self.assertRaisesRegex(error, message):
            jaxdecode.schedule_step(**good | {"token_budget": 4} | change)

    @parameterized.parameters("vmap", "x64", "shard_map", "sharded")
    def test_transforms(self, transform):
        states = [[Slot(2, past_len=5), Slot(9, ((2, 4),), 1)], [Slot(3, arrival=2), Slot(2)]]
        arrays = [np.stack(x) for x in zip(*map(as_arrays, states), strict=True)]
        schedule = functools.partial(jaxdecode.schedule_step, token_budget=4)
        if transform == "vmap":
            got = jax.jit(jax.vmap(schedule))(*arrays)
        elif transform == "x64":
            with jax.enable_x64():
                got = schedule(*arrays)
        else:
            with jax.set_mesh(make_mesh((2,), ("x",), (AxisType.Explicit,))):
                if transform == "shard_map":
                    schedule = jax.shard_map(schedule, out_specs=P("x"))
                got = jax.jit(schedule)(*jax.device_put(arrays, P("x")))
        for actual, *expected in zip(got, *map(plan_for, states), strict=True):
            np.testing.assert_array_equal(actual, np.stack(expected), strict=True)
