"""Whatever happens around a request in a batcher, it gets what `generate` gives it alone."""

import collections
import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_allclose, assert_array_equal

from jaxdecode import Finish, ItemEncoder, Request
from jaxdecode.batcher import limits, prefixes
from tests.batcher import cached_model
from tests.batcher.cached_model import VOCAB
from tests.oracles.constraints import unpadded
from tests.util import FULL

COUNT, STEPS, EOS = 48, 20, 0
REPORT = {"top_n": 2, "max_kept": 4}
ENCODER = ItemEncoder(lambda _, ids: ids[:, None], VOCAB, width=1, dtype=np.int32, max_items=1)


@dataclasses.dataclass
class Case:
    """Random requests, as the columns that `generate` takes."""

    keys: jax.Array
    prompts: list
    columns: dict
    masked: np.ndarray  # [COUNT, STEPS], the token that a bitmask bans at each step, or -1.
    inputs: list | None = None  # The prompts as the model sees them, if they have items.
    salts: list = dataclasses.field(default_factory=lambda: [None] * COUNT)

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

    def with_items_and_salts(self, seed):
        """An item is two tokens that only the model sees. Those of equal prompts may differ."""
        rng, prompts, inputs = np.random.default_rng(seed), [], []
        for prompt in self.prompts:
            prompt = (prompt - prompt[0] + prompt[0] % 2) % VOCAB  # So that many start alike.
            prompts.append(prompt.copy())
            if len(prompt) > 6 and rng.random() < 0.3:
                prompts[-1][4:6], prompt[4:6] = VOCAB, rng.integers(VOCAB, size=2)
            inputs.append(prompt)
        salts = [(None, None, "a", ("b", 1))[i] for i in rng.integers(4, size=COUNT)]
        return dataclasses.replace(self, prompts=prompts, inputs=inputs, salts=salts)

    def generated(self, report):
        banned = np.concatenate([self.columns["banned_tokens"], self.masked[..., None]], axis=-1)
        options = self.columns | {"banned_tokens": banned, "report": report} | REPORT
        return cached_model.generate(
            self.keys, self.prompts, inputs=self.inputs, max_new_tokens=STEPS, **options
        )

    def request(self, row):
        own = {name: column[row].tolist() for name, column in self.columns.items()}
        own["bias"] = dict(zip(unpadded(own.pop("bias_ids")), own["bias"], strict=False))
        own["cache_salt"] = self.salts[row]
        own["items"] = [(2, self.inputs[row][4:6])] if VOCAB in self.prompts[row] else []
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

    def step(self, **more):
        masks = {row: self.case.bitmask(row, len(self.steps[row])) for row in self.open()}
        masks = {row: words for row, words in masks.items() if words is not None}
        if self.rng.random() < 0.015:
            cached_model.faults[:] = [OSError("the model fell over")]
        elif self.rng.random() < 0.05:  # Ctrl-C, as the host waits for the device.
            with mock.patch.object(jax, "device_get", side_effect=KeyboardInterrupt):
                try:
                    return self.batcher.step(bitmasks=masks, **more)
                except KeyboardInterrupt:
                    pass
        return self.batcher.step(bitmasks=masks, **more)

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
            self.batcher.cache = jax.tree.map(
                lambda x: np.zeros(x.shape, x.dtype), self.batcher.cache
            )


def dated_model_fn(params, cache, batch):
    """Its logits are NaN if other weights wrote any of the cache that they depend on."""
    hidden, inputs = cached_model.fallible_model_fn(params, cache[0], batch)
    dates = (
        cache[1].at[batch.slots, batch.positions].set(params["date"], wrap_negative_indices=False)
    )
    seen = np.arange(cached_model.MAX_LEN, dtype=np.int32)[None] <= batch.positions[:, None]
    stale = (seen & (dates[batch.slots] != params["date"])).any(1, keepdims=True)
    return jax.numpy.where(stale, np.float32("nan"), hidden), (inputs, dates)


class SharingServer(Server):
    """Also drafts, half of the time rightly, and sets new weights, which ends what is running."""

    def __init__(self, batcher, case, seed, expected):
        super().__init__(batcher, case, seed)
        self.expected, self.outdated, self.rate = expected, set(), (1.5, 0.2)[seed % 2]

    def step(self):
        if self.reports and self.rng.random() < 0.02:
            self.batcher.params = self.batcher.params | {"date": np.int32(len(self.reports))}
            self.outdated |= {work.request_id for work in self.reports[-1].work}
        drafts = {}
        for row in self.rng.permutation(self.submitted)[:20].tolist():
            right = unpadded(self.expected.tokens[row, len(self.steps[row]) :][:5])
            drafts[row] = [
                t if self.rng.random() < 0.8 else self.rng.integers(VOCAB) for t in right
            ]
        return super().step(drafts=drafts)

    def record(self, report):
        super().record(report)
        self.failed |= {
            row for row, token, _ in report.events if token < 0 and row in self.outdated
        }


class BatcherPropertiesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("no_drafts", "filtered", {}),
        ("three_shapes", "filtered", {"max_draft": 3, "token_budget": 16}),
        ("drafts_share_a_small_budget", "raw", {"max_draft": 4, "token_budget": 5}),
        ("more_slots_than_budget", "filtered", {"max_draft": 1, "max_slots": 6, "token_budget": 4}),
    )
    @pytest.mark.ci("budget", "three_shapes")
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

    @parameterized.parameters((3, 8), (6, 24))
    @mock.patch.multiple(limits, _LEAST_WIDTH=20, _GROWTH=2)
    @mock.patch.object(prefixes, "_BLOCK", 4)
    @pytest.mark.ci
    def test_sharing_and_callers_drafts_change_nothing(self, slots, budget):
        self.addCleanup(cached_model.faults.clear)
        seen = collections.Counter()
        for seed in range(24 if FULL else 6):
            case = Case.random(seed).with_items_and_salts(seed)
            batcher = cached_model.make_batcher(
                dated_model_fn,
                params=jax.device_put(cached_model.random_params() | {"date": np.int32(0)}),
                cache=(cached_model.new_cache(slots), cached_model.new_cache(slots)),
                copy_fn=cached_model.copy_fn,
                encoder=ENCODER,
                **{"max_slots": slots, "token_budget": budget, "max_draft": 3},
                **{"report": "filtered", **REPORT},
            )
            expected = case.generated("filtered")
            server = SharingServer(batcher, case, seed, expected)
            server.run()
            for row in range(COUNT):
                self.check_request(server, expected, row)
            self.check_work(server.reports, budget)
            seen += self.what_happened(server) + self.check_reuse(server)
        kinds = {"cancelled", "failed", "accepted", "rejected", "reused", "up to an item", "output"}
        self.assertContainsSubset(kinds, seen)

    def check_reuse(self, server):
        """Each prompt is run or reused, and only from an earlier request with the same salt."""
        case, started, done, seen = server.case, set(), collections.Counter(), collections.Counter()
        for report in server.reports:
            for row, length in report.reused.items():
                prefix = case.prompts[row][:length].tolist()
                sources = [
                    other
                    for other in started
                    if case.salts[other] == case.salts[row]
                    and [*case.prompts[other], *(t for t, _ in server.steps[other])][:length]
                    == prefix
                ]
                self.assertTrue(sources and VOCAB not in prefix and length < len(case.prompts[row]))
                seen["reused"] += 1
                seen["up to an item"] += case.prompts[row][length] == VOCAB
                seen["output"] += all(len(case.prompts[other]) < length for other in sources)
            done.update(report.reused)
            done.update({w.request_id: w.text_tokens + w.item_tokens for w in report.work})
            started |= {work.request_id for work in report.work}
        for row in range(COUNT):
            self.assertTrue(not server.steps[row] or done[row] == len(case.prompts[row]))
        return seen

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
