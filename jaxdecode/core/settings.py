"""The parameters that every sampling op shares."""

import difflib
from typing import Any, TypedDict

import jax

from jaxdecode.core.checks import ArrayLike, Checks
from pallas_kernels.portable.settings import Settings

_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Sampling(TypedDict, total=False):
    """The keywords, for functions that only pass them on."""

    temperature: ArrayLike
    top_k: ArrayLike | None
    top_p: ArrayLike | None
    min_p: ArrayLike | None
    min_p_first: bool


def check_sampling(
    check: Checks,
    size: int,
    /,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    min_p_first: bool = False,
    **unknown: Any,
) -> Settings:
    """Checks the settings against the batch that `check` has seen, for a vocabulary of `size`.

    A Python number that turns its setting off is dropped, so that nothing is compiled for it.
    """
    for name in unknown:
        nearest = difflib.get_close_matches(name, Sampling.__annotations__, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise TypeError(f"{check.op}: got an unexpected keyword argument {name!r}.{hint}")

    given: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {name: value for name, value in given.items() if not _is_off(name, value, size)}
    literal = temperature if _is_literal(temperature) else None
    if literal not in (0, 1):
        given["temperature"] = temperature
    return Settings(
        **check_traced(check, **given),
        # Only top-p notices the order.
        min_p_first=check.flag("min_p_first", min_p_first) and {"top_p", "min_p"} <= given.keys(),
        greedy=bool(literal == 0),
    )


def check_traced(check: Checks, **given: Any) -> dict[str, Any]:
    """Settings as arrays, even those that are off."""

    def as_array(name: str, value: Any) -> jax.Array:
        if name == "temperature":
            return check.reals(name, value, low=0.0)
        value = _OFF[name] if value is None else value
        return (
            check.ints(name, value) if name == "top_k" else check.reals(name, value, low=0, high=1)
        )

    return {name: as_array(name, value) for name, value in given.items()}


def as_keywords(settings: Settings) -> Sampling:
    """What `check_sampling` makes `settings` of."""
    keywords: Any = {name: getattr(settings, name) for name in Sampling.__annotations__}
    if settings.temperature is None:
        keywords["temperature"] = 0 if settings.greedy else 1
    return keywords


def _is_off(name: str, value: Any, size: int) -> bool:
    if name == "top_k":
        return value is None or (type(value) is int and not 0 < value < size)
    return value is None or (_is_literal(value) and value == _OFF[name])


def _is_literal(value: Any) -> bool:
    """NumPy's scalars are arrays, although its float64 is a subclass of float."""
    return type(value) in (int, float)
