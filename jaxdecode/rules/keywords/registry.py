"""Every rule that keywords make. The loops' signatures, `Request` and the slots come from here."""

from typing import TypedDict

from jaxdecode.core.checks import ArrayLike
from jaxdecode.rules.keywords.bad_words import BadWords
from jaxdecode.rules.keywords.banned_tokens import BannedTokens
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.bias import Bias
from jaxdecode.rules.keywords.dry import Dry
from jaxdecode.rules.keywords.forced_tokens import ForcedTokens
from jaxdecode.rules.keywords.min_new_tokens import MinNewTokens
from jaxdecode.rules.keywords.no_repeat_ngram import NoRepeatNgram
from jaxdecode.rules.keywords.thinking import Thinking

KEYWORD_RULES: tuple[type[KeywordRule], ...] = (
    Bias,
    MinNewTokens,
    BadWords,
    BannedTokens,
    ForcedTokens,
    Thinking,
    NoRepeatNgram,
    Dry,
)
KEYWORDS = {name: k for cls in KEYWORD_RULES for name, k in cls.keywords().items()}
REQUEST_DEFAULTS = {name: x for cls in KEYWORD_RULES for name, x in cls.request_defaults().items()}
SIZES = {size.name: size for cls in KEYWORD_RULES for size in cls.sizes()}


# The same names, for type checkers, which cannot follow the above.


class RequestKeywords(TypedDict, total=False):
    min_new_tokens: ArrayLike | None
    bad_words: ArrayLike | None
    banned_tokens: ArrayLike | None
    forced_tokens: ArrayLike | None
    thinking_limit: ArrayLike | None
    thinking_end: ArrayLike | None
    thinking_start: ArrayLike | None
    no_repeat_ngram: ArrayLike | None
    dry_multiplier: ArrayLike | None
    dry_base: ArrayLike | None
    dry_allowed: ArrayLike | None
    dry_breakers: ArrayLike | None


class LoopKeywords(RequestKeywords, total=False):
    bias_ids: ArrayLike | None
    bias: ArrayLike | None


class BatcherKeywords(TypedDict, total=False):
    max_biases: int
    max_bad_words: int
    max_bad_word_len: int
    max_banned_tokens: int
    max_dry_breakers: int
