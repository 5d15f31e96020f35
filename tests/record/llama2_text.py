"""Writes tests/data/llama2_text.json. Run it as `python tests/record/llama2_text.py`.

It records the text that some tokens add to a prompt, for a tokenizer of Llama 2's kind.
"""

import json
from pathlib import Path

import transformers

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "▁▁▁", "▁return", "▁END", "▁def", ":", "x"]


def ids(*pieces):
    """A string that is no piece stands for its bytes."""
    found = [[PIECES.index(p)] if p in PIECES else [3 + b for b in p.encode()] for p in pieces]
    return [token for part in found for token in part]


def tokenizer():
    return transformers.LlamaTokenizer(vocab={p: i for i, p in enumerate(PIECES)}, merges=[])


CASES = [
    (ids("<s>", "▁def", ":", "\n"), ids("▁▁▁", "▁return")),
    (ids("<s>", "▁def"), ids("▁END", "x")),
    (ids("<s>", "▁"), ids("▁", "x")),
    (ids("<s>"), ids("▁def", "▁return")),
    (ids("<s>", "語" * 9), ids("学", "▁END", "</s>", "▁END")),
]

if __name__ == "__main__":

    def text(tokens):
        return tokenizer().decode(tokens, skip_special_tokens=True)

    cases = [(prompt, new, text(prompt + new).removeprefix(text(prompt))) for prompt, new in CASES]
    found = {"source": f"transformers {transformers.__version__}", "cases": cases}
    (Path(__file__).parents[1] / "data" / "llama2_text.json").write_text(json.dumps(found) + "\n")
