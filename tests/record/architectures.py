"""Writes tests/data/architectures.json. Run it as `python tests/record/architectures.py`.

It needs PyTorch. The weights are not stored: a test makes them again, with `write`.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

PROMPT = list(b"A prompt that outlasts the original context.")
NEW_TOKENS = 12
SIZES = {
    "vocab_size": 320,  # The tests' tokenizer has 265 tokens.
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": 257,
}
# Of a head's eight rotations, one is left alone, one is slowed in part, and six in full.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e3, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "rope_theta": 1e3, "head_dim": 16},
    "llama3": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_theta": 2e4,
        "rope_scaling": LLAMA3_ROPE,
    },
    "tied_with_own_head": {"model_type": "llama", "tie_word_embeddings": True},
    "tied_with_only_a_head": {"model_type": "llama", "tie_word_embeddings": True},
    "no_prefix": {"model_type": "llama", "tie_word_embeddings": True},
    "outer_original_length": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_scaling": LLAMA3_ROPE,
        "original_max_position_embeddings": 8,
    },
}


def write(folder, config, shapes):
    """The config, and seeded weights in three shards."""
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(shapes)}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in set(files.values()):
        names = [name for name in files if files[name] == file]
        save_file({name: _seeded(name, shapes[name]) for name in names}, folder / file)


def _seeded(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream never changes.
    return rng.normal("norm" in name, 0.25, shape).astype(np.float32)


def main():
    import torch
    import transformers

    cases = {}
    for name, changes in CONFIGS.items():
        config = SIZES | changes
        parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        blank = transformers.AutoModelForCausalLM.from_config(parsed)
        parameters = blank.named_parameters(remove_duplicate=name != "tied_with_own_head")
        shapes = {key: list(value.shape) for key, value in parameters}
        if name == "tied_with_only_a_head":
            shapes["lm_head.weight"] = shapes.pop("model.embed_tokens.weight")
        if name == "no_prefix":
            shapes = {key.removeprefix("model."): shape for key, shape in shapes.items()}
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), config, shapes)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            ids = torch.tensor([PROMPT])
            logits = model(ids).logits[0, -1].tolist()
            tokens = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
        cases[name] = {
            "config": config,
            "shapes": shapes,
            "logits": [round(logit, 5) for logit in logits],
            "greedy_ids": tokens[len(PROMPT) :],
        }
    source = f"transformers {transformers.__version__} and PyTorch {torch.__version__}, in float32"
    path = Path(__file__).parents[1] / "data" / "architectures.json"
    path.write_text(json.dumps({"source": source, "prompt": PROMPT, "cases": cases}) + "\n")


if __name__ == "__main__":
    main()
