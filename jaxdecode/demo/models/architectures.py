"""Turns the config that transformers has read into our networks, or says why they cannot run it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from jaxdecode.demo.models.layers import MAX_LAYERS, MAX_SIZE
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.models.rope import Llama3Scaling
from jaxdecode.demo.models.vision import VisionTower
from jaxdecode.demo.table import Table

# By `model_type`, what each language model adds to a Llama.
_ADDITIONS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
}
_VISION_TYPE = "idefics3"
# Settings that change what a model computes, each with the only value that is implemented.
_TEXT_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "sliding_window": None,
    "attention_chunk_size": None,
    "is_causal": True,
    "quantization_config": None,
}
_VISION_SETTINGS = {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}


def check_before_parsing(config: Table) -> None:
    """Refuses what transformers should not even try. It makes a list entry per layer and label."""
    if (kind := config.string("model_type")) not in (*_ADDITIONS, _VISION_TYPE):
        raise config.error(
            f"the architecture {kind!r} is unsupported; the demo runs 'llama' (such as SmolLM2 and "
            "Llama 3), 'qwen2', 'qwen3' and 'idefics3' (such as SmolVLM)."
        )
    config.table("text_config", {}).choice("model_type", _ADDITIONS, "llama")
    for table in (config, config.table("text_config", {}), config.table("vision_config", {})):
        table.integer("num_hidden_layers", 1, high=MAX_LAYERS)
        table.integer("num_labels", 0, low=0, high=MAX_SIZE)


def networks(config: Table) -> tuple[Llama, VisionTower | None]:
    _require(config, {"quantization_config": None})
    if config.string("model_type") != _VISION_TYPE:
        return _language_model(config), None
    llama = _language_model(config.table("text_config"))
    _require(config.table("vision_config"), _VISION_SETTINGS)
    return llama, VisionTower.from_table(config, llama.hidden_size)


def _language_model(config: Table) -> Llama:
    _require(config, _TEXT_SETTINGS)
    rope = config.table("rope_parameters")
    _require(rope, {"partial_rotary_factor": 1.0})
    if set(config.strings("layer_types")) - {"full_attention"}:
        raise config.wrong(
            "layer_types", 'all "full_attention", the only kind that the demo supports'
        )
    if (length := "original_max_position_embeddings") in config:  # It overrides the inner one.
        rope = Table(rope.entries | {length: config.integer(length)}, rope.where)
    is_scaled = rope.choice("rope_type", ("default", "llama3")) == "llama3"
    return dataclasses.replace(
        Llama.from_table(config),
        rope_theta=rope.number("rope_theta", low=1),
        rope_scaling=Llama3Scaling.from_table(rope) if is_scaled else None,
        **_ADDITIONS[config.string("model_type")],
    )


def _require(table: Table, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key in table and table.get(key) != value:
            raise table.wrong(key, f"{json.dumps(value)}, the only value that the demo supports")
