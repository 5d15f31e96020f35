"""A request's rules give it the same tokens in every loop, whatever its neighbours have."""

import dataclasses

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jaxdecode
from jaxdecode import Finish, Request, Rule
from jaxdecode.rules import Epsilon, Eta, SequenceBias, StopLoops, TopNSigma, TypicalP, Xtc
from tests.batcher import cached_model
from tests.batcher.cached_model import MAX_LEN, VOCAB, greedy, make_batcher
from tests.batcher.test_batcher import drain
from tests.loops import table_model
from tests.rules.own import At, Before, Echo, Never, Noisy, Parity, Scaled, Until
from tests.util import make_mesh

ROWS, STEPS, PROMPT = 12, 10, (1, 2, 3)


def random_rules(rng, share):
    """One of each class, or None in its place."""

    def ids(most):
        return rng.integers(VOCAB, size=rng.integers(1, most + 1)).tolist()

    rules = [
        Never(ids(3)),
        SequenceBias([ids(3), ids(2)], rng.normal(size=2).tolist()),
        Noisy(rng.uniform()),
        Echo(rng.normal()),
        At(rng.integers(STEPS), rng.integers(VOCAB)),
        TopNSigma(rng.uniform(1, 4)),
        Xtc(0.5, 0.1),
        TypicalP(rng.uniform(0.5, 1)),
        Eta(0.05),
        StopLoops(2, 2),
        Until(rng.integers(VOCAB)),
    ]
    return [rule if rng.random() < share else None for rule in rules]


ROOM = random_rules(np.random.default_rng(0), 1)
ROOM[:2] = Never([0] * 4), SequenceBias([[0] * 3] * 3, [0] * 3)


def random_requests(seed):
    rng, requests = np.random.default_rng(seed), []
    for row in range(ROWS):
        prompt = [*range(VOCAB), *rng.integers(VOCAB, size=rng.integers(3)).tolist()]
        options = {
            "temperature": float(rng.choice([0, 0.8, 1.5])),
            "top_k": int(rng.choice([0, 5])),
            "top_p": float(rng.choice([1, 0.9])),
            "repetition": float(rng.choice([1, 1.2])),
            "min_new_tokens": int(rng.choice([0, 0, 4])),
            "rules": random_rules(rng, rng.choice([0, 0.2, 0.5])),
        }
        requests.append(Request(prompt, STEPS, seed=ROWS * seed + row, **options))
    return requests


def generated(requests, stacked=True, **more):
    names = "temperature", "top_k", "top_p", "repetition", "min_new_tokens"
    options = {name: np.array([getattr(x, name) for x in requests]) for name in names}
    rules = requests[0].rules
    if stacked:  # Without a last row that has them all, each seed would have a program of its own.
        rules = [
            Rule.stack([*own, room])
            for room, *own in zip(ROOM, *(x.rules for x in requests), strict=True)
        ]
        rules = jax.tree.map(lambda x: x[:-1], rules)
    keys = jax.vmap(jax.random.key)(np.array([x.seed for x in requests]))
    prompts = [x.prompt for x in requests]
    return cached_model.generate(
        keys, prompts, max_new_tokens=STEPS, rules=rules, **options, **more
    )


def outcomes(result):
    rows = zip(result.tokens.tolist(), result.lengths, result.finish, strict=True)
    return [(tokens[:length], Finish(finish)) for tokens, length, finish in rows]


class BatcherTest(parameterized.TestCase):
    @pytest.mark.ci
    def test_random_rules_give_the_tokens_of_generate(self):
        options = {"max_draft": 2, "copy_fn": cached_model.copy_fn, "decode_shape": False}
        batcher, accepted, reused, finishes = (
            make_batcher(rules=ROOM, token_budget=16, **options),
            0,
            0,
            set(),
        )
        for seed in range(12):
            requests, reports = random_requests(seed), []
            ids = [batcher.submit(request) for request in requests]
            while batcher.pending:
                reports.append(batcher.step())
            served, expected = (
                drain(batcher, reports),
                outcomes(generated(requests, max_kept=VOCAB)),
            )
            self.assertEqual([served[i] for i in ids], expected)
            accepted += sum(work.accepted for report in reports for work in report.drafts)
            reused += sum(len(report.reused) for report in reports)
            finishes |= {finish for _, finish in expected}
        self.assertGreater(min(accepted, reused), 50)
        self.assertEqual(finishes, {Finish.STOP, Finish.LENGTH})

    @pytest.mark.ci
    def test_a_stack_gives_a_row_what_its_own_rules_would(self):
        requests = random_requests(1)
        keyed = [x for x in requests if x.rules[6] and x.temperature and any(x.rules[:6])][:2]
        self.assertNotEmpty(keyed)
        together = outcomes(generated(requests, max_kept=VOCAB))
        for request in keyed:
            alone = outcomes(generated([request], stacked=False))
            self.assertEqual(alone, [together[request.seed - ROWS]])

    @pytest.mark.ci
    def test_a_rollout_replays(self):
        """Of the rules that only take tokens away, since a trainer has the model's logits."""
        cuts = (Never, At, TopNSigma, Xtc, TypicalP, Eta)
        requests = [
            dataclasses.replace(
                x, repetition=1.0, rules=[r if isinstance(r, cuts) else None for r in x.rules]
            )
            for x in random_requests(2)
        ]
        result, params = generated(requests, max_kept=VOCAB), cached_model.random_params()
        for row, request in enumerate(requests):
            text = np.zeros((STEPS, MAX_LEN), np.int32)
            text[:, : len(request.prompt) + STEPS] = [*request.prompt, *result.tokens[row]]
            logits = cached_model.logits_after(
                jax.device_put(params), text, len(request.prompt) + np.arange(STEPS)
            )
            options = {"kept": result.kept[row], "temperature": np.float32(request.temperature)}
            replayed = jaxdecode.logprobs(logits, result.tokens[row], **options)
            assert_allclose(replayed, result.logprobs[row], atol=1e-6)

    def test_a_step_runs_only_the_rules_that_it_needs(self):
        class Watched(Rule):
            def bans(self, history):
                jax.debug.callback(lambda: calls.append(None))
                return [4]

        calls, batcher = [], make_batcher(rules=[Watched()], decode_shape=False)
        for options in ({}, {"min_new_tokens": 1}, {"rules": [Watched()]}):
            self.assertEmpty(calls)
            batcher.submit(Request(PROMPT, 1, temperature=0, **options))
            token = batcher.step().events[0].token
            self.assertEqual(token == greedy(PROMPT, 1)[0] == 4, "rules" not in options)
        self.assertNotEmpty(calls)

    @parameterized.parameters(
        ([Epsilon(0.1)], r"of the classes in .* \[Never, Echo, At\]; got Epsilon"),
        ([Echo(1.0), Never([1])], "in the order of .* got Never out of order"),
        ([Never([1]), Never([2])], "each at most as often"),
        ([Never([1, 2, 3])], r"Never.ids must be no larger than the batcher's, \(2,\)"),
        ([Echo(1.0, 5)], "Echo.count must be 3"),
        ([Echo([1.0, 2.0])], r"Echo.amount must be of shape \(\)"),
        ([At(0.5, 1)], "At.step must be values of int32"),
        ([Rule.stack([Echo(1.0)])], "must be one row's rule"),
    )
    def test_a_rule_without_room_changes_nothing(self, rules, message):
        batcher = make_batcher(rules=[Never([0, 0]), Echo(0.0), At(0, 0)])
        with self.assertRaisesRegex(ValueError, f"Batcher.submit: .*{message}"):
            batcher.submit(Request(PROMPT, 1, rules=rules))
        self.assertEqual(batcher.submit(Request(PROMPT, 1, rules=[Never([]), Echo(1)])), 0)

    def test_a_faulty_rule_is_refused_when_the_batcher_is_built(self):
        with self.assertRaisesRegex(ValueError, r"Until.stops: its result must be of shape \[\]"):
            make_batcher(rules=[Until([1, 2])])

    @pytest.mark.ci
    def test_a_padded_head_and_a_row_that_fails(self):
        def head_fn(params, hidden):
            return jax.numpy.pad(hidden, ((0, 0), (0, 6)), constant_values=50.0)

        room = [At(0, 0), Scaled(1.0), Parity(0)]
        batcher = make_batcher(head_fn=head_fn, rules=room, decode_shape=False, max_kept=3)
        for rules in ([At(1, VOCAB)], [Scaled(np.nan)], [Scaled(2.0), Parity(1)], []):
            batcher.submit(Request(PROMPT, 4, temperature=0, rules=rules))
        served, tokens = drain(batcher), greedy(PROMPT, 4)
        self.assertEqual([finish for _, finish in served.values()].count(Finish.ERROR), 2)
        self.assertEqual([served[2], served[3]], [(tokens, Finish.LENGTH)] * 2)


class LoopTest(parameterized.TestCase):
    MODEL = table_model.step_fn, *table_model.prefill(table_model.random_tables(0, 4, VOCAB, STEPS))
    OPTIONS = {"max_new_tokens": 6, "eos_ids": 0}  # noqa: RUF012

    def test_a_stop_is_held_like_a_stop_sequence(self):
        options = self.OPTIONS | {
            "eos_ids": (),
            "forced_tokens": [3, 3, 3, 3],
            "min_new_tokens": [0, 1, 2, 5],
        }
        *_, got = jaxdecode.stream(jax.random.key(0), *self.MODEL, rules=[Until(3)], **options)
        expected = jaxdecode.generate(jax.random.key(0), *self.MODEL, stop=[[3]], **options)
        self.assertEqual(outcomes(got), outcomes(expected))
        self.assertEqual(got.lengths[:3].tolist(), [1, 2, 3])

    def test_beams_take_a_rule_as_they_take_a_keyword_or_a_processor(self):
        def halved(state, logprobs, tokens, lengths):
            return logprobs / 2, state

        rules = [
            Rule.stack([Never([1, 2]), None, Never([3]), None]),
            Before([4], 1.0),
            At(1, 5),
            Scaled(0.5),
        ]
        keywords = {"bad_words": [[[1], [2]], [], [[3]], []], "bias_ids": [4], "bias": 1.0}
        keywords |= {"forced_tokens": [-1, 5], "processor": halved}
        got, expected = (
            jaxdecode.beam_search(*self.MODEL, num_beams=3, **self.OPTIONS, **own)
            for own in ({"rules": rules}, keywords)
        )
        assert_array_equal(got.tokens, expected.tokens)
        assert_allclose(got.scores, expected.scores, rtol=1e-6)

    @parameterized.parameters((Parity(0), "without `keeps`"), (Until(0), "without `stops`"))
    def test_beams_refuse_what_needs_a_draw(self, rule, message):
        with self.assertRaisesRegex(ValueError, f"beam_search: .*{message}"):
            jaxdecode.beam_search(*self.MODEL, num_beams=2, rules=[rule], **self.OPTIONS)

    @pytest.mark.ci
    def test_on_a_mesh(self):
        def run(step_fn, *arrays):
            options = {"rules": [Rule.stack([x, None, x, x]) for x in ROOM], "top_k": [0, 3, 3, 0]}
            return jaxdecode.generate(
                jax.random.key(0), step_fn, *arrays, **self.OPTIONS, **options
            )

        expected = run(*self.MODEL)
        with jax.set_mesh(make_mesh((2,), ("x",))):
            got = run(self.MODEL[0], *jax.device_put(jax.device_get(self.MODEL[1:]), P("x")))
        assert_array_equal(got.tokens, expected.tokens)
