"""Turns the config that transformers has read into our networks, or says why they cannot run it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from jaxdecode.demo.models.layers import Layers
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.models.rope import Llama3Scaling
from jaxdecode.demo.models.vision import VisionTower
from jaxdecode.demo.table import Count, String, Strings, Table, integers, keys_of

# By `model_type`, what each language model adds to a Llama.
_ADDITIONS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
}
_RopeType = Annotated[Literal["default", "llama3"], Meta(description='"default" or "llama3"')]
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
    text = config.table("text_config", {})
    for table, kinds in ((config, (*_ADDITIONS, _VISION_TYPE)), (text, _ADDITIONS)):
        if (
            kind := table.get("model_type", String, "llama" if table is text else None)
        ) not in kinds:
            raise table.error(
                f"the architecture {kind!r} is unsupported; the demo runs 'llama' (such as SmolLM2 "
                "and Llama 3), 'qwen2', 'qwen3' and 'idefics3' (such as SmolVLM)."
            )
    for table in (config, text, config.table("vision_config", {})):
        table.get("num_hidden_layers", Layers, 1)
        table.get("num_labels", Annotated[int, integers(0, 1 << 22)], 0)


def networks(config: Table) -> tuple[Llama, VisionTower | None]:
    _require(config, {"quantization_config": None})
    if config.entries["model_type"] != _VISION_TYPE:
        return _language_model(config), None
    llama = _language_model(config.table("text_config"))
    _require(config.table("vision_config"), _VISION_SETTINGS)
    return llama, VisionTower.from_table(config, llama.hidden_size)


def _language_model(config: Table) -> Llama:
    _require(config, _TEXT_SETTINGS)
    rope = config.table("rope_parameters")
    _require(rope, {"partial_rotary_factor": 1.0})
    if set(config.get("layer_types", Strings, ())) - {"full_attention"}:
        raise config.wrong(
            "layer_types", 'all "full_attention", the only kind that the demo supports'
        )
    if (length := "original_max_position_embeddings") in config:  # It overrides the inner one.
        rope = Table(rope.entries | {length: config.get(length, Count)}, rope.where)
    scaling = rope.read(Llama3Scaling) if rope.get("rope_type", _RopeType) == "llama3" else None
    if scaling and scaling.high_freq_factor < scaling.low_freq_factor:
        raise rope.wrong("high_freq_factor", "at least low_freq_factor")
    return dataclasses.replace(
        Llama.from_table(config),
        rope_theta=rope.get("rope_theta", keys_of(Llama)["rope_theta"]),
        rope_scaling=scaling,
        **_ADDITIONS[config.entries["model_type"]],
    )


def _require(table: Table, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key in table and table.entries[key] != value:
            raise table.wrong(key, f"{json.dumps(value)}, the only value that the demo supports")
