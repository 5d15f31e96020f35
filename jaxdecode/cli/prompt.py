"""Makes a job of the request that flags describe, with the checkpoint's settings beneath them."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxdecode.cli.flags import Flags, read_prompt
from jaxdecode.cli.terminal import note
from jaxdecode.demo.config import Config, Dtype, find_model
from jaxdecode.demo.defaults import checkpoint_defaults, default_length, source
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.model import Implementation, Job, Model
from jaxdecode.demo.request import PROMPTS, parse_request

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_WHERE = "the command line"
_IMAGE_PROMPT = "Describe this image."


def prepare(
    given: dict[str, Any], name: str | None, dtype: Dtype | None, implementation: Implementation
) -> tuple[Model, Job]:
    """Every mistake that the flags alone can show is reported before any download."""
    default_name = VISION_MODEL if "images" in given else TEXT_MODEL
    found = find_model(default_name if name is None else name, Path())
    if not given.keys() & PROMPTS:
        if "images" not in given:
            raise InputError("give --prompt, or a config. See jaxdecode run --help.")
        given = given | {"prompt": _IMAGE_PROMPT}
    request = parse_request(Flags.of_file({"chat": "prompt" in given} | given, _WHERE))
    if "prompt" in given:
        given = given | {"prompt": read_prompt(given["prompt"])}
        if not (given["prompt"].strip() or request.images):
            raise InputError("the prompt is empty.")
    for path in request.images:
        from jaxdecode.demo.models.images import read_image  # It needs the demo extra.

        read_image(path)

    config = Config(found, dtype=dtype or "float32", max_slots=1, round_shapes=True)
    model = Model(config, implementation)
    budget = max(config.token_budget, model.tokens_per_tile)
    model.config = dataclasses.replace(config, token_budget=budget)
    assert model.pretrained  # A flag cannot give a table of sizes.
    chats = "prompt" in given and (model.pretrained.has_chat_template or "system" in given)
    given = {"chat": chats} | given
    prompt = model.encode(parse_request(Flags({"max_new_tokens": 1} | given, _WHERE)))
    length = len(prompt[0])
    model.check_length(length, given.get("max_new_tokens", 1))
    generation = model.pretrained.checkpoint.generation

    def with_defaults(new_tokens: int) -> Flags:
        defaults = checkpoint_defaults(generation, given, length, new_tokens)
        sources = {key: source(generation, key) for key in defaults.keys() - given.keys()}
        return Flags(defaults | given, _WHERE, sources)

    if (new_tokens := given.get("max_new_tokens")) is None:
        wanted = min(default_length(generation, length), model.context_len - length)
        new_tokens = model.fitting_length(parse_request(with_defaults(wanted)), length)
        if new_tokens < wanted:
            note(f"max_new_tokens is cut from {wanted:,} to {new_tokens:,}, to fit the memory.")
    flags = with_defaults(new_tokens)
    return model, model.prepare(0, parse_request(flags), prompt, flags.name)
