"""Gives a draw whose survivors fit in `kept` the very logprobs that a replay of it will find.

Each backend adds up the survivors' weights in the order of its own search, and with its own `exp`.
A replay has only the list. So the list is weighed again here, by the functions that a replay calls.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.op import Op
from jaxdecode.ops.cutoff import exact_sum, normalised, scaled_logits, weigh
from jaxdecode.sampling.report import Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.transforms import differentiated_as


def as_replayed(step: Step, settings: SamplingSettings) -> Step:
    """For a step that reports the filtered distribution, and has `kept`."""
    lists = step.kept_logits, step.kept, step.top_logprobs
    logprob, top = _replayed(*lists, step.token, step.logprob, step.cutoff, settings)
    return step._replace(logprob=logprob, top_logprobs=top)


def _replayed_rows(
    logits: jax.Array,
    kept: jax.Array,
    top: jax.Array | None,
    token: jax.Array,
    logprob: jax.Array,
    cutoff: Cutoff,
    settings: SamplingSettings,
) -> tuple[jax.Array, jax.Array | None]:
    logits, cutoff, settings = lax.stop_gradient((logits, cutoff, settings))
    scaled = scaled_logits(cutoff, settings, jnp.where(kept >= 0, logits, -jnp.inf), kept)
    own = jnp.where(kept == token[:, None], scaled, 0.0).sum(1)
    # Weighed as they are, since to scale them again would take a GPU another launch.
    weights, _ = weigh(cutoff._replace(top=jnp.zeros_like(own)), SamplingSettings(), scaled, kept)
    mass, fits = exact_sum(weights), kept[:, 0] >= 0

    def replaced(old: jax.Array, new: jax.Array, where: jax.Array) -> jax.Array:
        return differentiated_as(lambda x: x, jnp.where(where, new, old), old)

    if top is not None:
        best = jnp.pad(scaled, ((0, 0), (0, top.shape[1])), constant_values=-jnp.inf)
        top = replaced(top, normalised(best[:, : top.shape[1]], mass[:, None]), fits[:, None])
    return replaced(logprob, normalised(own, mass), fits), top


_replayed = Op(
    "kept_logprobs",
    "logits[K] kept[K] top[n] token[] logprob[] cutoff[] settings[]",
    _replayed_rows,
)
