"""Whatever happens around a request in a batcher, it gets what `generate` gives it alone."""

import collections
import dataclasses
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_allclose, assert_array_equal

from jaxdecode import Finish, Request
from tests.loops import cached_model
from tests.loops.cached_model import VOCAB
from tests.oracles.constraints import unpadded
from tests.util import FULL

COUNT, STEPS, EOS = 48, 20, 0
REPORT = {"top_n": 2, "max_kept": 4}


@dataclasses.dataclass
class Case:
    """Random requests, as the columns that `generate` takes."""

    keys: jax.Array
    prompts: list
    columns: dict
    masked: np.ndarray  # [COUNT, STEPS], the token that a bitmask bans at each step, or -1.

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)

        def choice(*values):
            return rng.choice(values, COUNT)

        def ids(share, *shape):
            """Most requests have none, so that some steps run with no constraints at all."""
            used = (rng.random(COUNT) < 0.15).reshape(-1, *[1] * len(shape))
            shape = (COUNT, *shape)
            return np.where(used & (rng.random(shape) < share), rng.integers(VOCAB, size=shape), -1)

        # Counting, as the model tends to. Most show it every token, and so draft well.
        lengths = choice(1, 2, 5, *range(VOCAB + 1, 2 * VOCAB + 4))
        prompts = [(rng.integers(VOCAB) + np.arange(n)) % VOCAB for n in lengths]
        stop = (rng.integers(VOCAB, size=(COUNT, 1, 1)) + np.arange(3)) % VOCAB
        columns = {
            "token_limits": np.minimum(rng.integers(1, 2 * STEPS, COUNT), STEPS),
            "temperature": choice(0, 0, 0, 0.4, 0.6, 1.2),
            "top_k": choice(0, 3),
            "top_p": choice(1, 0.9),
            "min_p": choice(0, 0.05),
            "repetition": choice(1, 1.2),
            "frequency": choice(0, 0.3),
            "presence": choice(0, -0.4),
            "eos_ids": choice(-1, EOS)[:, None],
            "stop": np.where(choice(0, 0, 1)[:, None, None], stop, -1),
            "min_new_tokens": choice(0, 0, 0, 0, 9),
            "bias_ids": ids(1, 1),
            "bias": choice(-np.inf, -1.0, 2.0)[:, None],
            "no_repeat_ngram": choice(*[0] * 8, 1, 4),
            "bad_words": ids(0.8, 3, 3),
            "forced_tokens": ids(0.2, STEPS),
            "banned_tokens": ids(0.5, STEPS, 1),
            "thinking_limit": choice(*[-1] * 7, 6),
            "thinking_end": rng.integers(VOCAB, size=COUNT),
            "dry_multiplier": choice(*[0] * 5, 0.01, 0.8),
            "dry_allowed": choice(1, 3),
            "dry_breakers": ids(1, 1),
        }
        # `generate` gets the masks as bans, which a forced token overrides and a grammar does not.
        masked = ids(0.5, STEPS)
        forced = (masked == columns["forced_tokens"]) | (masked == columns["thinking_end"][:, None])
        keys = jax.random.split(jax.random.key(seed), COUNT)
        return cls(keys, prompts, columns, np.where(forced, -1, masked))

    def generated(self, report):
        banned = np.concatenate([self.columns["banned_tokens"], self.masked[..., None]], axis=-1)
        options = self.columns | {"banned_tokens": banned, "report": report} | REPORT
        return cached_model.generate(self.keys, self.prompts, max_new_tokens=STEPS, **options)

    def request(self, row):
        own = {name: column[row].tolist() for name, column in self.columns.items()}
        own["bias"] = dict(zip(unpadded(own.pop("bias_ids")), own["bias"], strict=False))
        return Request(self.prompts[row], own.pop("token_limits"), seed=self.keys[row], **own)

    def bitmask(self, row, step):
        """A request with any masks gets one at every step, as it would from a grammar."""
        if (self.masked[row] >= 0).any():
            return cached_model.words(set(range(VOCAB)) - {self.masked[row, step]})
        return None


class Server:
    """Submits, cancels and breaks things at random. A request's id is its row."""

    def __init__(self, batcher, case, seed):
        self.batcher, self.case, self.rng = batcher, case, np.random.default_rng(seed)
        self.steps = collections.defaultdict(list)  # Of `(token, logprobs)`.
        self.finishes = collections.defaultdict(list)
        self.cancelled, self.failed, self.reports = set(), set(), []
        self.submitted, self.rate = 0, (0.3, 0.08)[seed % 2]  # A queue, or budget to spare.

    def run(self):
        while self.submitted < COUNT or self.batcher.pending:
            for _ in range(min(self.rng.poisson(self.rate), COUNT - self.submitted)):
                self.submitted = self.batcher.submit(self.case.request(self.submitted)) + 1
            if self.rng.random() < 0.02 and self.open():
                self.cancelled.add(row := int(self.rng.choice(self.open())))
                assert self.batcher.cancel(row)
            self.record(self.step())

    def open(self):
        return sorted(set(range(self.submitted)) - self.cancelled - self.finishes.keys())

    def step(self):
        masks = {row: self.case.bitmask(row, len(self.steps[row])) for row in self.open()}
        masks = {row: words for row, words in masks.items() if words is not None}
        if self.rng.random() < 0.015:
            cached_model.faults[:] = [OSError("the model fell over")]
        elif self.rng.random() < 0.05:  # Ctrl-C, as the host waits for the device.
            with mock.patch.object(jax, "device_get", side_effect=KeyboardInterrupt):
                try:
                    return self.batcher.step(bitmasks=masks)
                except KeyboardInterrupt:
                    pass
        return self.batcher.step(bitmasks=masks)

    def record(self, report):
        self.reports.append(report)
        for (row, token, finish), logprobs in zip(report.events, report.logprobs, strict=True):
            assert row not in self.finishes and row not in self.cancelled
            if token >= 0:
                self.steps[row].append((token, logprobs))
            if finish is not None:
                self.finishes[row].append(finish)
        if report.error is not None:
            self.failed |= {event.request_id for event in report.events}
            self.batcher.cache = cached_model.new_cache(len(self.batcher.cache))


class BatcherPropertiesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("no_drafts", "filtered", {}),
        ("three_shapes", "filtered", {"max_draft": 3, "token_budget": 16}),
        ("drafts_share_a_small_budget", "raw", {"max_draft": 4, "token_budget": 5}),
        ("more_slots_than_budget", "filtered", {"max_draft": 1, "max_slots": 6, "token_budget": 4}),
    )
    def test_each_request_gets_what_it_gets_alone(self, report, sizes):
        self.addCleanup(cached_model.faults.clear)
        seen = collections.Counter()
        for seed in range(12 if FULL else 4):
            case, model_fn = Case.random(seed), cached_model.fallible_model_fn
            batcher = cached_model.make_batcher(model_fn, report=report, **REPORT, **sizes)
            server, expected = Server(batcher, case, seed), case.generated(report)
            server.run()
            for row in range(COUNT):
                self.check_request(server, expected, row)
            self.check_work(server.reports, sizes.get("token_budget", 8))
            seen += self.what_happened(server)

        kinds = {"cancelled", "failed", *(finish.name for finish in Finish if finish)}
        if "max_draft" in sizes:
            kinds |= {"accepted", "rejected", "EOS in a draft", "STOP in a draft"}
        self.assertContainsSubset(kinds, seen)

    def check_request(self, server, expected, row):
        steps, length = server.steps[row], expected.lengths[row]
        if row in server.cancelled or row in server.failed:
            self.assertLessEqual(len(steps), length)
            self.assertEqual(server.finishes[row], [Finish.ERROR] * (row in server.failed))
        else:
            self.assertEqual((len(steps), server.finishes[row]), (length, [expected.finish[row]]))
        for step, (token, got) in enumerate(steps):
            at = row, step
            self.assertEqual(token, expected.tokens[at])
            self.assertEqual(got.kept_count, expected.kept_count[at])
            assert_array_equal(got.kept, expected.kept[at])
            assert_array_equal(got.top_tokens, expected.top_tokens[at])
            assert_allclose(got.logprob, expected.logprobs[at], atol=1e-5)
            assert_allclose(got.top_logprobs, expected.top_logprobs[at], atol=1e-5)

    def check_work(self, reports, budget):
        for report in reports:
            self.assertLessEqual(sum(sum(work[2:]) for work in report.work), budget)
            events = collections.Counter(event.request_id for event in report.events)
            decoded = {work.request_id: work.decode_tokens for work in report.work}
            for row, _, drafted, accepted in report.drafts:
                self.assertEqual((decoded[row], events[row]), (drafted + 1, accepted + 1))

    def what_happened(self, server):
        seen = collections.Counter(cancelled=len(server.cancelled), failed=len(server.failed))
        for report in server.reports:
            finishes = {row: finish.name for row, _, finish in report.events if finish}
            seen.update(finishes.values())
            for row, _, drafted, accepted in report.drafts:
                seen.update(accepted=accepted, rejected=drafted - accepted)
                if row in finishes and accepted < drafted:
                    seen[f"{finishes[row]} in a draft"] += 1
        return seen
