"""The native side of each op: functions of `[rows, ...]` arrays, as the kernels are."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdecode.native.custom_call import custom_call
from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.ranking import Cut
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import Settings


def sample(logits: jax.Array, keys: noise.Key, settings: Settings) -> jax.Array:
    return next_token(logits, keys, settings, Edits(), Penalties(), report=Report()).token


def cutoff(logits: jax.Array, settings: Settings) -> Cutoff:
    types = Step.types(Report("filtered"), logits.shape[0]).cutoff
    assert types is not None
    return _as_cutoff(custom_call("next_token", logits, vars(settings), _cutoff_fields(types)))


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: Settings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
) -> Step:
    if edits.bias is not None and edits.bias_ids is not None:
        shape = len(edits.bias), edits.bias_ids.shape[1]
        edits = dataclasses.replace(edits, bias=jnp.broadcast_to(jnp.float32(edits.bias), shape))
    arguments = keys._asdict() | vars(settings) | vars(edits) | vars(penalties)
    arguments["reports_raw"] = report.of == "raw"
    types = Step.types(report, logits.shape[0])._asdict()
    if cutoff_types := types.pop("cutoff"):
        types |= _cutoff_fields(cutoff_types)
    results = custom_call("next_token", logits, arguments, types)
    step = Step._make(map(results.get, Step._fields))
    return step._replace(cutoff=_as_cutoff(results)) if cutoff_types else step


def top_k(x: jax.Array, *, k: int, flush: bool) -> tuple[jax.Array, ...]:
    types = _with_k(x.shape[0], k, values=x.dtype, indices=jnp.int32)
    return tuple(custom_call("top_k", x, {"flush": flush}, types).values())


def beam_top_k(
    logits: jax.Array,
    beam_scores: jax.Array,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    types = _with_k(logits.shape[0], k, scores=jnp.float32, parents=jnp.int32, tokens=jnp.int32)
    arrays = {"beam_scores": beam_scores, "shifts": shifts}
    results = custom_call("beam_top_k", logits, {**arrays, "normalize": normalize}, types)
    return tuple(results.values())


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    types = {"filtered": jax.ShapeDtypeStruct(probs.shape, probs.dtype)}
    return custom_call("min_p_filter", probs, {"min_p": min_p}, types)["filtered"]


def _with_k(rows: int, k: int, **dtypes: jax.typing.DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct((rows, k), dtype) for name, dtype in dtypes.items()}


def _cutoff_fields(cutoff: Cutoff) -> dict[str, jax.Array]:
    return {"top": cutoff.top, **cutoff.cut._asdict(), "mass": cutoff.mass}


def _as_cutoff(fields: dict[str, jax.Array]) -> Cutoff:
    return Cutoff(fields["top"], Cut(fields["ordinal"], fields["last"]), fields["mass"])
