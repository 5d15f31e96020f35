"""Never completes some sequences of tokens."""

from typing import TypedDict

import jax

from jaxdecode.core.checks import ArrayLike
from jaxdecode.rules.base import Constraint, constraint
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.rules.room import Size
from jaxdecode.xla.repeats import bad_word_ends


class Keywords(TypedDict, total=False):
    bad_words: ArrayLike | None


class Sizes(TypedDict, total=False):
    max_bad_words: int
    max_bad_word_len: int


@constraint
class BadWords(Constraint):
    bad_words: jax.Array = Keyword(
        "Sequences of ids, like [[1], [2, 3]]. The last of each is banned when the prompt and "
        "output end in the rest.",
        Kind.IDS,
        axes="words length",
        room=(
            Size("max_bad_words", 256, "The most `bad_words` in a request."),
            Size("max_bad_word_len", 16, "The most tokens in one of those."),
        ),
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        return bad_word_ends(history.newest(self.bad_words.shape[1]), self.bad_words)
