"""Never completes an n-gram for the second time."""

import jax

from jaxdecode.core.history import History, repeats_in
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.sampling.fields import Keyword, Kind
from jaxdecode.xla.repeats import LONGEST_REPEAT


class NoRepeatNgram(KeywordRule):
    no_repeat_ngram: jax.Array = Keyword(
        Kind.INTEGER,
        "Bans each token that would complete an n-gram that the prompt and output already hold. "
        f"0 is off, and the limit is {LONGEST_REPEAT}.",
        off=0,
        low=0,
        high=LONGEST_REPEAT,
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        n = self.no_repeat_ngram
        return repeats_in(history, most=n - 1).ending_ngrams(n)
