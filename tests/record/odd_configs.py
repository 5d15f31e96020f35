"""Writes tests/data/odd_configs.json. Run it as `python tests/record/odd_configs.py`.

It needs PyTorch. The model is that of tests/loops/table_model.py.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

VOCAB, STEPS, PROMPT = 12, 12, [4, 7]
# Marian's kind of search, and values that are out of the ordinary but that transformers runs.
CONFIGS = [
    {
        "num_beams": 4,
        "num_return_sequences": 4,
        "renormalize_logits": True,
        "bad_words_ids": [[5]],
        "no_repeat_ngram_size": 2,
        "forced_eos_token_id": 2,
        "max_length": 9,
    },
    {
        "num_beams": 3,
        "num_return_sequences": 3,
        "renormalize_logits": True,
        "min_length": 7,
        "max_length": 9,
    },
    {"top_k": -1, "max_length": 12.0, "min_length": -1, "no_repeat_ngram_size": -1},
    {"top_k": 20.0, "max_new_tokens": 10.0, "min_new_tokens": -1},
]


class TableModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, by_token, by_step):
        super().__init__(transformers.PreTrainedConfig(vocab_size=VOCAB))
        self.by_token, self.by_step = (
            torch.nn.Parameter(torch.tensor(x)) for x in (by_token, by_step)
        )

    def forward(self, input_ids, **_):
        logits = self.by_token[input_ids[:, -1]] + self.by_step[input_ids.shape[1] - len(PROMPT)]
        return transformers.modeling_outputs.CausalLMOutput(logits=logits[:, None])


def record(seed, config):
    rng = np.random.default_rng(seed)
    tables = [(1.5 * rng.normal(size=(n, VOCAB))).round(3).tolist() for n in (VOCAB, STEPS)]
    config = config | {"eos_token_id": 2, "pad_token_id": 0}
    asked = {"use_cache": False, "return_dict_in_generate": True, "output_scores": True}
    result = TableModel(*tables).generate(torch.tensor([PROMPT]), **config, **asked)
    rows = result.sequences[:, len(PROMPT) :].tolist()
    case = {"config": config, "prompt": PROMPT, "by_token": tables[0], "by_step": tables[1]}
    case["tokens"] = [row[: row.index(2) + 1] if 2 in row else row for row in rows]
    return case | ({"scores": result.sequences_scores.tolist()} if "num_beams" in config else {})


if __name__ == "__main__":
    cases = [record(seed, config) for seed, config in enumerate(CONFIGS)]
    found = {"source": f"transformers {transformers.__version__}", "cases": cases}
    (Path(__file__).parents[1] / "data" / "odd_configs.json").write_text(json.dumps(found) + "\n")
