"""Tiny checkpoints, and a way to run the command line on them."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode import cli
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.models.vision import VisionTower
from jaxdecode.demo.table import Table

# Ids 0 to 255 are the bytes, and these follow.
SPECIAL_TOKENS = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL_TOKENS += [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]
BOS, EOS, IMAGE = 256, 257, 258
SIZES = {
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
LLAMA = Llama.from_table(Table(SIZES, "SIZES"))
_VISION = {
    "image_token_id": IMAGE,
    "scale_factor": 2,
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    },
}
_TEXT_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ '>' if add_generation_prompt }}"
_VISION_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}>"


def random_weights(shapes):
    rng = np.random.default_rng(1)
    return {
        name: rng.normal(len(shape) == 1, 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


WEIGHTS = random_weights(LLAMA.weight_shapes())


def write_checkpoint(folder, *, vision=False, weights=WEIGHTS, files=None, **changes):
    """A Llama, or an Idefics3 with tiles of 16 pixels and 4 tokens. `changes` edit its config.

    `files` adds JSON files, or replaces them.
    """
    more_files = files or {}
    safetensors = pytest.importorskip("safetensors.numpy")
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", **SIZES, **changes}
    files = {
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "chat_template": _VISION_TEMPLATE if vision else _TEXT_TEMPLATE,
        }
    }
    if vision:
        config = {"model_type": "idefics3", "text_config": config, **_VISION}
        tower = VisionTower.from_table(Table(config, "config"), LLAMA.hidden_size)
        weights = {name.replace("model.", "model.text_model."): w for name, w in weights.items()}
        weights |= random_weights(tower.weight_shapes())
        files["preprocessor_config.json"] = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        }
    for name, entries in (files | {"config.json": config} | more_files).items():
        (folder / name).write_text(json.dumps(entries))
    safetensors.save_file(weights, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def byte_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.BPE({f"<0x{i:02X}>": i for i in range(256)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def weights_that_say(text):
    """A model that follows each byte of `text` with the next, and the last with the EOS."""
    ids = [*text.encode(), EOS]
    assert len(set(ids)) == len(ids) <= LLAMA.hidden_size
    weights = {name: np.full_like(w, w.ndim == 1) for name, w in WEIGHTS.items()}
    for position in range(len(ids) - 1):
        weights["model.embed_tokens.weight"][ids[position], position] = 1
        weights["lm_head.weight"][ids[position + 1], position] = 10
    return weights


def to_toml(requests, **top):
    def value(x):
        if isinstance(x, dict):
            return "{" + ", ".join(f"{key} = {value(v)}" for key, v in x.items()) + "}"
        return json.dumps(x, default=str)

    def lines(table):
        return "".join(f"{key} = {value(x)}\n" for key, x in table.items())

    return lines(top) + "".join(f"\n[[request]]\n{lines(request)}" for request in requests)


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def results(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def tokens(self):
        return [result["tokens"] for result in self.results]


def main(*argv):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = cli.main([str(arg) for arg in argv])
        except SystemExit as stop:  # --help and --version
            status = stop.code
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


class DemoTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def checkpoint(self, **options):
        """Writes the checkpoint that configs use by default."""
        return write_checkpoint(self.folder / "tiny", **options)

    def config(self, requests, model="tiny", **top):
        path = self.folder / "config.toml"
        path.write_text(to_toml(requests, model=model, **top))
        return path

    def generate(self, requests, *flags, **top):
        """Runs with --json, and expects success."""
        outcome = main("run", self.config(requests, **top), "--json", *flags)
        self.assertEqual(outcome.status, 0, outcome.stderr)
        return outcome

    def assert_one_line(self, outcome, *fragments):
        self.assertEqual(outcome.status, 2, outcome.stderr)
        self.assertLen(outcome.stderr.splitlines(), 1, outcome.stderr)
        for fragment in fragments:
            self.assertIn(fragment, outcome.stderr)
