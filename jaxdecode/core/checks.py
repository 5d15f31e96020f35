"""Checks and conversions for the arguments of public functions."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# Lists and NumPy arrays are accepted too, which `jax.typing.ArrayLike` does not say.
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]

INT32_MAX = 2**31 - 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


class Checks:
    """Validates the arguments of one call, and converts them to 32-bit (or narrower) JAX arrays.

    Shapes are written like `"... K V"`. The first argument to use a name fixes its size, and the
    later ones must agree. Their `...` must broadcast to the first one's, but is left unbroadcast.
    Ranges are checked on Python and NumPy values only: reading a JAX array would sync the device.
    """

    def __init__(self, op: str, batch: tuple[int, ...] | None = None) -> None:
        """`batch` fixes what `...` stands for, which the first argument would otherwise do."""
        self.op = op
        self.sizes: dict[str, int] = {}
        self._batch = batch

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape that `...` stands for."""
        return self._batch or ()

    def error(self, name: str, got: str, need: str) -> ValueError:
        return ValueError(f"{self.op}: {name} must be {need}; got {got}.")

    def type_error(self, name: str, got: str, need: str) -> TypeError:
        return TypeError(f"{self.op}: {name} must be {need}; got {got}.")

    def array(self, name: str, value: ArrayLike, shape: str) -> jax.Array:
        """An array of any dtype. `shape` may end in `*`, for any further axes."""
        return self._placed(self._shaped(name, value, shape))

    def data(self, name: str, value: ArrayLike, shape: str) -> jax.Array:
        """`array`, for values that the op returns. JAX would silently wrap a wide integer."""
        x = self._shaped(name, value, shape)
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        if dtype != x.dtype and x.dtype.kind in "iu" and (wrapped := x[x.astype(dtype) != x]).size:
            need = f"integers that fit in {dtype}, unless jax_enable_x64 is on"
            raise self.error(name, str(wrapped[0]), need)
        return self._placed(x)

    def floats(self, name: str, value: ArrayLike, shape: str) -> jax.Array:
        """A float32, bfloat16 or float16 array. float64, and NumPy's int64, become float32."""
        x = self._shaped(name, value, shape)
        if x.dtype in _FLOAT_DTYPES:
            return self._placed(x)
        if x.dtype == np.float64 or (isinstance(x, np.ndarray) and x.dtype == np.int64):
            return self._to_float32(x)
        raise self.type_error(name, f"dtype {x.dtype}", "float32, bfloat16 or float16")

    def logits(self, name: str, value: ArrayLike, shape: str = "... V") -> jax.Array:
        """Floats whose last axis is a vocabulary."""
        x = self.floats(name, value, shape)
        if not 1 <= x.shape[-1] <= 2**30:
            raise self.error(name, f"shape {x.shape}", "from 1 to 2**30 wide in its last axis")
        return x

    def reals(
        self,
        name: str,
        value: ArrayLike,
        shape: str = "...",
        *,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> jax.Array:
        """Finite float32 parameters in `[low, high]`, one per row by default."""
        if self._is_number(value, float, shape, max(low, -_FLOAT32_MAX), min(high, _FLOAT32_MAX)):
            return self._placed(np.array(value, np.float32))
        x = self._shaped(name, value, shape)
        if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
            raise self.type_error(name, f"dtype {x.dtype}", "a real number")
        self._in_range(name, x, low, high)
        return self._to_float32(x)

    def positive(self, name: str, value: ArrayLike) -> jax.Array:
        """`reals` that are above 0."""
        x = self._shaped(name, value, "...")
        if isinstance(x, np.ndarray) and (x < np.finfo(np.float32).tiny).any():
            raise self.error(name, str(x.min()), "positive")
        return self.reals(name, x)

    def ints(
        self,
        name: str,
        value: ArrayLike,
        shape: str = "...",
        *,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> jax.Array:
        """An int32 array in `[low, high]`. Wider values saturate, so none wraps to a valid id."""
        if self._is_number(value, int, shape, max(low, -INT32_MAX), min(high, INT32_MAX)):
            return self._placed(np.array(value, np.int32))
        x = self._shaped(name, value, shape)
        if isinstance(x, jax.Array) and x.dtype == np.int32 and not x.weak_type:
            return x
        if not jnp.issubdtype(x.dtype, jnp.integer):
            if x.size:  # NumPy gives an empty list a float dtype.
                raise self.type_error(name, f"dtype {x.dtype}", "of an integer dtype")
            return self._placed(np.zeros(x.shape, np.int32))
        self._in_range(name, x, low, high)
        if not np.can_cast(x.dtype, np.int32):
            x = x.clip(max(np.iinfo(x.dtype).min, -INT32_MAX), INT32_MAX)
        return self._placed(x.astype(np.int32))

    def sequences(
        self, name: str, value: ArrayLike, shape: str, *, low: int = -1, high: float = math.inf
    ) -> jax.Array:
        """`ints`, for lists of ids. Nested lists may be empty or ragged, and are padded with -1."""
        if len(shape.removeprefix("...").split()) == 2:
            self.nested(name, value)
        if isinstance(value, list | tuple):
            sizes = _longest(value)
            value = _padded(value, sizes)
            if 0 in sizes and not jax.tree.leaves(value):  # `[]` does not show its rank.
                missing = len(shape.removeprefix("...").split()) - len(sizes)
                value = np.full(sizes + (0,) * missing, -1)
        return self.ints(name, value, shape, low=low, high=high)

    def nested(self, name: str, value: Any) -> None:
        """Refuses a flat list of ids where a list of sequences is due, since it may mean either."""
        if len(shape := _longest(value)) == 1 and shape[0] and not isinstance(value[0], str):
            ids = list(value[:4]) if isinstance(value, list | tuple) and value[1:] else [3, 4]
            need = (
                f"a list of sequences of ids: {[ids]} is one sequence, "
                f"and {[[token] for token in ids]} has one for each id"
            )
            raise self.error(name, "a flat list", need)

    def keys(self, name: str, value: Any) -> jax.Array:
        """A typed PRNG key: one, or one per row in exactly the batch's shape."""
        dtype = getattr(value, "dtype", None)
        if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
            try:
                value = jax.random.wrap_key_data(jnp.asarray(value))
            except (TypeError, ValueError):
                got = type(value).__name__ if dtype is None else f"{dtype}{list(value.shape)}"
                raise self.type_error(name, got, "a PRNG key, like jax.random.key(0)") from None
        if value.shape not in ((), self.batch):
            need = f"one key, or one per row with shape {self.batch}"
            raise self.error(name, f"keys of shape {value.shape}", need)
        return value

    def static_int(self, name: str, value: Any, *, low: int = 0, high: int = INT32_MAX) -> int:
        """An integer that decides a shape, and so cannot be traced."""
        if isinstance(value, jax.core.Tracer):
            need = "a Python int, since it decides a shape (under jit, list it in static_argnames)"
            raise self.type_error(name, "a traced value", need)
        try:
            if isinstance(value, bool):
                raise TypeError
            number = operator.index(value)
        except TypeError:
            raise self.type_error(name, repr(value), "an int") from None
        if not low <= number <= high:
            need = _describe_range(low, math.inf if number < high == INT32_MAX else high)
            raise self.error(name, str(number), need)
        return number

    def flag(self, name: str, value: Any) -> bool:
        """A static boolean."""
        if not isinstance(value, bool | np.bool_):
            got = "a traced value" if isinstance(value, jax.core.Tracer) else repr(value)
            raise self.type_error(name, got, "True or False, and static under jit")
        return bool(value)

    def choice(self, name: str, value: Any, options: Collection[str]) -> str:
        if not isinstance(value, str) or value not in options:
            raise self.error(name, repr(value), "one of " + ", ".join(map(repr, options)))
        return value

    def like(self, name: str, new: Any, old: Any, old_name: str) -> None:
        """Two pytrees must have the same structure, shapes and dtypes."""
        got, need = map(jax.tree.structure, (new, old))
        if got != need:  # type: ignore[operator]
            raise self.error(name, f"{got!s:.200}", f"a pytree like {old_name}, {need!s:.200}")

        def describe(leaf: Any) -> str:
            if not isinstance(leaf, jax.Array | np.ndarray | np.number | int | float):
                return type(leaf).__name__
            return f"{jax.typeof(leaf).dtype}{list(np.shape(leaf))}"

        for (path, a), b in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True):
            if describe(a) != describe(b):
                where = name + jax.tree_util.keystr(path)
                raise self.error(where, describe(a), f"{describe(b)}, like {old_name}")

    def _is_number(self, value: Any, kind: type, shape: str, low: float, high: float) -> bool:
        """Whether it is a good Python number for all rows. To ask NumPy takes as long as a draw."""
        for_all_rows = shape == "..." and self._batch is not None
        return for_all_rows and type(value) in (int, kind) and low <= value <= high

    def _placed(self, x: Any) -> jax.Array:
        # An explicit transfer, so that default arguments pass `jax.transfer_guard("disallow")`.
        return x if isinstance(x, jax.Array) else jax.device_put(x)

    def _to_float32(self, x: Any) -> jax.Array:
        """A NumPy array is copied, since JAX may read it after the caller has changed it."""
        if isinstance(x, jax.Array) and x.dtype == np.float32 and not x.weak_type:
            return x
        with np.errstate(over="ignore"):  # float64's most negative value is a common "banned".
            return self._placed(x.astype(np.float32))

    def _shaped(self, name: str, value: Any, shape: str) -> Any:
        """`value` as a JAX or NumPy array, once its shape is known to match."""
        x = value
        if not isinstance(value, jax.Array):
            try:
                on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
                x = jnp.asarray(value) if on_device else np.asarray(value)
            except (TypeError, ValueError):
                need = "an array" + ", with short rows padded with -1" * name.endswith("tokens")
                raise self.type_error(name, "a ragged or mixed sequence", need) from None
            except OverflowError as error:  # A wide integer, in a list beside a JAX array.
                raise self.error(name, str(error), "integers that fit in its dtype") from None
            if x.dtype.kind in "OSU":
                are_ids = name.endswith(("prompt", "tokens"))
                need = "an array of numbers" + ": the token ids, from your tokenizer" * are_ids
                raise self.type_error(name, f"{value!r:.40}", need)
        if not self._bind(x.shape, shape.split()):
            known = [f"{n} = {self.sizes[n]}" for n in shape.split() if n in self.sizes]
            if "..." in shape and self._batch is not None:
                known.insert(0, f"... broadcasts to {self._batch}")
            need = f"of shape [{', '.join(shape.replace('*', '...').split())}]"
            need += f", where {' and '.join(known)}" if known else ""
            if shape == "...":
                others = "or broadcast to it, like a scalar" if self.batch else "a scalar"
                need = f"of shape {self.batch}, {others}"
            raise self.error(name, f"shape {x.shape}", need)
        return x

    def _bind(self, actual: tuple[int, ...], names: list[str]) -> bool:
        batched = names[:1] == ["..."]
        core = [n for n in names if n not in ("...", "*")]
        extra = len(actual) - len(core)
        if extra < 0 or (extra and len(core) == len(names)):
            return False
        sizes = dict(self.sizes)
        for name, size in zip(core, actual[extra if batched else 0 :], strict=False):
            if size != (int(name) if name.isdigit() else sizes.setdefault(name, size)):
                return False
        if batched:
            if self._batch is None:
                self._batch = actual[:extra]
            elif not _broadcasts(actual[:extra], self._batch):
                return False
        self.sizes.update(sizes)
        return True

    def _in_range(self, name: str, x: Any, low: float, high: float) -> None:
        if isinstance(x, np.ndarray):
            wide = x.astype(np.float64)
            bad = ~((np.abs(wide) <= _FLOAT32_MAX) & (wide >= low) & (wide <= high))
            if bad.any():
                raise self.error(name, str(x[bad][0]), _describe_range(low, high))


class OpChecks(Checks):
    """For a function that passes its arguments straight to an `Op`, or to one `dispatch`.

    What came from the host stays a NumPy array until then, since `jit` moves one in a tenth of the
    time that `jax.device_put` takes.
    """

    def _placed(self, x: Any) -> jax.Array:
        if isinstance(x, np.ndarray) and x.itemsize > 4:  # Later checks must see JAX's dtype.
            x = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        return x


def check_prefill(check: Checks, logits: ArrayLike) -> jax.Array:
    """Checks `logits[B, V]`, and makes `B` the batch that row parameters broadcast to."""
    return check.logits("logits", check.logits("logits", logits, "B V"))


def check_eos_ids(check: Checks, eos_ids: ArrayLike | None) -> jax.Array:
    """One id, several, or several per row, as int32[..., E]."""
    last_id = check.sizes.get("V", np.inf) - 1
    ids = () if eos_ids is None else [eos_ids] if jnp.isscalar(eos_ids) else eos_ids
    return check.ints("eos_ids", ids, "... E", low=-1, high=last_id)


def never_empty(ids: jax.Array) -> jax.Array:
    """A -1 in place of no ids: on a mesh, JAX 0.11.2 crashes on a loop's empty array."""
    if ids.size:
        return ids
    return jax.device_put(np.full([max(size, 1) for size in ids.shape], -1, ids.dtype))


def _longest(value: Any) -> tuple[int, ...]:
    """The shape that holds nested lists, whose parts may be arrays."""
    if not isinstance(value, list | tuple | range):
        return getattr(value, "shape", ())
    return len(value), *map(max, itertools.zip_longest(*map(_longest, value), fillvalue=0))


def _padded(value: Any, sizes: tuple[int, ...]) -> Any:
    if not sizes or not (isinstance(value, list | tuple) or _longest(value)):
        return value  # If it should have been a list, the check of the whole says so.
    filler: Any = [] if sizes[1:] else -1
    return [_padded(part, sizes[1:]) for part in [*value, *[filler] * (sizes[0] - len(value))]]


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in pairs)


def _describe_range(low: float, high: float) -> str:
    if high < math.inf:
        return f"from {low} to {high}"
    if low == -math.inf:
        return "finite in float32"
    return f"at least {low}" + (" and finite in float32" if isinstance(low, float) else "")
