"""The keys of a request. Configs are checked against them, and each is a flag of `run`."""

from typing import Literal, NamedTuple

from jaxdecode.core.settings import PENALTIES, SAMPLING
from jaxdecode.sampling.fields import Range


class Key(NamedTuple):
    """On the command line, "texts" are given by repeating the flag, and "toml" as in a config."""

    kind: Literal["text", "texts", "integer", "number", "flag", "toml"]
    help: str


def _setting(limits: Range) -> Key:
    return Key("integer" if limits.is_integer else "number", f"{limits.off:g} is off")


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
    "temperature": Key("number", "0 is greedy"),
    **SAMPLING_KEYS,
    **{key: _setting(PENALTIES[name]) for name, key in PENALTY_KEYS.items()},
    "bias": Key("toml", "what to add to logits, by token id, like {5 = 2.0, 7 = -inf}"),
    "min_new_tokens": Key("integer", "hold off the EOS and stops for this many tokens"),
    "no_repeat_ngram": Key("integer", "never repeat this many tokens in a row"),
    "bad_words": Key("toml", "sequences of ids never to complete, like [[1], [2, 3]]"),
    "forced_tokens": Key("toml", "an id for each step, or -1 for a free one, like [5, -1, 7]"),
    "banned_tokens": Key("toml", "the ids to ban at each step, like [[], [2, 3]]"),
    "thinking_limit": Key("integer", "force the end of thinking after this many tokens"),
    "thinking_end": Key("integer", "the id that ends thinking"),
    "num_beams": Key("integer", "search this many beams, in place of sampling"),
    **BEAM_KEYS,
}
