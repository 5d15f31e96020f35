"""Never completes an n-gram for the second time."""

from typing import TypedDict

import jax

from jaxdecode.core.checks import ArrayLike
from jaxdecode.rules.base import Constraint, constraint
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.xla.repeats import LONGEST_REPEAT


class Keywords(TypedDict, total=False):
    no_repeat_ngram: ArrayLike | None


@constraint
class NoRepeatNgram(Constraint):
    no_repeat_ngram: jax.Array = Keyword(
        "Bans each token that would complete an n-gram that the prompt and output already hold. "
        f"0 is off, and the limit is {LONGEST_REPEAT}.",
        Kind.INTEGER,
        off=0,
        low=0,
        high=LONGEST_REPEAT,
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        n = self.no_repeat_ngram
        return history.repeats(most=n - 1).ending_ngrams(n)
