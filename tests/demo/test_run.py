"""`jaxdecode run` on tiny checkpoints, against a NumPy Llama."""

import json
import re

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.cli.trace import LEGEND
from tests.demo.util import BOS, EOS, IMAGE, SIZES, WEIGHTS, DemoTestCase, main, weights_that_say
from tests.oracles import llama as oracle
from tests.util import DATA, KERNEL

# Each new shape compiles, so most tests keep to one: two slots, this budget and 16 cache positions.
BUDGET = {"token_budget": 4, "max_slots": 2}
LONG = "a prompt that is longer than one tile of the attention"
RED, BLUE = str(DATA / "red-circle.png"), str(DATA / "blue-square.png")


def greedy(prompt, count=6, **entries):
    return {"prompt": prompt, "temperature": 0, "max_new_tokens": count, **entries}


def beam(prompt, num_beams=3, count=4, **entries):
    return {"prompt": prompt, "num_beams": num_beams, "max_new_tokens": count, **entries}


def expected(prompt, count=6):
    return oracle.greedy(SIZES, WEIGHTS, list(prompt.encode()), count)


class ChoicesTest(DemoTestCase):
    CHOICES = ("yes", "yes!", "é", "</s>")

    @parameterized.parameters(({"eos_token_id": EOS}, "eos"), ({}, "stop"))
    @pytest.mark.ci
    def test_each_request_keeps_to_its_own(self, config, finish):
        self.checkpoint(**config)
        choices = self.CHOICES[finish == "stop" :]  # With no EOS, none can start another.
        sampled = [{"prompt": "a", "choices": choices, "max_new_tokens": 6}] * 8
        others = greedy("xy"), greedy("a", choices=["no"]), beam("a", 5, 6, choices=choices)
        *drawn, free, only, searched = self.generate([*sampled, *others], **BUDGET).results
        self.assertContainsSubset([result["text"] for result in drawn], choices)
        self.assertEqual((free["tokens"], only["text"]), (expected("xy"), "no"))
        self.assertCountEqual([found["text"] for found in searched["beams"]], choices)
        self.assertEqual({result["finish"] for result in (*drawn, only, searched)}, {finish})

    def test_the_flag(self):
        arguments = "run", "--model", self.checkpoint(), "--prompt", "a", "--choice", "no"
        self.assertEqual(main(*arguments, "--max-new-tokens", 6).stdout, "no\n")
        outcome = main(*arguments, "--max-new-tokens", 1)
        self.assert_one_line(outcome, "'no' in --choice needs --max-new-tokens to be at least")

    @parameterized.parameters(([],), ([""],), ("yes",), ([1],))
    def test_bad_lists(self, choices):
        self.checkpoint()
        outcome = main("run", self.config([greedy("a", choices=choices)]))
        self.assert_one_line(outcome, "choices must be a list of")


@pytest.mark.ci
class SamplesTest(DemoTestCase):
    def test_they_share_a_prefill_and_differ_only_in_their_seeds(self):
        self.checkpoint()
        request = {"prompt": "a prompt", "max_new_tokens": 6}
        together = self.generate([request | {"samples": 3, "seed": 5}], "--trace", **BUDGET)
        alone = [self.generate([request | {"seed": s}], **BUDGET).tokens[0] for s in (5, 6, 7)]
        self.assertEqual(together.tokens, alone)
        self.assertRegex(together.stderr, r"slot 0 +TT\.{5}=(.|\n)*14 of 24 prompt tokens reused")

    def test_a_random_prompt_is_drawn_once(self):
        self.checkpoint()
        request = {"prompt_length": 5, "max_new_tokens": 6, "temperature": 0}
        first, second, other = self.generate([request | {"samples": 2}, request], **BUDGET).tokens
        self.assertTrue(first == second != other)


class SampledTest(DemoTestCase):
    def test_greedy_equals_the_oracle(self):
        self.check_greedy(budget=70, slots=3)

    def test_fewer_tokens_than_slots(self):
        self.check_greedy(budget=1, slots=2)

    def check_greedy(self, budget, slots):
        self.checkpoint()
        prompts = ["xy", LONG, "z", "hello", LONG[5:]]
        outcome = self.generate(map(greedy, prompts), token_budget=budget, max_slots=slots)
        self.assertEqual(outcome.tokens, [expected(prompt) for prompt in prompts])
        self.assertRegex(outcome.stderr, r"30 tokens in .* tokens per second")

    @pytest.mark.full
    def test_greedy_and_beams_interpret(self):
        self.checkpoint()
        requests = [greedy("abc", 2), beam("d", 1, 2)]
        outcome = self.generate(requests, "--implementation", KERNEL, **BUDGET)
        self.assertEqual(outcome.tokens, [expected("abc", 2), expected("d", 2)])

    @pytest.mark.ci
    def test_constraints_reach_the_batcher_and_the_search(self):
        self.checkpoint(eos_token_id=EOS)
        first, second = expected("abc", 2)
        cases = [
            ({"bias": {7: 99.0}, "no_repeat_ngram": 1, "forced_tokens": [-1, 9, 8]}, [7, 9, 8]),
            ({"bias": {EOS: 99, 5: 60}, "min_new_tokens": 1}, [5, EOS]),
            ({"bias": {5: 60}, "thinking_limit": 1, "thinking_end": 6}, [5, 6, 5]),
            (
                {"bias": {5: 90, 6: 60, 7: 30}, "bad_words": [[6, 5]], "banned_tokens": [[5], [6]]},
                [6, 7, 5],
            ),
        ]
        requests = [greedy("abc", 3, **keys) for keys, _ in cases]
        requests += [beam("abc", 1, 3, **cases[-1][0]), greedy("abc", 2)]
        wanted = [*(tokens for _, tokens in cases), cases[-1][1], [first, second]]
        self.assertEqual(self.generate(requests, **BUDGET).tokens, wanted)

    def test_min_new_tokens_holds_off_a_stop_string(self):
        self.checkpoint()
        said = {"forced_tokens": list(b"a.b.cd"), "stop": ["."]}
        requests = [greedy("abc", min_new_tokens=count, **said) for count in (1, 2)]
        self.assertEqual(
            [r["text"] for r in self.generate(requests, **BUDGET).results], ["a", "a.b"]
        )

    @pytest.mark.ci
    def test_a_models_own_marks_of_thinking_are_found(self):
        tokenizer, (start, end) = self.checkpoint() / "tokenizer.json", (259, 260)
        text = tokenizer.read_text().replace("<fake_token_around_image>", "<think>")
        tokenizer.write_text(text.replace("<global-img>", "</think>"))
        requests = [
            greedy("abc", forced_tokens=[start, *b"a.b", end, *b"c.d"], stop=["."]),
            greedy("abc<think>", 3, bias={5: 60}, thinking_limit=1),
            greedy("abc", 3, bias={5: 60}, thinking_limit=1),
        ]
        outcome = self.generate(requests, **BUDGET)
        self.assertEqual(outcome.results[0]["text"], "a.bc")
        self.assertEqual(outcome.tokens[1:], [[5, end, 5], [5, 5, 5]])

    def test_a_thinking_limit_needs_an_end(self):
        self.checkpoint()
        outcome = main("run", self.config([greedy("a", thinking_limit=2)]), "--json")
        self.assertNotEqual(outcome.status, 0)
        self.assertIn("thinking_limit needs thinking_end", outcome.stdout + outcome.stderr)

    def test_a_constraint_outside_the_vocabulary_refuses_its_request(self):
        self.checkpoint()
        outcome = main("run", self.config([beam("a", forced_tokens=[999])]), "--json")
        self.assertNotEqual(outcome.status, 0)
        self.assertIn("token id 999 in forced_tokens is outside", outcome.stdout + outcome.stderr)

    def test_every_setting_reaches_the_sampler(self):
        self.checkpoint()
        filters = [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5}, {}]
        penalties = [{}, {}, {"repetition": 0.2}, {"frequency": -2.0}, {"presence": -4.0}]
        requests = [
            {"prompt": "abc", "max_new_tokens": 8, **f, **{f"{k}_penalty": v for k, v in p.items()}}
            for f, p in zip(filters, penalties, strict=True)
        ]
        requests[0]["seed"] = 99
        outcome = self.generate(requests, **BUDGET)
        for i, tokens in enumerate(outcome.tokens):
            key = jax.random.key(i or 99)
            for n, token in enumerate(tokens):
                logits = oracle.next_logits(SIZES, WEIGHTS, [*b"abc", *tokens[:n]])
                history = tokens[:n] + [-1] * (8 - n)
                logits = jaxdecode.apply_penalties(logits, list(b"abc"), history, **penalties[i])
                drawn = jaxdecode.sample(jax.random.fold_in(key, n), logits, **filters[i])
                self.assertEqual(token, int(drawn), (i, n))

    def test_top_p_first_reaches_the_sampler(self):
        self.checkpoint()
        # Of two hot tokens, the first holds over half of the pair's mass, but not of the row's.
        request = greedy("abc", 8, temperature=100, top_k=2, top_p=0.5)
        usual, joint = (
            self.generate([request] * 2, top_p_first=first, **BUDGET).tokens
            for first in (False, True)
        )
        self.assertEqual(usual, [expected("abc", 8)] * 2)
        self.assertNotEqual(joint, usual)

    def test_eos_stops_and_limits(self):
        self.checkpoint(weights=weights_that_say("abcé.xy"), eos_token_id=EOS)
        stops = [[], ["y", "é."], ["ab"], ["b"]]
        requests = [greedy("a", 12, stop=stop) for stop in stops] + [greedy("a", 2)]
        results = self.generate(requests, **BUDGET).results
        self.assertEqual(
            [(r["text"], r["finish"]) for r in results],
            [("bcé.xy", "eos"), ("bc", "stop"), ("bcé.xy", "eos"), ("", "stop"), ("bc", "length")],
        )
        self.assertEqual(results[0]["tokens"], [*"bcé.xy".encode(), EOS])
        self.assertEqual(results[1]["tokens"], list("bcé.".encode()))

    def test_a_stop_past_the_limit_is_refused_and_the_rest_run(self):
        self.checkpoint()
        requests = [greedy("a", 2, stop=[stop]) for stop in ("é" * 64 + "!", "é" * 64)]
        outcome = main("run", self.config(requests), "--json")
        self.assertEqual([result["finish"] for result in outcome.results], ["refused", "length"])
        self.assertIn("stop has 129 bytes in UTF-8; shorten it to 128", outcome.stderr)

    def test_only_a_stop_needs_the_bytes_of_the_tokens(self):
        path = self.checkpoint() / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder": None}))
        self.generate([greedy("a", 2)])
        outcome = main("run", "--model", path.parent, "--prompt", "a", "--stop", "b")
        self.assert_one_line(outcome, "--stop needs a byte-level or SentencePiece tokenizer")

    def test_a_stop_that_holds_a_special_token(self):
        self.checkpoint()
        stops = [["<s>"], ["a<s>b"], ["<s>x"], ["ab"], ["s"]]
        requests = [greedy("abc", forced_tokens=[*b"a", BOS, *b"bcde"], stop=s) for s in stops]
        self.assertEqual(
            [(r["text"], r["finish"]) for r in self.generate(requests, **BUDGET).results],
            [("a", "stop"), ("", "stop"), ("abcde", "length"), ("", "stop"), ("abcde", "length")],
        )

    @pytest.mark.ci
    def test_a_chat_ends_at_the_eos_that_only_the_tokenizer_names(self):
        files = {"tokenizer_config.json": {"eos_token": "</s>", "chat_template": "abc"}}
        self.checkpoint(eos_token_id=BOS, files=files)
        said = {"forced_tokens": [5, EOS, 6, BOS]}
        requests = [greedy("abc", chat=chat, **said) for chat in (True, False)]
        requests += [beam("abc", 1, 4, chat=chat, **said) for chat in (True, False)]
        self.assertEqual(self.generate(requests, **BUDGET).tokens, [[5, EOS], [5, EOS, 6, BOS]] * 2)

    @parameterized.parameters((2 * 10**9, "at most 16777216"), (10**7, "with its cache needs"))
    def test_an_absurd_length_is_refused_whatever_the_model_allows(self, length, message):
        model = SIZES | {"max_position_embeddings": 2**31 - 1}
        request = {"prompt_ids": [1], "max_new_tokens": length, "num_beams": 1024}
        self.assert_one_line(main("run", self.config([request], model=model)), message)

    def test_refused_requests_leave_the_others(self):
        self.checkpoint()
        bad = [greedy(""), greedy("x", 128), {"prompt_ids": [999]}, greedy("x", images=[RED])]
        outcome = main("run", self.config([greedy("abc"), *bad, greedy("d")], **BUDGET), "--json")
        self.assertEqual(outcome.status, 2)
        self.assertEqual(outcome.tokens, [expected("abc"), [], [], [], [], expected("d")])
        reasons = ["empty", "too long", "outside the vocabulary", "reads only text"]
        for number, reason in enumerate(reasons, 2):
            self.assertIn(reason, outcome.results[number - 1]["error"])
            self.assertRegex(outcome.stderr, f"request {number} was refused: .*{reason}")

    def test_nan_ends_one_request_and_does_not_haunt_its_slot(self):
        embedding = WEIGHTS["model.embed_tokens.weight"].copy()
        embedding[ord("!")] = np.nan
        self.checkpoint(weights=WEIGHTS | {"model.embed_tokens.weight": embedding})
        requests = [greedy("abc"), greedy("abcde!gh"), greedy("d"), beam("a!"), beam("ab")]
        outcome = main("run", self.config(requests, **BUDGET), "--json")
        self.assertEqual(outcome.status, 1)
        self.assertEqual(outcome.tokens[:4], [expected("abc"), [], expected("d"), []])
        self.assertLen(outcome.results[4]["beams"], 3)
        self.assertEqual(re.findall(r"request (\d) failed", outcome.stderr), ["2", "4"])

    @parameterized.parameters("bfloat16", "float16")
    @pytest.mark.ci
    def test_half_precision(self, dtype):
        self.checkpoint(weights=weights_that_say("abcd"), vision=True)
        requests = [greedy("ab", 2, images=[RED]), beam("ab", 2, 2)]
        outcome = self.generate(requests, dtype=dtype, **BUDGET)
        self.assertEqual([result["text"] for result in outcome.results], ["cd", "cd"])

    def test_random_weights(self):
        requests = [{"prompt_ids": [1, 2], "max_new_tokens": 3}, {"prompt_length": 5}]
        requests[1]["max_new_tokens"] = 4
        outcome = self.generate(requests, model=SIZES, **BUDGET)
        self.assertEqual([len(tokens) for tokens in outcome.tokens], [3, 4])

    def test_model_text_is_never_markup_or_control_codes(self):
        self.checkpoint(weights=weights_that_say("a\x1b[2J\r\x9b/b]"), eos_token_id=EOS)
        path = self.config([greedy("a", 12), greedy("\x07aaa", 12)], **BUDGET)
        text, as_json = main("run", path).stdout, main("run", path, "--json").stdout
        self.assertIn(r"\x1b[2J\r\x9b/b]", text)
        self.assertTrue((text + as_json).replace("\n", "").isprintable())
        self.assertEqual(json.loads(as_json.splitlines()[0])["text"], "\x1b[2J\r\x9b/b]")

    def test_trace(self):
        self.checkpoint()
        path = self.config([greedy("abcdef", 2), greedy("xyz", 4), greedy("a", 2)], **BUDGET)
        drawing = f"step    0\nslot 0  TT.T.\nslot 1  _TT...\n\n{LEGEND}\n"
        self.assertIn(drawing, main("run", path, "--trace").stdout)
        outcome = main("run", path, "--trace", "--json")
        self.assertIn(drawing, outcome.stderr)
        self.assertLen(outcome.results, 3)


class DraftTest(DemoTestCase):
    def setUp(self):
        super().setUp()
        self.checkpoint()

    @parameterized.named_parameters(("in_the_usual_step", 5), ("in_their_own_step", 16))
    @pytest.mark.ci("in_their_own_step")
    def test_tokens_equal_the_oracle(self, budget):
        """Each request is led to copy, and then left free in the middle of a draft."""
        prompts, led = ["abcdefghia", "zyxwvutsrz"], [b"bcdefg", b"yxwvu"]
        requests = [greedy(p, 12, forced_tokens=list(f)) for p, f in zip(prompts, led, strict=True)]
        outcome = self.generate(requests, "--trace", token_budget=budget, max_draft=3)
        self.assertIn("  drafted", outcome.stderr)
        for prompt, forced, tokens in zip(prompts, led, outcome.tokens, strict=True):
            self.assertEqual(
                tokens, [*forced, *expected(prompt + forced.decode(), 12 - len(forced))]
            )

    @pytest.mark.ci
    def test_a_stop_in_the_middle_of_a_draft(self):
        request = greedy("abcdefghia", 10, forced_tokens=list(b"bcdefghiab"), stop=["g"])
        outcome = self.generate([request], "--trace", max_draft=2**31 - 1)
        wanted = {"tokens": list(b"bcdefg"), "text": "bcdef", "finish": "stop"}
        self.assertEqual(outcome.results, [wanted])
        rows = "slot 0      T.\n  drafted    8\n  accepted   4\n"  # The stop ends the draft.
        self.assertIn(f"{rows}\n{LEGEND}\n4 of 8 drafted tokens accepted", outcome.stderr)


class BeamTest(DemoTestCase):
    def test_scores_equal_the_oracle(self):
        self.checkpoint()
        prompts, powers = ["abcdefg", "hi", "jklmn"], [1.0, 0.0, 2.0]
        requests = [beam(p, length_penalty=n) for p, n in zip(prompts, powers, strict=True)]
        outcome = self.generate([*requests, requests[0]], **BUDGET)
        self.assertEqual(outcome.tokens[3], outcome.tokens[0])
        for prompt, power, result in zip(prompts, powers, outcome.results, strict=False):
            live = [(0.0, list(prompt.encode()))]
            for _ in range(4):
                candidates = [
                    (score + logprob, [*ids, token])
                    for score, ids in live
                    for token, logprob in enumerate(oracle.next_logprobs(SIZES, WEIGHTS, ids))
                ]
                live = sorted(candidates, reverse=True)[:3]
            self.assertEqual([b["tokens"] for b in result["beams"]], [ids[-4:] for _, ids in live])
            self.assertEqual(result["tokens"], result["beams"][0]["tokens"])
            scores = [b["score"] for b in result["beams"]]
            np.testing.assert_allclose(scores, [s / 4**power for s, _ in live], atol=1e-4)

        printed = main("run", self.config(requests[:2], **BUDGET)).stdout
        for found in outcome.results[1]["beams"]:
            self.assertIn(f"{found['score']:.4f}", printed)

    def test_penalties_are_per_request(self):
        self.checkpoint()
        outcome = self.generate([beam("abc", presence_penalty=-50), beam("abc")], **BUDGET)
        self.assertEqual([len(set(tokens)) == 1 for tokens in outcome.tokens], [True, False])


@pytest.mark.ci
class ImageRequestTest(DemoTestCase):
    def setUp(self):
        super().setUp()
        pytest.importorskip("PIL")
        self.checkpoint(vision=True)

    def test_tokens_follow_the_images_and_not_the_schedule(self):
        requests = [greedy("x", images=pair) for pair in ([RED, BLUE], [BLUE, RED])] + [
            greedy("ab")
        ]
        narrow = self.generate(requests, "--trace", token_budget=4, max_slots=3)
        self.assertRegex(narrow.stderr, r"slot 0  T_?I")
        self.assertNotEqual(narrow.tokens[0], narrow.tokens[1])
        self.assertEqual(narrow.tokens[2], expected("ab"))
        # One beam is greedy, and its prefill takes another path, with several tiles in a chunk.
        searches = [{**request, "num_beams": 1} for request in requests]
        self.assertEqual(self.generate(searches, token_budget=23).tokens, narrow.tokens)

    @parameterized.parameters(
        (greedy("x", images=[RED]), 3, "raise token_budget from 3"),
        (greedy("<image>x", images=[RED]), 4, "remove <image> from the prompt"),
        ({"prompt_ids": [IMAGE] * 19, "images": [RED]}, 4, "19 image placeholders, but"),
        ({"prompt_ids": [IMAGE, 1] * 20, "images": [RED]}, 4, "must come in runs of 4"),
        ({"prompt_ids": [IMAGE]}, 4, "its images need 0"),
        (greedy("x", images=[__file__]), 4, "cannot read the image"),
    )
    def test_refused(self, request, budget, message):
        self.assert_one_line(main("run", self.config([request], token_budget=budget)), message)
