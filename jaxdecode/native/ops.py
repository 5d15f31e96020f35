"""The native side of each op: functions of `[rows, ...]` arrays, as the kernels are."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdecode.native.custom_call import custom_call
from jaxdecode.sampling import noise
from jaxdecode.sampling.automaton import Place, Tables, mask_words
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.ranking import Cut
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings


def sample(logits: jax.Array, keys: noise.Key, settings: SamplingSettings) -> jax.Array:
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
    types = _with_k(logits.shape[0], k, scores=jnp.float32, parents=jnp.int32, tokens=jnp.int32)
    arrays = {"logits": logits, "beam_scores": beam_scores, "bitmask": bitmask, "shifts": shifts}
    results = custom_call("beam_top_k", {**arrays, "normalize": normalize}, types)
    return tuple(results.values())


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    types = {"filtered": jax.ShapeDtypeStruct(probs.shape, probs.dtype)}
    return custom_call("min_p_filter", {"logits": probs, "min_p": min_p}, types)["filtered"]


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
    return {"top": cutoff.top, **cutoff.cut._asdict(), "mass": cutoff.mass}


def _as_cutoff(fields: dict[str, jax.Array]) -> Cutoff:
    return Cutoff(fields["top"], Cut(fields["ordinal"], fields["last"]), fields["mass"])
