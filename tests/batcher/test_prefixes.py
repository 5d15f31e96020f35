"""A batcher with `copy_fn`: what it runs, waits for and forgets. And the drafts of its caller."""

import collections
import os
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode import Finish, Request
from jaxdecode.batcher import prefixes
from tests.batcher import cached_model
from tests.batcher.cached_model import VOCAB, greedy
from tests.batcher.test_properties import ENCODER

PROMPT = (3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4)
OTHER = (0, *PROMPT)


class Run:
    """Serves greedy requests, and checks each against the model's own continuation."""

    def __init__(self, model_fn=cached_model.model_fn, copy_fn=cached_model.copy_fn, **options):
        self.batcher = cached_model.make_batcher(model_fn, copy_fn=copy_fn, **options)
        self.prompts, self.tokens = {}, collections.defaultdict(list)
        self.ran, self.reused, self.slots, self.starts = collections.Counter(), {}, {}, {}
        self.steps = 0

    def submit(self, prompt, count=4, **options):
        request_id = self.batcher.submit(Request(prompt, count, temperature=0, **options))
        if "items" not in options:
            self.prompts[request_id] = tuple(prompt)
        return request_id

    def step(self, **options):
        report, self.steps = self.batcher.step(**options), self.steps + 1
        self.reused |= report.reused
        for work in report.work:
            self.ran[work.request_id] += work.text_tokens + work.item_tokens
            self.slots[work.request_id] = work.slot
            self.starts.setdefault(work.request_id, self.steps)
        for request_id, token, _ in report.events:
            if token >= 0 and request_id in self.prompts:
                (own := self.tokens[request_id]).append(token)
                assert own == greedy(self.prompts[request_id], len(own))
        return report

    def finish(self):
        while self.batcher.pending:
            self.step()

    def reuse_of(self, prompt, **options):
        request_id = self.submit(prompt, **options)
        self.finish()
        return self.reused.get(request_id, 0)


class SharingTest(parameterized.TestCase):
    def test_a_group_runs_its_prompt_once(self):
        run = Run()
        run.batcher.warmup()
        with cached_model.compilations() as compiled:
            ids = [run.submit(PROMPT) for _ in range(5)]
            run.finish()
        self.assertEqual([run.ran[i] for i in ids], [len(PROMPT), 1, 1, 1, 1])
        self.assertEqual(run.reused, dict.fromkeys(ids[1:], len(PROMPT) - 1))
        self.assertEmpty(compiled)

    @parameterized.parameters("attribute", "given", "set")
    def test_weights_that_are_edited_in_place_meet_no_old_prefix(self, where):
        given = jax.device_put(cached_model.random_params())
        run = Run(params=given)
        run.reuse_of(PROMPT)
        if where == "set":
            run.batcher.params = given = cached_model.random_params()
            with self.assertRaises(TypeError):  # Those on the device cannot be written to.
                run.batcher.params["by_token"][:] = 0
        params = run.batcher.params if where == "attribute" else given
        for seed in (1, 2):
            params.update(cached_model.random_params(seed))
            run.batcher.submit(Request(PROMPT, 4, temperature=0))
            reports = []
            while run.batcher.pending:
                reports.append(run.batcher.step())
            self.assertEqual([x.token for r in reports for x in r.events], greedy(PROMPT, 4, seed))
            self.assertFalse(any(report.reused for report in reports))
        params["by_token"] = np.zeros(3, np.float32)
        self.assertRaisesRegex(ValueError, r"params\['by_token'\] must be", run.batcher.step)

    def test_a_second_turn_takes_the_slot_as_it_is(self):
        run = Run()
        first = run.submit(PROMPT)
        run.finish()
        run.reuse_of(OTHER)
        with mock.patch.object(run.batcher._device, "copy", side_effect=AssertionError):
            second = run.submit([*PROMPT, *run.tokens[first], 1, 2])
            run.finish()
        self.assertEqual((run.ran[second], run.slots[second]), (3, run.slots[first]))

    @pytest.mark.ci
    def test_a_free_slot_keeps_its_past_for_the_model(self):
        def clearing(params, cache, batch):
            cache = jax.numpy.where(batch.past_lens[:, None] > 0, cache, 0)
            return cached_model.model_fn(params, cache, batch)

        run = Run(clearing)
        ended, cancelled = run.submit(PROMPT, 1), run.submit(OTHER, 20)
        while not run.tokens[cancelled]:
            run.step()
        run.batcher.cancel(cancelled)
        run.batcher.warmup()
        run.reuse_of([7, 7])
        self.assertEqual([run.reuse_of([*p, 0]) for p in (PROMPT, OTHER)], [20, 21])
        self.assertLen(run.tokens[ended], 1)

    def test_a_running_requests_output_is_shared_but_no_rejected_draft(self):
        run, right = Run(max_draft=3), greedy(PROMPT, 4)
        first = run.submit(PROMPT, 20)
        while not run.tokens[first]:
            run.step()
        wrong = (right[2] + 1) % VOCAB
        run.step(drafts={first: [right[1], wrong, 0]})
        self.assertEqual(run.reuse_of([*PROMPT, *right[:2], wrong, 0, 0]), len(PROMPT) + 2)

    def test_a_waiting_request_outlives_the_one_that_it_waits_for(self):
        run = Run()
        first, second = run.submit(PROMPT), run.submit(PROMPT)
        run.step()
        run.batcher.cancel(first)
        run.finish()
        self.assertEqual((run.reused[second], len(run.tokens[second])), (8, 4))

    def test_it_neither_holds_up_later_requests_nor_is_starved_by_them(self):
        run = Run()
        _, waiting, *later = (run.submit(p, 20) for p in (PROMPT, PROMPT, [0], [1], [2]))
        run.finish()
        self.assertEqual([run.starts[i] for i in (later[0], waiting)], [1, 4])
        self.assertGreater(run.starts[later[1]], 20)

    def test_a_request_never_waits_for_anothers_decode(self):
        run = Run()
        run.submit(PROMPT[:3], 40)
        follower = run.submit([*PROMPT[:3], *greedy(PROMPT[:3], 30)])
        run.finish()
        self.assertEqual(run.starts[follower], 2)

    def test_a_newcomer_leaves_the_slots_of_second_turns(self):
        run, chats = Run(), [[i, *PROMPT] for i in range(3)]
        for chat in chats:
            run.reuse_of(chat)
        _, *turns = (run.submit(p) for p in ([9, 9], [*chats[0], 0], [*chats[1], 0]))
        run.finish()
        self.assertGreater(min(run.reused[turn] for turn in turns), len(PROMPT))

    def test_a_late_warmup_copies_nothing(self):
        run = Run(copy_fn=lambda cache, source, target, _: cache.at[target].set(0))
        run.reuse_of(PROMPT)
        run.batcher.warmup()
        self.assertEqual(run.reuse_of(PROMPT), len(PROMPT) - 1)

    @pytest.mark.ci
    def test_salts_and_pictures(self):
        run = Run(encoder=ENCODER)
        for salt, expected in ((("a", 1), 0), (np.int64(7), 0), (None, 0), (("a", 1), 19)):
            self.assertEqual(run.reuse_of(PROMPT, cache_salt=salt), expected)
        with self.assertRaisesRegex(TypeError, "cache_salt must be hashable"):
            run.submit(PROMPT, cache_salt=[1])
        prompt = [7, 7, 7, VOCAB, VOCAB, 1, 2]
        reuses = [run.reuse_of(prompt, items=[(2, np.int32([n, n]))]) for n in (1, 2)]
        self.assertEqual(reuses, [0, 3])

    @parameterized.parameters("params", "cache")
    def test_new_arrays_forget_every_prefix(self, name):
        run = Run()
        run.reuse_of(OTHER)
        run.submit(PROMPT, 9)
        run.step()
        setattr(run.batcher, name, getattr(run.batcher, name))
        run.finish()
        self.assertEqual([run.reuse_of(p) for p in (PROMPT, OTHER, PROMPT)], [0, 0, 19])

    def test_nothing_is_held_after_an_error(self):
        run = Run()
        failed = run.submit(PROMPT)
        run.step(bitmasks={failed: [0]})
        run.finish()
        self.assertEqual(run.reuse_of(PROMPT), 0)

    def test_a_copy_fn_that_fails_is_a_failure_of_the_model(self):
        def fails(cache, *places):
            def raises(cache):
                raise OSError("the copy fell over")

            return jax.pure_callback(raises, jax.typeof(cache), cache)

        run = Run(copy_fn=fails)
        first, second = run.submit(PROMPT, 9), run.submit(PROMPT)
        reports = [run.step() for _ in range(4)]
        self.assertIn("the copy fell over", str(reports[-1].error))
        ended = [row for row, _, finish in reports[-1].events if finish == Finish.ERROR]
        run.batcher.cache = cached_model.new_cache(3)
        run.finish()
        self.assertIn(first, ended)
        self.assertLen(run.tokens[second], 0 if second in ended else 4)

    @parameterized.parameters(
        (lambda cache, *_: [cache], "copy_fn's result must be a pytree like the cache"),
        (lambda cache, *_: cache[0], r"copy_fn's result must be int32\[3, 48\]"),
        (3, "copy_fn must be a function"),
    )
    def test_a_wrong_copy_fn(self, copy_fn, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            Run(copy_fn=copy_fn)


class PrefixesTest(absltest.TestCase):
    def test_find_matches_a_search_of_every_slot(self):
        rng, table, held = np.random.default_rng(0), prefixes.Prefixes(9, 200), {}

        def tokens():
            return np.int32(rng.random(rng.integers(200)) < 0.015)

        for _ in range(300):
            slot, own, salt = int(rng.integers(9)), tokens(), int(rng.integers(2))
            cut, length = sorted(rng.integers(len(own) + 1, size=2))
            table.start(slot, prefixes.Prompt(own[:cut], salt, False), 0, slot)
            table.drew(np.full(len(own) - cut, slot), np.arange(len(own) - cut), own[cut:])
            table.ran(np.array([slot]), length)
            held[slot], query = (own[:length].tolist(), salt), tokens()
            common = {
                slot: len(os.path.commonprefix([ids, query.tolist()]))  # noqa: RUF071
                for slot, (ids, its_salt) in held.items()
                if its_salt == salt
            }
            match = table.find(query, salt)
            self.assertEqual(match.length, max(common.values()))
            if match.length:
                self.assertCountEqual(
                    match.holders, [s for s in common if common[s] == match.length]
                )

    def test_what_an_earlier_request_left_neither_adds_to_a_match_nor_hides_it(self):
        table, talk = prefixes.Prefixes(1, 200), np.arange(150, dtype=np.int32)
        for length in (150, 70):
            table.start(0, prefixes.Prompt(talk[:length], None, False), length, 0)
        self.assertEqual(table.find(talk, None).length, 70)

    def test_a_long_conversation_is_not_thrown_away_for_a_template(self):
        table, talk = prefixes.Prefixes(2, 200), np.arange(150, dtype=np.int32)
        table.start(0, prefixes.Prompt(talk, None, False), 150, 0)
        for shared, free, expected in ((20, [0, 1], 1), (20, [0], 0), (120, [0, 1], 0)):
            match = table.find(talk[:shared], None)
            self.assertEqual(table.place(talk[:shared], match, free), (expected, 0, shared))

    def test_among_conversations_with_one_template_the_stalest_goes(self):
        table = prefixes.Prefixes(3, 200)
        for slot, length in enumerate((190, 100, 150)):
            table.start(
                slot, prefixes.Prompt(np.zeros(length, np.int32), None, False), length, slot
            )
        template = np.zeros(5, np.int32)
        self.assertEqual(table.place(template, table.find(template, None), [0, 1, 2]), (0, 0, 5))


@pytest.mark.ci
class CallersDraftsTest(parameterized.TestCase):
    def started(self, **options):
        run = Run(max_draft=3, token_budget=16, **options)
        run.batcher.warmup()
        request_id = run.submit(PROMPT[:3], 20)
        run.step()
        return run, request_id

    def test_it_runs_whatever_the_trust_and_for_one_step(self):
        (run, request_id), right = self.started(), greedy(PROMPT[:3], 20)
        with cached_model.compilations() as compiled:
            for _ in range(3):
                wrong = (right[len(run.tokens[request_id])] + 1) % VOCAB
                self.assertEqual(run.step(drafts={request_id: [wrong, -1]}).drafts[0][2:], (1, 0))
            report = run.step(drafts={request_id: np.int32(right[4:])})
            self.assertEqual(report.drafts[0][2:], (3, 3))
            self.assertEmpty(run.step(drafts={request_id: []}).drafts)
            run.batcher.draft_keys(request_id)
        self.assertEmpty(compiled)

    def test_one_that_cannot_run_is_ignored(self):
        run, masked = self.started()
        ended, prefilling = run.submit([0]), run.submit([1, 2])
        run.batcher.cancel(ended)
        drafts = {request_id: [1, 2] for request_id in (masked, ended, prefilling)}
        self.assertEmpty(run.step(drafts=drafts, bitmasks={masked: [-1]}).drafts)

    @parameterized.parameters(
        ({0: [VOCAB]}, r"drafts\[0\] must be from -1 to 9"),
        ({0: [-1, 2]}, r"drafts\[0\] must be padded only at its end"),
        ({0: [1.5]}, r"drafts\[0\] must be of an integer dtype"),
        ({0: "ab"}, r"drafts\[0\] must be an array"),
        ({0: [[1]]}, r"drafts\[0\] must be of shape"),
        ({5: [1]}, "a key of drafts must be an id that submit has returned"),
        ([[1]], "drafts must be a mapping"),
    )
    def test_a_bad_one_changes_nothing(self, drafts, message):
        run, request_id = self.started()
        with self.assertRaisesRegex((TypeError, ValueError), message):
            run.step(drafts=drafts, bitmasks={request_id: [0]})
        run.finish()
        self.assertLen(run.tokens[request_id], 20)

    def test_the_model_itself_drafts_perfectly_with_the_requests_keys(self):
        batcher, params = cached_model.make_batcher(max_draft=3), cached_model.random_params()
        text, settings = list(PROMPT[:3]), {"temperature": 3.0, "top_p": 0.9}
        request_id = batcher.submit(Request(text, 13, seed=4, **settings))
        text += [event.token for event in batcher.step().events]
        for _ in range(3):
            start = len(text)
            for key in batcher.draft_keys(request_id):
                history = np.int32([text + [0] * (cached_model.MAX_LEN - len(text))])
                logits = cached_model.logits_after(params, history, np.int32([len(text)]))[0]
                text.append(int(jaxdecode.sample(key, logits, **settings)))
            report = batcher.step(drafts={request_id: text[start:]})
            self.assertEqual(report.drafts[0].accepted, 3)
            text.append(report.events[-1].token)
        with self.assertRaisesRegex(ValueError, "request_id must be that of a pending request"):
            batcher.draft_keys(request_id)


if __name__ == "__main__":
    absltest.main()
