"""The parameters that every sampling op shares."""

import dataclasses
import difflib
from typing import Any, TypedDict

import jax
import numpy as np

from jaxdecode.ops.checks import ArrayLike, Checks

PARAMETER_RANKS = (0, 0, 0, 0, 0)  # Of `SamplingParams.operands`.


class Sampling(TypedDict, total=False):
    """The keywords, for functions that only pass them on."""

    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike
    min_p: ArrayLike
    min_p_first: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """Checked parameters. Each array broadcasts to the batch."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    min_p_first: bool = dataclasses.field(metadata={"static": True})

    def operands(self) -> tuple[jax.Array, ...]:
        """The arguments of `Filters.of`. The order of min-p is data, so one kernel serves."""
        first = jax.device_put(np.int32(self.min_p_first))
        return self.temperature, self.top_k, self.top_p, self.min_p, first

    def kwargs(self) -> dict[str, Any]:
        return dict(vars(self))


def check_sampling(
    check: Checks,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    min_p_first: bool = False,
    **unknown: Any,
) -> SamplingParams:
    """Checks the parameters against the batch that `check` has already seen."""
    for name in unknown:
        nearest = difflib.get_close_matches(name, Sampling.__annotations__, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise TypeError(f"{check.op}: got an unexpected keyword argument {name!r}.{hint}")
    return SamplingParams(
        check.reals("temperature", temperature, low=0.0),
        check.ints("top_k", top_k),
        check.reals("top_p", top_p, low=0, high=1),
        check.reals("min_p", min_p, low=0, high=1),
        check.flag("min_p_first", min_p_first),
    )
