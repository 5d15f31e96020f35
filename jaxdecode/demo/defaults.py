"""The request keys that a checkpoint's `generation_config.json` stands for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxdecode
from jaxdecode.core.settings import SAMPLING
from jaxdecode.demo.keys import PENALTY_KEYS, REQUEST_KEYS, SAMPLING_KEYS
from jaxdecode.demo.table import Table

NEW_TOKENS = 256


def checkpoint_defaults(
    generation: Table, given: Mapping[str, Any], prompt_len: int, context_len: int
) -> dict[str, Any]:
    """The keys to go beneath those that are `given`, which may choose sampling or beams."""
    settings = generation.entries | _mode(generation, given)
    new_tokens = given.get("max_new_tokens") or _new_tokens(generation, prompt_len)
    settings["max_new_tokens"] = min(new_tokens, context_len - prompt_len)
    settings["num_return_sequences"] = 1
    stops = settings.pop("stop_strings", []) if settings.get("num_beams", 1) == 1 else []
    try:
        keywords = jaxdecode.from_generation_config(settings, np.zeros((1, prompt_len), np.int32))
    except ValueError as error:
        raise generation.error(str(error).removeprefix("from_generation_config: ")) from None

    keys = {PENALTY_KEYS.get(name, name): value for name, value in keywords.items()}
    if stops:
        keys["stop"] = [stops] if isinstance(stops, str) else stops
    if "bias" in keys:
        keys["bias"] = dict(zip(map(str, keys["bias_ids"]), keys["bias"], strict=True))
    return {key: value for key, value in keys.items() if key in REQUEST_KEYS}


def _mode(generation: Table, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that make the checkpoint search, sample or be greedy, as `given` implies."""
    if "num_beams" in given:  # Any number over 1 reads its settings for beams.
        return {"do_sample": False, "num_beams": 2}
    if given.get("temperature") == 0:
        return {"do_sample": False, "num_beams": 1}
    if given.keys() & SAMPLING and not generation.flag("do_sample", False):
        # No author has tuned this checkpoint under transformers' hidden top-k of 50.
        return {"do_sample": True, "num_beams": 1, "top_k": generation.get("top_k", 0)}
    return {"num_beams": 1} if given.keys() & {*SAMPLING, *SAMPLING_KEYS} else {}


def _new_tokens(generation: Table, prompt_len: int) -> int:
    if "max_length" in generation and "max_new_tokens" not in generation:
        if (room := generation.integer("max_length") - prompt_len) < 1:
            need = f"over the prompt's {prompt_len} tokens, or give max_new_tokens"
            raise generation.wrong("max_length", need)
        return room
    return generation.integer("max_new_tokens", NEW_TOKENS)
