"""How far a student's distribution q is from a teacher's p, for each row.

`beta` is TRL's: 0 gives KL(p, q), 1 gives KL(q, p), and between them it is the generalised
Jensen-Shannon divergence of Agarwal et al. (2023), arXiv:2306.13649.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.ops.cutoff import scaled_logits
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.sampling.transforms import differentiated_as
from jaxdecode.scoring.logprobs import is_padding
from jaxdecode.scoring.sums import distribution
from jaxdecode.scoring.teacher import MOST_LISTED_MASS

_LEAST_REMAINDER = 1e-7  # float32 cannot tell a smaller one from 1 less the listed probabilities.
_ROUNDED_REMAINDER = 1e-5  # What rounding can leave of a list that has all of the mass.


class Softmax(NamedTuple):
    """Logprobs are `scaled - log_mass`. Only `scaled` has a gradient."""

    scaled: jax.Array  # [rows, outcomes]. -inf where banned.
    log_mass: jax.Array  # [rows]. NaN in a bad row.

    @classmethod
    def of_row(
        cls,
        logits: jax.Array,
        cutoff: Cutoff,
        settings: SamplingSettings,
        vocabulary: VocabularySplit,
    ) -> "Softmax":
        scaled = scaled_logits(cutoff, settings, logits, vocabulary.ids(logits.shape[1])[None])
        return cls(scaled, jnp.where(jnp.isnan(cutoff.top), jnp.nan, jnp.log(cutoff.mass)))

    @classmethod
    def of_few(cls, scaled: jax.Array) -> "Softmax":
        return cls(scaled, jax.nn.logsumexp(lax.stop_gradient(scaled), axis=1))


def divergence(
    teacher: Softmax, student: Softmax, beta: float, vocabulary: VocabularySplit = WHOLE
) -> jax.Array:
    """It is NaN if either row is bad. Where it is not finite, it has no gradient."""
    if beta == 1:
        return divergence(student, teacher, 0, vocabulary)
    log_p, log_q = lax.stop_gradient([x.scaled - x.log_mass[:, None] for x in (teacher, student)])
    p, q = jnp.exp(log_p), jnp.exp(log_q)

    def kl(weights: jax.Array, log_ratios: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From a fixed distribution, and its gradient in the logits that gave the `weights`."""
        log_ratios = jnp.where(weights > 0, log_ratios, 0.0)
        value = vocabulary.sum((weights * log_ratios).sum(1))
        return value, weights * (log_ratios - value[:, None])

    if beta == 0:
        (value, of_teacher), of_student = kl(p, log_p - log_q), q - p
    else:
        # As a ratio to the larger of the two, the mixture has a logarithm that is 0 if they agree.
        larger, gap = jnp.maximum(p, q), log_p - log_q
        mixture = jnp.where(p == q, p, beta * p + (1 - beta) * q)
        log_share = jnp.log(jnp.where(mixture > 0, mixture / larger, 1.0))
        kl_p, of_teacher = kl(p, jnp.minimum(gap, 0) - log_share)
        kl_q, of_student = kl(q, jnp.minimum(-gap, 0) - log_share)
        value = beta * kl_p + (1 - beta) * kl_q
        of_teacher, of_student = beta * of_teacher, (1 - beta) * of_student

    bad = jnp.isnan(teacher.log_mass + student.log_mass)
    value = jnp.where(bad, jnp.nan, jnp.maximum(value, 0.0))  # Rounding could leave it below 0.
    finite = jnp.isfinite(value)
    # The teacher's side moves with the temperature, which divides both.
    sides = (of_teacher, teacher.scaled), (of_student, student.scaled)
    linear = sum((jnp.where(finite[:, None], slopes, 0.0) * x).sum(1) for slopes, x in sides)
    return differentiated_as(lambda x: x, value, jnp.where(finite, vocabulary.sum(linear), 0.0))


def top_outcomes(
    logits: jax.Array,
    cutoff: Cutoff,
    tokens: jax.Array,
    logprobs: jax.Array,
    settings: SamplingSettings,
    backend: Backend,
) -> tuple[Softmax, Softmax]:
    """The teacher and the student, over the teacher's `tokens[rows, K]` and then all the others."""
    vocabulary, width = backend.vocabulary, logits.shape[1]
    size = width * vocabulary.shards
    tokens, logprobs = lax.sort((tokens, logprobs), num_keys=1)
    known = (tokens >= 0) & (tokens < size)
    # `top_logprobs` gives a bad row NaN and no token.
    bad = (~known & ~is_padding(tokens)).any(1) | (jnp.isnan(logprobs).any(1) & ~known.any(1))
    previous = jnp.pad(tokens, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    ids = jnp.where(known & (tokens > previous), tokens, -1)

    # The student's remainder has a maximum of its own, so it is right however small it is.
    places = jnp.where(ids >= 0, ids - vocabulary.offset(width), -1)
    others = jax.vmap(
        lambda x, at: x.at[at].set(-jnp.inf, mode="drop", wrap_negative_indices=False)
    )(logits, places)
    rest = distribution(others, None, settings, backend, stores=True)
    has_rest = ~jnp.isnan(rest.cutoff.top)
    best = jnp.where(has_rest, rest.cutoff.top, -jnp.inf)
    of_rest = scaled_logits(cutoff, settings, best[:, None], rest.cutoff.cut.last[:, None])
    of_rest += jnp.log(jnp.where(has_rest, rest.sums.mass, 1.0))[:, None]
    own = jnp.where(ids >= 0, vocabulary.take(logits, ids), -jnp.inf)
    student = jnp.concatenate([scaled_logits(cutoff, settings, own, ids), of_rest], axis=1)

    logprobs = jnp.where(ids >= 0, logprobs, -jnp.inf)
    mass = jnp.exp(logprobs).sum(1)
    bad |= mass > MOST_LISTED_MASS
    remainder = jnp.maximum(1 - mass, _LEAST_REMAINDER)
    is_whole = ((ids >= 0).sum(1) == size) | (~has_rest & (remainder < _ROUNDED_REMAINDER))
    remainder = jnp.where(bad, jnp.nan, jnp.where(is_whole, 0.0, remainder))
    teacher = jnp.concatenate([logprobs, jnp.log(remainder)[:, None]], axis=1)
    return Softmax.of_few(teacher), Softmax.of_few(student)
