"""Turns keywords into records of settings, and back. All of it follows from the declarations."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax

from jaxdecode.core.checks import ArrayLike, Checks, OpChecks
from jaxdecode.sampling.edits import Penalties
from jaxdecode.sampling.fields import Keyword, declared, is_literal
from jaxdecode.sampling.settings import MAX_RACE, SHORT_LIST, SamplingSettings

F = TypeVar("F", bound=Callable[..., Any])

SAMPLING: dict[str, Keyword] = declared(SamplingSettings, "keyword")
ORDER_FLAGS: dict[str, tuple[str, ...]] = declared(SamplingSettings, "reorders")
PENALTIES: dict[str, Keyword] = declared(Penalties, "keyword")
_SETTINGS = SAMPLING | PENALTIES
_LITERALS = {int, float, bool, type(None)}
_KEYWORDS: dict[str, set[str]] = {}  # By function.
# Names that people bring from other libraries or functions, and that the nearest spelling would
# misread. Each has the keywords that it may mean, and what to write if the function has that one.
_BIASES = {"bias_ids": "bias_ids=[id] and bias=[value]", "bias": "bias={id: value}"}
_MEANT = {
    "logit_bias": _BIASES,
    "bias_ids": _BIASES,
    "do_sample": {"temperature": "temperature=0 for greedy decoding, or leave it out to sample"},
    "prompt_tokens": {"prompt": "the ids as prompt"},
}


def check_sampling(check: Checks, size: int, given: Mapping[str, Any]) -> SamplingSettings:
    """Checks the settings against the batch that `check` has seen, for a vocabulary of `size`.

    A Python number that turns its setting off is dropped, so that nothing is compiled for it. A
    small Python `top_k` stays traced, but only the code that it can reach is compiled.
    """
    if any(map(jax.export.is_symbolic_dim, check.batch)):
        need = "static, so export once for each batch size"
        raise check.error("the batch's shape", f"the symbolic shape {check.batch}", need)
    if isinstance(check, OpChecks) and _LITERALS.issuperset(map(type, given.values())):
        return _of_literals(check.op, size, **given)
    return _sampling(check, size, given)


@functools.lru_cache(maxsize=256, typed=True)
def _of_literals(op: str, size: int, /, **given: Any) -> SamplingSettings:
    """An eager loop passes the same numbers at each step, and the checks take as long as a draw."""
    return _sampling(OpChecks(op, ()), size, given)


def _sampling(check: Checks, size: int, given: Mapping[str, Any]) -> SamplingSettings:
    values = {name: given[name] for name in SAMPLING if name in given}
    if type(top_k := values.get("top_k")) is int and not 0 < top_k < size:
        del values["top_k"]
    if greedy := is_literal(values.get("temperature"), 0.0):
        del values["temperature"]
    arrays = check_traced(check, _those_on(values))
    flags: dict[str, Any] = {
        name: check.flag(name, given.get(name, False)) and arrays.keys() >= set(reordered)
        for name, reordered in ORDER_FLAGS.items()
    }
    # With both flags, top-p is a share of what min-p leaves of the whole row, which takes a search.
    most = 0
    if type(top_k) is int and "top_k" in arrays and not greedy and not all(flags.values()):
        most = next((bound for bound in (SHORT_LIST, MAX_RACE) if top_k <= bound), 0)
    return SamplingSettings(**arrays, **flags, greedy=greedy, most=most)


def check_penalties(check: Checks, **given: Any) -> Penalties:
    return Penalties(**check_traced(check, _those_on(given)))


def check_traced(check: Checks, given: Mapping[str, Any]) -> dict[str, Any]:
    """Per-row settings as arrays, even those that are off."""
    return {name: check_keyword(check, name, _SETTINGS[name], x) for name, x in given.items()}


def check_keyword(check: Checks, name: str, keyword: Keyword, value: ArrayLike | None) -> jax.Array:
    """As an array, whose batch axes broadcast to those that `check` has seen."""
    low, high = keyword.bounds(check.sizes.get("V", math.inf))
    if keyword.rank:
        return check.sequences(
            name, () if value is None else value, f"... {keyword.axes}", high=high
        )
    convert = check.ints if keyword.is_integer else check.reals
    return convert(name, keyword.off if value is None else value, low=low, high=high)


def suggests_keywords(function: F, partner: str = "") -> F:
    """Answers a misspelt keyword with the nearest real one, or says that it is its `partner`'s.

    `**sampling` takes the settings.
    """
    parameters = inspect.signature(function).parameters
    known = set(parameters)
    required = {
        n for n, p in parameters.items() if p.kind is p.KEYWORD_ONLY and p.default is p.empty
    }
    if "sampling" in known:
        known = known - {"sampling"} | {*SAMPLING, *ORDER_FLAGS}
    op = function.__qualname__.removesuffix(".__init__")
    _KEYWORDS[op] = known

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            if meant := [text for key, text in _MEANT.get(name, {}).items() if key in known]:
                hint = f" Pass {meant[0]}."
            if op == "sample" and name in _KEYWORDS["next_token"]:
                hint = " It is a keyword of next_token, which also draws a token."
            if name in _KEYWORDS.get(partner, ()):
                hint = f" It is the {partner}'s keyword: write {partner}(..., {name}=...)."
            raise TypeError(f"{op}: got an unexpected keyword argument {name!r}.{hint}")
        for name in sorted(required - keywords.keys()):
            raise TypeError(f"{op}: missing the required keyword argument {name!r}.")
        return function(*args, **keywords)

    return cast(F, checked)


def _those_on(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if not _SETTINGS[name].is_off(value)}
