"""The request keys that a checkpoint's `generation_config.json` stands for."""

from collections.abc import Collection
from typing import Any

import numpy as np

import jaxdecode
from jaxdecode.core.settings import SAMPLING
from jaxdecode.demo.keys import PENALTY_KEYS, REQUEST_KEYS, SAMPLING_KEYS
from jaxdecode.demo.table import Table

NEW_TOKENS = 256


def checkpoint_defaults(
    generation: Table, given: Collection[str], prompt_len: int, context_len: int
) -> dict[str, Any]:
    """The keys to go beneath those that are `given`, which may choose sampling or beams."""
    settings, given = dict(generation.entries), set(given)
    if "num_beams" in given:
        settings |= {"do_sample": False, "num_beams": max(generation.integer("num_beams", 1), 2)}
    elif given & {*SAMPLING, *SAMPLING_KEYS}:
        settings["num_beams"] = 1
        if given & {*SAMPLING} and not settings.get("do_sample"):
            # No author has tuned this checkpoint under transformers' hidden top-k of 50.
            settings |= {"do_sample": True, "top_k": settings.get("top_k", 0)}
    if "max_new_tokens" in given or not settings.keys() & {"max_new_tokens", "max_length"}:
        settings["max_new_tokens"] = NEW_TOKENS
    settings["num_return_sequences"] = 1
    try:
        keywords = jaxdecode.from_generation_config(settings, np.zeros((1, prompt_len), np.int32))
    except ValueError as error:
        raise generation.error(str(error).removeprefix("from_generation_config: ")) from None

    keys = {PENALTY_KEYS.get(name, name): value for name, value in keywords.items()}
    keys["max_new_tokens"] = min(keys["max_new_tokens"], context_len - prompt_len)
    if "bias" in keys:
        keys["bias"] = dict(zip(map(str, keys["bias_ids"]), keys["bias"], strict=True))
    return {key: value for key, value in keys.items() if key in REQUEST_KEYS}
