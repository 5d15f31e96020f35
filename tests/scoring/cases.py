"""Seeded arguments of `score`, and the check of its results against the oracle."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from jax.sharding import NamedSharding

import jaxdecode
from tests.oracles import scoring as oracle
from tests.util import wide

# Up to 6 kept ids are gathered. Split in two, a group and a word of the mask straddle the shards.
ROWS, DEPTH, WIDTH = 24, 8, 400
KINDS = {
    "plain": (),
    "filters": ("head_bias", "filters", "bitmask"),
    "several": ("soft_cap", "bitmask", "several"),
    "replay": ("head_bias", "soft_cap", "bitmask", "kept"),
    "several_replay": ("head_bias", "bitmask", "several", "kept"),
    "teacher": ("teacher",),
    "replay_teacher": ("head_bias", "soft_cap", "bitmask", "kept", "teacher", "teachers_extras"),
    "filters_logits": ("filters", "bitmask", "logits"),
    "several_top": ("soft_cap", "several", "top"),
}
TOP_N = 3


class Case(NamedTuple):
    floats: dict
    tokens: np.ndarray  # [ROWS, N]
    weights: tuple
    options: dict


def random_case(seed, kind, dtype=np.float32, raw=False):
    """A third of the rows are padding, and hold NaN."""
    rng, has = np.random.default_rng(seed), KINDS[kind]
    tokens = rng.integers(WIDTH, size=(ROWS, 5 if "several" in has else 1), dtype=np.int32)
    tokens[:, -1], tokens[rng.random(tokens.shape) < 0.2] = tokens[:, 0], -1
    tokens[rng.random(ROWS) < 0.2] = -1
    hidden = np.where((tokens == -1).all(1)[:, None], np.nan, rng.normal(size=(ROWS, DEPTH)))
    floats = {
        "hidden": hidden.astype(dtype),
        "head": rng.normal(size=(DEPTH, WIDTH)).astype(dtype),
        "temperature": np.float32(rng.choice([0, 0.6, 1, 1, 1, 2], ROWS)),
        "head_bias": rng.normal(size=WIDTH).astype(dtype),
        "soft_cap": np.float32(rng.uniform(4, 9, ROWS)),
    }
    floats = {k: x for k, x in floats.items() if k in ("hidden", "head", "temperature", *has)}
    options = {}
    if "bitmask" in has:  # It allows id 0, which every list of `kept` has.
        options["bitmask"] = np.bitwise_or(*rng.integers(2**32, size=(2, ROWS, 13), dtype="u4")) | 1
    if "filters" in has:
        options["top_k"] = np.int32(rng.choice([0, 0, 40, 300], ROWS))
        options["top_p"] = np.float32(rng.choice([1, 1, 0.9], ROWS))
        tokens[::2] = np.where(tokens < 0, -1, np.argsort(hidden @ wide(floats["head"]))[:, -2:-1])[
            ::2
        ]
    if "kept" in has:  # Short and long lists with repeats and strays, overflows, and all -1.
        kept = rng.integers(-3, WIDTH + 9, (ROWS, 10), np.int32)
        kept[:, 0], kept[::2, 2], kept[::3, 1] = 0, kept[::2, 1], tokens[::3, 0]
        kept[np.arange(10) >= rng.choice([0, 0, 1, 3, 6, 10], (ROWS, 1))] = -1
        overflowed = (kept[:, 0] < 0) & (rng.random(ROWS) < 0.7)
        kept[overflowed, 0] = -(2**31) + 2 * rng.integers(10, 90, overflowed.sum())
        options["kept"] = kept
    shapes = [tokens.shape, ROWS]
    if {"teacher", "logits", "top"} & set(has):
        options["teacher"] = random_teacher(rng, has, hidden, dtype)
        shapes.append(ROWS)
    shapes += [tokens.shape, (ROWS, TOP_N)] if raw else []
    return Case(floats, tokens, tuple(np.float32(rng.normal(size=x)) for x in shapes), options)


def random_teacher(rng, has, hidden, dtype):
    hidden = rng.normal(size=(ROWS, 5)) + 0 * hidden[:, :1]
    teacher = {"hidden": hidden.astype(dtype), "head": rng.normal(size=(5, WIDTH)).astype(dtype)}
    logits = hidden @ wide(teacher["head"])
    if "teachers_extras" in has:
        teacher["head_bias"] = rng.normal(size=WIDTH).astype(dtype)
        teacher["soft_cap"] = np.float32(rng.uniform(4, 9, ROWS))
    if "logits" in has:
        return {"logits": logits.astype(dtype)}
    if "top" in has:  # With repeats, and padding that holds anything.
        tokens = np.argsort(-logits)[:, :6].astype(np.int32)
        tokens[::2, 4], tokens[::3, 1], tokens[::4, 5] = tokens[::2, 0], -1, -100
        logprobs = np.take_along_axis(logits, tokens, 1) - np.log(np.exp(logits).sum(1))[:, None]
        return {"tokens": tokens, "logprobs": np.float32(np.where(tokens < 0, np.nan, logprobs))}
    return teacher


def keywords(floats, options):
    """Those of `score`, with the axis that makes room for several ids."""

    def widened(arrays):
        return {k: x if k.startswith("head") else x[:, None] for k, x in arrays.items()}

    teacher = widened(options.get("teacher", {}))
    given = widened({k: x for k, x in (floats | options).items() if k != "teacher"})
    if "hidden" in teacher:
        given["teacher"] = jaxdecode.Teacher(**teacher)
    elif teacher:
        make = jaxdecode.Teacher.from_logits if "logits" in teacher else jaxdecode.Teacher.from_top
        given["teacher"] = make(**teacher)
    return given


def rows_score(floats, tokens, options, **static):
    """The fields that have a gradient."""
    got = jaxdecode.score(**keywords(floats, options), tokens=tokens, **static)
    fields = [got.logprob, got.entropy[:, 0]]
    fields += [] if got.divergence is None else [got.divergence[:, 0]]
    return (*fields, got.raw_logprob, got.top_logprobs[:, 0]) if static.get("raw") else (*fields,)


def with_gradient(fn):
    def run(floats, tokens, weights, options):
        values, pull = jax.vjp(lambda floats: fn(floats, tokens, options), floats)
        return values, pull(weights)[0]

    return jax.jit(run)


@functools.cache
def compiled(**static):
    return with_gradient(functools.partial(rows_score, **static))


class ScoreTestCase(parameterized.TestCase):
    def assert_matches(self, got, case, **static):
        values, slopes = oracle.score(*case[:3], **case.options, **static)
        for a, b in zip(got[0], values, strict=True):
            np.testing.assert_allclose(a, b, 2e-5, 2e-5)
        for name, slope in slopes.items():
            dtype = case.floats[name].dtype
            self.assertEqual(got[1][name].dtype, dtype)
            slack = max(5e-5, 2 * float(jnp.finfo(dtype).eps)) * np.abs(slope).max()
            np.testing.assert_allclose(wide(got[1][name]), slope, 0, slack, err_msg=name)


def specs(case):
    def of(arrays):
        whole = {"head": P(None, "v"), "head_bias": P("v"), "logits": P("x", "v")}
        return {
            name: of(x) if name == "teacher" else whole.get(name, P("x"))
            for name, x in arrays.items()
        }

    return of(case.floats), P("x"), of(case.options)


def placed(case, mesh):
    floats, rows, options = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(case))
    return jax.device_put(tuple(case), (floats, rows, rows, options))
