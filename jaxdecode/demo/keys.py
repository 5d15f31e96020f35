"""The keys of a request. Configs are checked against them, and each is a flag of `run`."""

from typing import Literal, NamedTuple

from jaxdecode.core.settings import PENALTIES, SAMPLING
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.rules.registry import KEYWORDS, REQUEST_DEFAULTS
from jaxdecode.sampling.fields import Range


class Key(NamedTuple):
    """On the command line, "texts" are given by repeating the flag, and "toml" as in a config."""

    kind: Literal["text", "texts", "integer", "number", "flag", "toml"]
    help: str


def _setting(limits: Range) -> Key:
    return Key("integer" if limits.is_integer else "number", f"{limits.off:g} is off")


def _constraint(keyword: Keyword) -> Key:
    purpose = keyword.doc[0].lower() + keyword.doc[1:].rstrip(".").replace("`", "")
    return Key(
        "toml" if keyword.rank else "number" if keyword.kind is Kind.REAL else "integer", purpose
    )


PENALTY_KEYS = {name: f"{name}_penalty" for name in PENALTIES}
PROMPT_KEYS = {
    "prompt": Key("text", "the text to answer or continue; - reads standard input"),
    "prompt_ids": Key("toml", "token ids in place of a text, like [1, 2]"),
    "prompt_length": Key("integer", "that many random ids in place of a text"),
}
# A beam search takes none of these.
SAMPLING_KEYS = {
    **{name: _setting(limits) for name, limits in SAMPLING.items() if name != "temperature"},
    "seed": Key("integer", "the same seed gives the same text"),
    "stop": Key("texts", "end before this text"),
}
BEAM_KEYS = {
    "length_penalty": Key("number", "for beams: the power of the length that divides a score"),
    "early_stopping": Key("toml", "for beams: true, false or never"),
    "renormalize": Key("flag", "for beams: renormalise the logprobs after the constraints"),
}
REQUEST_KEYS = {
    **PROMPT_KEYS,
    "system": Key("text", "a system message for the chat template"),
    "chat": Key("flag", "make the prompt a user's turn in the chat template"),
    "images": Key("texts", "a picture file, which comes before the text"),
    "max_new_tokens": Key("integer", "the most tokens to generate"),
    "choices": Key("texts", "an answer that it may give; it then gives no other"),
    "temperature": Key("number", "0 is greedy"),
    **SAMPLING_KEYS,
    **{key: _setting(PENALTIES[name]) for name, key in PENALTY_KEYS.items()},
    **{name: _constraint(KEYWORDS[name]) for name in REQUEST_DEFAULTS},
    "bias": Key("toml", "what to add to logits, by token id, like {5 = 2.0, 7 = -inf}"),
    "num_beams": Key("integer", "search this many beams, in place of sampling"),
    **BEAM_KEYS,
}
