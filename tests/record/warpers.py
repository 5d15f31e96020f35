"""Writes tests/data/warpers.npz: rows of SmolLM2's logits, and what transformers makes of them."""

from pathlib import Path

import numpy as np
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("The capital of France is", "One, two, three, four,", "Her favourite word was")
WARPERS = {
    "typical_p": (transformers.TypicalLogitsWarper, (0.2, 0.9)),
    "epsilon": (transformers.EpsilonLogitsWarper, (3e-4, 0.9)),
    "eta": (transformers.EtaLogitsWarper, (3e-4, 0.1)),
}

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
with torch.no_grad():
    rows = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in PROMPTS]
stored = torch.stack(rows).half()
records, logits = {"logits": stored.numpy()}, stored.float()
for name, (warper, values) in WARPERS.items():
    for value in values:
        records[f"{name}_{value}"] = np.packbits(warper(value)(None, logits).isfinite().numpy(), 1)
biases = {(7, 8, 9): 1.0, (8, 9): 2.0, (9,): -0.5, (6, 10): 4.0}
biased = transformers.SequenceBiasLogitsProcessor(biases)(
    torch.tensor([[6, 7, 8]]), logits[:1, :16]
)
records["sequence_bias"] = biased[0].numpy()
np.savez_compressed(Path(__file__).parents[1] / "data/warpers.npz", **records)
