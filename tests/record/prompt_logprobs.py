"""Writes tests/data/prompt_logprobs.json. Run it as `python tests/record/prompt_logprobs.py`."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[1] / "data"
TEXT = (
    "The river Seine flows through Paris, the capital of France, and reaches the sea at Le Havre."
)

if __name__ == "__main__":
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    found = {"source": f"transformers {transformers.__version__}", "ids": ids}
    found["logprobs"] = [round(x, 6) for x in logprobs.tolist()]
    (DATA / "prompt_logprobs.json").write_text(json.dumps(found) + "\n")
