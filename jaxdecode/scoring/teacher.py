"""The model that a student is compared with."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.scoring.head import Head

# Of `from_top`. A log-softmax in bfloat16, or a server's rounding, can add a few percent to 1.
MOST_LISTED_MASS = 1.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """The model that `score` and `token_loss` measure a student's `divergence` from.

    Its logits are made as the student's are, a chunk at a time, and it gets no gradient. Its batch
    axes broadcast to the student's. It is a pytree, so it can be an argument of a jitted function.

    Attributes:
      hidden: `[..., E]`. It need not be as wide as the student's.
      head: `[E, V]`, over the student's vocabulary.
      head_bias: `[V]`, added to the logits.
      soft_cap: Positive, as in `score`.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> hidden, head = jnp.ones((2, 4)), jnp.eye(4, 8)
      >>> teacher = jaxdecode.Teacher(hidden, head)
      >>> jaxdecode.score(hidden, head, [3, -1], teacher=teacher).divergence.tolist()
      [0.0, 0.0]
    """

    hidden: ArrayLike | None
    head: ArrayLike | None
    _: dataclasses.KW_ONLY
    head_bias: ArrayLike | None = None
    soft_cap: ArrayLike | None = None
    _logits: ArrayLike | None = None
    _top: tuple[ArrayLike, ArrayLike] | None = None

    @staticmethod
    def from_logits(logits: ArrayLike) -> "Teacher":
        """A teacher whose `logits[..., V]` exist already."""
        return Teacher(None, None, _logits=logits)

    @staticmethod
    def from_top(tokens: ArrayLike, logprobs: ArrayLike) -> "Teacher":
        """A teacher of which only the likeliest tokens are known, as a server reports them.

        The divergence is then over K + 1 outcomes: the listed tokens, and all the others together.
        The others count as having a probability of at least 1e-7 for the teacher. The temperature
        divides only the student's logits, and a bitmask is an error.

        Args:
          tokens: int `[..., K]`, padded with -1. A repeated id counts once. Any other id outside
            the vocabulary makes that row's divergence NaN.
          logprobs: `[..., K]`, their logprobs in the teacher's whole distribution. A row whose
            probabilities add up to over 1.1 is an error in NumPy arrays or lists, and gets NaN in
            JAX arrays.
        """
        if (mass := _largest_mass_on_host(tokens, logprobs)) > MOST_LISTED_MASS:
            got = f"a row whose exponentials add up to {mass:.3g}"
            need = "from a log_softmax over the whole vocabulary, and not logits or probabilities"
            raise Checks("Teacher.from_top").error("logprobs", got, need)
        return Teacher(None, None, _top=(tokens, logprobs))


def _largest_mass_on_host(tokens: ArrayLike, logprobs: ArrayLike) -> float:
    """0 for JAX arrays, and for what is malformed, which `check_teacher` explains."""
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves((tokens, logprobs))):
        return 0.0
    try:
        ids, values = np.broadcast_arrays(np.asarray(tokens, int), np.asarray(logprobs, float))
    except (TypeError, ValueError):
        return 0.0
    if not ids.ndim:
        return 0.0
    order = ids.argsort(-1, kind="stable")
    ids, values = (np.take_along_axis(x, order, -1) for x in (ids, values))
    counts = (ids >= 0) & (np.diff(ids, prepend=-1) != 0)
    with np.errstate(over="ignore"):
        return float(np.nanmax(np.exp(values).sum(-1, where=counts), initial=0))


class TeacherRows(NamedTuple):
    """The parts of a checked teacher that have batch axes. Most are None."""

    hidden: jax.Array | None = None  # [..., E]
    logits: jax.Array | None = None  # [..., V]
    tokens: jax.Array | None = None  # [..., K]
    logprobs: jax.Array | None = None  # [..., K]
    soft_cap: jax.Array | None = None  # [..., 1]


def check_teacher(student: Checks, teacher: Teacher) -> tuple[TeacherRows, Head | None]:
    """Against the batch and the vocabulary that `student` has seen."""
    check = Checks(student.op, student.batch)
    if not isinstance(teacher, Teacher):
        need = "a Teacher(hidden, head), Teacher.from_logits(...) or Teacher.from_top(...)"
        raise check.type_error("teacher", type(teacher).__name__, need)
    head = None
    if teacher._top is not None:
        tokens = check.ints("the teacher's tokens", teacher._top[0], "... K")
        logprobs = check.floats("the teacher's logprobs", teacher._top[1], "... K")
        rows = TeacherRows(tokens=tokens, logprobs=logprobs.astype(jnp.float32))
    elif teacher._logits is not None:
        rows = TeacherRows(logits=check.logits("the teacher's logits", teacher._logits))
    elif teacher.hidden is None or teacher.head is None:
        raise check.type_error("the teacher's hidden and head", "None", "arrays")
    else:
        hidden = check.floats("the teacher's hidden", teacher.hidden, "... E")
        weights = check.logits("the teacher's head", teacher.head, "E V")
        bias, cap = teacher.head_bias, teacher.soft_cap
        bias = None if bias is None else check.floats("the teacher's head_bias", bias, "V")
        cap = None if cap is None else check.positive("the teacher's soft_cap", cap)[..., None]
        rows, head = TeacherRows(hidden, soft_cap=cap), Head(weights, bias)

    own = student.sizes["V"]
    if (size := check.sizes.get("V", own)) != own:
        whose = "the teacher's" if size > own else "the student's"
        what = "logits" if size > own and head is None else "head"
        raise ValueError(
            f"{check.op}: the teacher has a vocabulary of {size} and the student one of {own}. If "
            f"they share a tokenizer and the rest is padding, slice {whose} {what}: "
            f"{what}[..., :{min(size, own)}]."
        )
    return jax.lax.stop_gradient((rows, head))
