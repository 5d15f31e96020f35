"""Never completes some sequences of tokens."""

import jax

from jaxdecode.core.history import History
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.sampling.fields import Keyword, Kind, Size
from jaxdecode.xla.repeats import bad_word_ends


class BadWords(KeywordRule):
    bad_words: jax.Array = Keyword(
        Kind.IDS,
        "Sequences of ids, like [[1], [2, 3]]. The last of each is banned when the prompt and "
        "output end in the rest.",
        axes="words length",
        room=(
            Size("max_bad_words", 256, "The most `bad_words` in a request."),
            Size("max_bad_word_len", 16, "The most tokens in one of those."),
        ),
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        return bad_word_ends(history.newest(self.bad_words.shape[1]), self.bad_words)
