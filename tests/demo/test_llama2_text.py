"""A tokenizer that drops a text's first space, and spells rare characters as bytes."""

import dataclasses

import pytest

from tests.demo.util import LLAMA, DemoTestCase, random_weights
from tests.util import load_json

pytestmark = pytest.mark.ci

recorded = pytest.importorskip("tests.record.llama2_text")
WEIGHTS = random_weights(
    dataclasses.replace(LLAMA, vocab_size=len(recorded.PIECES)).weight_shapes()
)


class Llama2TextTest(DemoTestCase):
    def results(self, *cases, **keys):
        recorded.tokenizer().save_pretrained(
            self.checkpoint(vocab_size=len(recorded.PIECES), weights=WEIGHTS)
        )
        requests = [
            {"prompt_ids": prompt, "forced_tokens": new, "max_new_tokens": len(new), **keys}
            for prompt, new in cases
        ]
        return [(result["text"], result["finish"]) for result in self.generate(requests).results]

    def test_text_is_what_transformers_adds_to_the_prompt(self):
        cases = load_json("llama2_text.json")["cases"]
        self.assertEqual(cases[0][2], "    return")
        got = self.results(*(case[:2] for case in cases))
        self.assertEqual([text for text, _ in got], [text for *_, text in cases])

    def test_a_stop_may_start_with_the_first_space(self):
        self.assertEqual(self.results(recorded.CASES[1], stop=[" END"]), [("", "stop")])

    def test_a_choice_gains_no_space_and_loses_none(self):
        recorded.tokenizer().save_pretrained(
            self.checkpoint(vocab_size=len(recorded.PIECES), weights=WEIGHTS)
        )
        choices, prompt = ["return", " return", "習"], recorded.ids("<s>", "x")
        results = self.generate([{"prompt_ids": prompt, "choices": [c]} for c in choices]).results
        self.assertEqual([result["text"] for result in results], choices)

    def test_a_broken_character_spoils_no_other(self):
        prompt, broken = recorded.ids("<s>", "x"), recorded.ids("習")[:2]
        cut, inside = recorded.ids("語学") + broken, broken + recorded.ids("\n語")
        got = self.results((prompt, cut), (prompt, inside))
        self.assertEqual([text for text, _ in got], ["語学\ufffd", "\ufffd\n語"])
