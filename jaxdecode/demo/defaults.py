"""The request keys that a checkpoint's `generation_config.json` stands for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxdecode
from jaxdecode.demo.request import FILTERS, KEYS, PENALTIES, SAMPLING_ONLY
from jaxdecode.demo.table import Flag, Table

NEW_TOKENS = 256
_LENGTHS = ("max_new_tokens", "max_length")
# The settings that a request key may come from, where they go by other names.
_SOURCES = {
    "bad_words": ("bad_words_ids", "suppress_tokens"),
    "banned_tokens": ("begin_suppress_tokens",),
    "bias": ("sequence_bias",),
    "forced_tokens": ("forced_bos_token_id", "forced_eos_token_id"),
    "max_new_tokens": _LENGTHS,
    "min_new_tokens": ("min_new_tokens", "min_length"),
    "no_repeat_ngram": ("no_repeat_ngram_size",),
    "renormalize": ("renormalize_logits",),
    "stop": ("stop_strings",),
}


def source(generation: Table, key: str) -> str:
    """Where the default of a request key is written, for an error."""
    names = [name for name in _SOURCES.get(key, ()) if name in generation] or [key]
    return f"{generation.where}: {' or '.join(names)}"


def default_length(generation: Table, prompt_len: int) -> int:
    """The checkpoint's `max_new_tokens`, however much memory or context that would take."""
    lengths = {name: generation.entries[name] for name in _LENGTHS if name in generation}
    return _keywords(generation, lengths, prompt_len)["max_new_tokens"] if lengths else NEW_TOKENS


def checkpoint_defaults(
    generation: Table, given: Mapping[str, Any], prompt_len: int, new_tokens: int
) -> dict[str, Any]:
    """The keys to go beneath those that are `given`, which may choose sampling or beams."""
    settings = generation.entries | _mode(generation, given)
    settings |= {"max_new_tokens": new_tokens, "max_length": None, "num_return_sequences": 1}
    stops = settings.pop("stop_strings", []) if settings.get("num_beams", 1) == 1 else []
    keywords = _keywords(generation, settings, prompt_len)
    keys = {PENALTIES.get(name, name): value for name, value in keywords.items()}
    if stops and "choices" not in given:
        keys["stop"] = [stops] if isinstance(stops, str) else stops
    if "bias" in keys:
        keys["bias"] = dict(zip(map(str, keys["bias_ids"]), keys["bias"], strict=True))
    return {key: value for key, value in keys.items() if key in KEYS or key == "rules"}


def _keywords(generation: Table, settings: Mapping[str, Any], prompt_len: int) -> dict[str, Any]:
    try:
        return jaxdecode.from_generation_config(settings, np.zeros((1, prompt_len), np.int32))
    except ValueError as error:
        raise generation.error(str(error).removeprefix("from_generation_config: ")) from None


def _mode(generation: Table, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that make the checkpoint search, sample or be greedy, as `given` implies."""
    if "num_beams" in given:  # Any number over 1 reads its settings for beams.
        return {"do_sample": False, "num_beams": 2}
    if given.get("temperature") == 0:
        return {"do_sample": False, "num_beams": 1}
    if given.keys() & {"temperature", *FILTERS} and not generation.get("do_sample", Flag, False):
        # No author has tuned this checkpoint under transformers' hidden top-k of 50.
        return {"do_sample": True, "num_beams": 1, "top_k": generation.entries.get("top_k", 0)}
    return {"num_beams": 1} if given.keys() & {"temperature", *SAMPLING_ONLY} else {}
