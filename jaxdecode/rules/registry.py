"""Every constraint. The loops' keywords, `Request`, the slots and the config come from here."""

from jaxdecode.rules import (
    bad_words,
    banned_tokens,
    bias,
    dry,
    forced_tokens,
    min_new_tokens,
    no_repeat_ngram,
    thinking,
)
from jaxdecode.rules.base import Constraint

# Those whose lists are as long as the history come last, so that the lists end in their padding.
CONSTRAINTS: tuple[type[Constraint], ...] = (
    bias.Bias,
    min_new_tokens.MinNewTokens,
    bad_words.BadWords,
    banned_tokens.BannedTokens,
    forced_tokens.ForcedTokens,
    thinking.Thinking,
    no_repeat_ngram.NoRepeatNgram,
    dry.Dry,
)
KEYWORDS = {name: k for cls in CONSTRAINTS for name, k in cls.keywords().items()}
REQUEST_DEFAULTS = {name: x for cls in CONSTRAINTS for name, x in cls.request_defaults().items()}
SIZES = {size.name: size for cls in CONSTRAINTS for size in cls.sizes()}


# Type checkers cannot follow the above, so each constraint spells its keywords out for them too.


class RequestKeywords(
    min_new_tokens.Keywords,
    bad_words.Keywords,
    banned_tokens.Keywords,
    forced_tokens.Keywords,
    thinking.Keywords,
    no_repeat_ngram.Keywords,
    dry.Keywords,
):
    """But for `bias`, which a request gives in another form."""


class LoopKeywords(bias.Keywords, RequestKeywords):
    """Of `generate` and `beam_search`."""


class BatcherKeywords(bias.Sizes, bad_words.Sizes, banned_tokens.Sizes, dry.Sizes):
    """The room in a slot."""
