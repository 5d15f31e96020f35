"""A `[[request]]` of a config. Each key is also a flag of `run`, with the help that it has here."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

import jaxdecode
from jaxdecode.demo.table import (
    FLOAT32_MAX,
    Count,
    Flag,
    Natural,
    String,
    Strings,
    Table,
    TokenIds,
    integers,
    keys_of,
    numbers,
)

MAX_SEED = 2**32 - 1  # Larger seeds would give the keys of smaller ones.
_Padded = tuple[Annotated[int, integers(-1)], ...]
_Ids = Annotated[_Padded, Meta(description="a list of token ids, like [1, 2]")]
_IdLists = Annotated[
    tuple[_Padded, ...], Meta(description="a list of lists of token ids, like [[1], [2, 3]]")
]
_Bias = Annotated[
    dict[Natural, Annotated[float, Meta(le=FLOAT32_MAX)]] | None,
    Meta(description="a table of numbers by token id, like { 5 = 2.0, 7 = -inf }"),
]
_EarlyStopping = Annotated[bool | Literal["never"], Meta(description='true, false or "never"')]


@dataclasses.dataclass(frozen=True)
class RequestConfig:
    position: int  # Among the requests. Samples share their first one's, and so a random prompt.
    rules: Sequence[jaxdecode.Rule] = ()  # Only a checkpoint's defaults, for a prompt, give any.
    prompt: Annotated[String, "the text to answer or continue; - reads standard input"] = None
    prompt_ids: Annotated[TokenIds, "token ids in place of a text, like [1, 2]"] = ()
    prompt_length: Annotated[Count, "that many random ids in place of a text"] = 0
    system: Annotated[String, "a system message for the chat template"] = None
    chat: Annotated[Flag, "make the prompt a user's turn in the chat template"] = False
    images: Annotated[Strings, "a picture file, which comes before the text"] = ()
    max_new_tokens: Annotated[Count, "the most tokens to generate"] = 32
    choices: Annotated[Strings, "an allowed answer; the model gives one of these"] = ()
    stop: Annotated[Strings, "end before this text"] = ()

    temperature: Annotated[float, numbers(0), "0 is greedy"] = 1.0
    top_k: Annotated[int, integers(-1), "0 is off"] = 0  # Some engines write off as -1.
    top_p: Annotated[float, numbers(0, 1), "1 is off"] = 1.0
    min_p: Annotated[float, numbers(0, 1), "0 is off"] = 0.0
    seed: Annotated[int, integers(0, MAX_SEED), "the same seed gives the same text"] = 0
    repetition_penalty: Annotated[float, numbers(1e-6), "1 is off"] = 1.0
    frequency_penalty: Annotated[float, numbers(), "0 is off"] = 0.0
    presence_penalty: Annotated[float, numbers(), "0 is off"] = 0.0

    bias: Annotated[_Bias, "what to add to logits, by token id, like {5 = 2.0, 7 = -inf}"] = None
    bad_words: Annotated[_IdLists, "sequences of ids to ban, like [[1], [2, 3]]"] = ()
    banned_tokens: Annotated[_IdLists, "the ids to ban at each step, like [[], [2, 3]]"] = ()
    forced_tokens: Annotated[_Ids, "an id for each step, or -1 for none, like [5, -1, 7]"] = ()
    min_new_tokens: Annotated[Natural, "the tokens that must come before an EOS or a stop"] = 0
    no_repeat_ngram: Annotated[int, integers(0, 128), "repeat no n-gram this long; 0 is off"] = 0
    thinking_limit: Annotated[int, integers(-1), "the most tokens of thinking; -1 is off"] = -1
    thinking_start: Annotated[Natural, "the id that starts a model's thinking"] = -1
    thinking_end: Annotated[Natural, "the id that ends it"] = -1
    dry_multiplier: Annotated[float, numbers(0), "the penalty on repeated passages; 0 is off"] = 0.0
    dry_base: Annotated[float, numbers(1), "its growth with each token of a repeat"] = 1.75
    dry_allowed: Annotated[int, integers(1, 128), "a shorter repeat than this is not penalised"] = 2
    dry_breakers: Annotated[_Ids, "ids that end a repeat, such as a newline's"] = ()

    # Each beam holds a copy of the KV cache. A length to a higher power can overflow float32.
    num_beams: Annotated[int, integers(1, 1024), "search this many beams, in place of sampling"] = 0
    length_penalty: Annotated[float, numbers(-8, 8), "for beams: higher favours longer ones"] = 1.0
    early_stopping: Annotated[_EarlyStopping, "for beams: true, false or never"] = False
    renormalize: Annotated[Flag, "for beams: renormalise logprobs after the constraints"] = False

    def changed(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of `keys` that are not at their defaults, which are also the library's."""
        return {k: getattr(self, k) for k in keys if getattr(self, k) != getattr(RequestConfig, k)}


KEYS = keys_of(RequestConfig)
PROMPTS = ("prompt", "prompt_ids", "prompt_length")
FILTERS = ("top_k", "top_p", "min_p")
SAMPLING_ONLY = (*FILTERS, "seed", "stop")
BEAMS_ONLY = ("length_penalty", "early_stopping", "renormalize")
PENALTIES = {name: f"{name}_penalty" for name in ("repetition", "frequency", "presence")}
THINKING = ("thinking_limit", "thinking_start", "thinking_end")
ID_LISTS = ("bad_words", "banned_tokens", "forced_tokens", "dry_breakers")
_DRY = ("dry_multiplier", "dry_base", "dry_allowed")
# The library's loops take these as they are.
CONSTRAINTS = ("min_new_tokens", "no_repeat_ngram", *ID_LISTS, *THINKING, *_DRY)


def parse_request(table: Table, position: int = 0, folder: Path = Path()) -> RequestConfig:
    """Its paths are relative to `folder`."""
    request = table.read(RequestConfig, position=position, seed=position)
    _check_prompt(table, request)
    if "choices" in table:
        table.forbid(["stop"], f"would cut an answer short; remove it, or {table.name('choices')}")
        if not request.choices:
            raise table.wrong("choices", "a list of at least one string")
    if request.num_beams:
        conflict = f"does not apply to a beam search; remove it, or {table.name('num_beams')}"
        table.forbid([*SAMPLING_ONLY, "samples"], conflict)
        if request.temperature not in (0, 1):
            table.forbid(["temperature"], conflict)
    else:
        table.forbid(BEAMS_ONLY, f"applies only with {table.name('num_beams')}")
    images = tuple(str(path_in(folder, name)) for name in request.images)
    for path in images:
        if not os.path.isfile(path):
            raise table.error(f"there is no image file {path}.")
    return dataclasses.replace(request, images=images, rules=table.entries.get("rules", ()))


def path_in(folder: Path, name: str) -> Path:
    return folder / (name if "\0" in name else os.path.expanduser(name))  # A NUL names nothing.


def _check_prompt(table: Table, request: RequestConfig) -> None:
    given, name = [key for key in PROMPTS if key in table], table.name
    if not given:
        raise table.error(f"{name('prompt')} is missing.")
    if len(given) > 1:
        raise table.error(f"give {name(given[0])} or {name(given[1])}, not both.")
    if not request.chat:
        table.forbid(["system"], f"applies only to a {name('prompt')} with {name('chat')}")
    elif request.prompt is None:
        table.forbid(["chat"], f"applies to {name('prompt')}, not to {name(given[0])}")
