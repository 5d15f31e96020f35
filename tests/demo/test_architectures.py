"""Tiny random checkpoints of each architecture, against what transformers gave for them."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode.demo.models import attention
from tests.demo.util import DemoTestCase, byte_tokenizer
from tests.util import load_json

checkpoint = pytest.importorskip("jaxdecode.demo.models.checkpoint")
recorded = pytest.importorskip("tests.record.architectures")
REFERENCE = load_json("architectures.json")
PROMPT = REFERENCE["prompt"]


@parameterized.named_parameters(*REFERENCE["cases"].items())
class ArchitectureTest(DemoTestCase):
    def write(self, case):
        recorded.write(self.folder, case["config"], case["shapes"])
        byte_tokenizer().save(str(self.folder / "tokenizer.json"))

    def test_logits(self, case):
        self.write(case)
        found = checkpoint.Checkpoint(self.folder)
        llama, positions = found.llama, np.arange(len(PROMPT), dtype=np.int32)

        @jax.jit
        def last_logits(params, tokens):
            layout = attention.packed_layout(0 * tokens, positions, jax.numpy.array([len(PROMPT)]))
            layout = jax.tree.map(jax.numpy.asarray, layout)
            cache = llama.new_cache(1, len(PROMPT), "float32")
            hidden, _ = llama.forward(params, cache, llama.embed(params, tokens), layout)
            return llama.logits(params, hidden[-1:])[0]

        logits = last_logits(llama.params(found.language_weights(), "float32"), np.int32(PROMPT))
        np.testing.assert_allclose(logits, case["logits"], atol=1e-4)

    @pytest.mark.ci
    def test_tokens_even_past_the_tokenizer(self, case):
        self.write(case)
        wanted = case["greedy_ids"]
        ids = [token for other in REFERENCE["cases"].values() for token in other["greedy_ids"]]
        self.assertGreater(max(ids), byte_tokenizer().get_vocab_size() + 1)
        request = {"prompt_ids": PROMPT, "temperature": 0, "max_new_tokens": len(wanted)}
        self.assertEqual(self.generate([request], model=".", token_budget=16).tokens, [wanted])
