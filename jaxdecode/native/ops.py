"""The native side of each op: functions of `[rows, ...]` arrays, as the kernels are."""

import dataclasses
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdecode.native.custom_call import custom_call
from jaxdecode.sampling import noise
from jaxdecode.sampling.automaton import Place, Tables, mask_words
from jaxdecode.sampling.beams import from_stored_scores
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.ranking import INF_ORDINAL, Cut, flushed, to_ordinal
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings

# Up to these widths, XLA's fused loops take less time than the call spends on each row.
_SHORT_ARGMAX, _SHORT_BEAM = 16, 64
_MANY_BEAMS = 16  # The call scores fewer in less time than XLA takes to start those loops.
_LOGITS_PER_THREAD = 1 << 18  # Fewer are not worth waking a thread for.


def sample(logits: jax.Array, keys: noise.Key, settings: SamplingSettings) -> jax.Array:
    if settings.greedy and logits.shape[1] <= _SHORT_ARGMAX and not jax.tree.leaves(settings):
        return _argmax_by_columns(logits)
    return next_token(logits, keys, settings, Edits(), Penalties(), report=Report()).token


def cutoff(logits: jax.Array, settings: SamplingSettings) -> Cutoff:
    arguments = {"logits": logits, **_arguments(settings)}
    return _as_cutoff(custom_call("next_token", arguments, _cutoff_types(len(logits))))


def cutoff_and_moment(
    logits: jax.Array, settings: SamplingSettings, bans: jax.Array | None
) -> tuple[Cutoff, jax.Array]:
    arguments = {"logits": logits, **_arguments(settings), "banned_ids": bans}
    types = _cutoff_types(len(logits))
    results = custom_call("next_token", arguments, types | {"moment": types["mass"]})
    return _as_cutoff(results), results["moment"]


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
) -> Step:
    if edits.bias is not None and edits.bias_ids is not None:
        shape = len(edits.bias), edits.bias_ids.shape[1]
        edits = dataclasses.replace(edits, bias=jnp.broadcast_to(jnp.float32(edits.bias), shape))
    arguments = keys._asdict() | _arguments(settings) | vars(edits) | vars(penalties)
    arguments["reports_raw"] = report.of == "raw"
    types = Step.types(report, logits.shape[0])._asdict()
    if has_cutoff := types.pop("cutoff") is not None:
        types |= _cutoff_types(len(logits))
    types["scaled"], types["top_scaled"] = types.pop("logprob"), types.pop("top_logprobs")
    results = custom_call("next_token", {"logits": logits, **arguments}, types)
    step = Step._make(map(results.get, Step._fields))
    if not has_cutoff:
        return step
    log_mass = jnp.log(results["mass"])
    return step._replace(
        logprob=jnp.where(step.token < 0, 0.0, results["scaled"] - log_mass),
        top_logprobs=results["top_scaled"] - log_mass[:, None] if report.top_n else None,
        cutoff=_as_cutoff(results),
    )


def top_k(x: jax.Array, *, k: int, flush: bool) -> tuple[jax.Array, ...]:
    types = _with_k(x.shape[0], k, values=x.dtype, indices=jnp.int32)
    return tuple(custom_call("top_k", {"logits": x, "flush": flush}, types).values())


def beam_top_k(
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None = None,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    requests, beams, width = logits.shape
    if width <= _SHORT_BEAM and requests * beams >= _MANY_BEAMS:
        return from_stored_scores(
            top_k, _log_masses, logits, beam_scores, bitmask, shifts, k, normalize
        )
    # A thread takes a whole request, so a few requests are split into parts of some beams each.
    threads = min(os.cpu_count() or 1, logits.size // _LOGITS_PER_THREAD)
    parts = next((n for n in range(1, beams) if beams % n == 0 and n * requests >= threads), beams)
    arrays = {"logits": logits, "beam_scores": beam_scores, "bitmask": bitmask, "shifts": shifts}
    arrays = jax.tree.map(lambda x: x.reshape(requests * parts, -1, *x.shape[2:]), arrays)
    types = _with_k(requests * parts, k, scores=jnp.float32, parents=jnp.int32, tokens=jnp.int32)
    arguments = {"logits": arrays["logits"], **arrays, "normalize": normalize}
    found = custom_call("beam_top_k", arguments, types).values()
    scores, parents, tokens = (x.reshape(requests, -1) for x in found)
    if parts == 1:
        return scores, parents, tokens
    # A tie goes to the earlier part, and the NaNs of a bad one rank first.
    scores, places = top_k(scores, k=k, flush=False)
    parents, tokens = (jnp.take_along_axis(x, places, axis=1) for x in (parents, tokens))
    return scores, jnp.where(parents < 0, -1, parents + places // k * (beams // parts)), tokens


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    types = {"filtered": jax.ShapeDtypeStruct(probs.shape, probs.dtype)}
    return custom_call("min_p_filter", {"logits": probs, "min_p": min_p}, types)["filtered"]


def are_probabilities(probs: jax.Array) -> jax.Array:
    types = {"valid": jax.ShapeDtypeStruct(probs.shape[:1], jnp.int32)}
    return custom_call("are_probabilities", {"logits": probs}, types)["valid"] != 0


def draw_residual(
    logits: jax.Array,
    draft_probs: jax.Array,
    position: jax.Array,
    rejected: jax.Array,
    keys: noise.Key,
    cutoff: Cutoff,
    settings: SamplingSettings,
) -> jax.Array:
    arguments = {
        "logits": logits,
        "draft_probs": draft_probs,
        "position": position,
        "rejected": rejected.astype(jnp.int32),
        "words": keys.words,
        "temperature": settings.temperature,
        **_cutoff_fields(cutoff),
    }
    return custom_call("draw_residual", arguments, {"token": position})["token"]


def follow(states: jax.Array, tokens: jax.Array, tables: Tables, *, vocab_size: int) -> Place:
    types = dict.fromkeys(Place._fields, jax.ShapeDtypeStruct(states.shape, jnp.int32))
    return Place(**_walk("follow", {"states": states, "tokens": tokens}, tables, vocab_size, types))


def allowed(
    states: jax.Array,
    eos_ids: jax.Array,
    kind: jax.Array | None,
    tables: Tables,
    *,
    vocab_size: int,
) -> jax.Array:
    types = _with_k(len(states), mask_words(vocab_size), bitmask=jnp.uint32)
    arguments = {"states": states, "eos_ids": eos_ids, "kind": kind}
    return _walk("allowed", arguments, tables, vocab_size, types)["bitmask"]


def _log_masses(logits: jax.Array, maxima: jax.Array) -> jax.Array:
    """With the bits that the call for long beams finds, whatever the batch."""
    types = dict.fromkeys(("top", "log_mass"), maxima.ravel())
    results = custom_call("next_token", {"logits": logits.reshape(maxima.size, -1)}, types)
    return results["log_mass"].reshape(maxima.shape)


def _argmax_by_columns(logits: jax.Array) -> jax.Array:
    """The greedy tokens, in one loop that XLA vectorises over the rows."""
    top, *columns = jnp.unstack(to_ordinal(flushed(logits)), axis=1)
    token = jnp.zeros_like(top)
    for index, column in enumerate(columns, 1):
        top, token = jnp.maximum(top, column), jnp.where(column > top, index, token)
    return jnp.where(abs(top) < INF_ORDINAL, token, -1)


def _walk(
    handler: str,
    arguments: Mapping[str, jax.Array | None],
    tables: Tables,
    vocab_size: int,
    types: dict[str, jax.ShapeDtypeStruct],
) -> dict[str, jax.Array]:
    shared = tables._asdict() | {"starts": None, "vocab_size": jnp.full(1, vocab_size, jnp.int32)}
    return custom_call(handler, {**arguments, **shared}, types, shared=[*shared, "eos_ids"])


def _arguments(settings: SamplingSettings) -> dict[str, jax.Array | bool | None]:
    """`most` only says what to compile."""
    return {name: value for name, value in vars(settings).items() if name != "most"}


def _with_k(rows: int, k: int, **dtypes: jax.typing.DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct((rows, k), dtype) for name, dtype in dtypes.items()}


def _cutoff_types(rows: int) -> dict[str, jax.Array]:
    cutoff = Step.types(Report("filtered"), rows).cutoff
    assert cutoff is not None
    return _cutoff_fields(cutoff)


def _cutoff_fields(cutoff: Cutoff) -> dict[str, jax.Array]:
    return {"top": cutoff.top, **cutoff.cut._asdict(), "mass": cutoff.mass}


def _as_cutoff(fields: dict[str, jax.Array]) -> Cutoff:
    return Cutoff(fields["top"], Cut(fields["ordinal"], fields["last"]), fields["mass"])
