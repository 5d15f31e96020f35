"""`Rule`, which users subclass to edit, filter or stop, and the arrays that its fields become."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.history import History

R = TypeVar("R", bound="Rule")

_METHODS = ("bans", "biases", "amounts", "forces", "logits", "keeps", "stops")
_FITS = "within int32, or else of dtype uint32 in every row (use np.uint32) with no negative pad"


class _RuleType(abc.ABCMeta):
    def __setattr__(cls, name: str, value: Any) -> None:
        # A second pass of `dataclass` would drop the fields' metadata.
        if name == "__dataclass_params__" and name in vars(cls):
            raise TypeError(f"{cls.__name__}: a Rule is a dataclass already. Remove @dataclass.")
        super().__setattr__(name, value)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Rule(metaclass=_RuleType):
    """A way to edit logits, filter tokens or stop a row. Subclass it, and override what you need.

    A subclass is a frozen dataclass and a pytree. Its methods see one row, and must be traceable by
    JAX. Its fields are traced arrays, so new values compile nothing, unless their metadata has
    `"static": True`. A field whose metadata has a `"pad"` may be ragged, and may be filled with
    that value at the end of each axis, to fit a stack or a batcher's slot.

    Example:
        >>> import dataclasses, jax, jaxdecode
        >>> class Never(jaxdecode.Rule):
        ...     ids: jax.Array = dataclasses.field(metadata={"pad": -1})
        ...
        ...     def bans(self, history):
        ...         return self.ids
        >>> key, logits = jax.random.key(0), [3.0, 2.0, 1.0]
        >>> jaxdecode.next_token(key, logits, temperature=0, rules=[Never([0, 1])]).token.tolist()
        2
    """

    _is_keyword: ClassVar[bool] = False  # Whether it is one of ours, made from a loop's keywords.
    # Of a ready-made rule: each bounded field, with its least and greatest value.
    _ranges: ClassVar[tuple[tuple[str, float, float], ...]] = ()

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if name in _METHODS:
                raise TypeError(f"{cls.__name__}: `{name}` is a method of Rule. Rename the field.")
        _register(dataclasses.dataclass(frozen=True)(cls))

    def bans(self, history: History) -> ArrayLike:
        """The ids to ban, as int[n], padded with -1."""
        raise NotImplementedError

    def biases(self, history: History) -> tuple[ArrayLike, ArrayLike]:
        """Ids as int[n], padded with -1, and what to add to their logits before the penalties.

        That is float[n], or one number for all. Repeated ids add up, and -inf bans.
        """
        raise NotImplementedError

    def amounts(self, history: History) -> tuple[ArrayLike, ArrayLike]:
        """The same as `biases`, but added after the penalties."""
        raise NotImplementedError

    def forces(self, history: History) -> ArrayLike:
        """The id to force, as `forced_tokens` would, or -1. If several rules do, the first wins."""
        raise NotImplementedError

    def logits(self, history: History, logits: jax.Array) -> jax.Array:
        """New float32[V] logits, before the processor and the temperature. It cannot lift a ban."""
        raise NotImplementedError

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        """Whether to keep each of `ids`, as bool[n], after the temperature and the filters.

        `logprobs` is normalised over the tokens that are left, and is -inf for the others, whose
        ids may be missing or -1. The ids come in any order. If none is kept, the best stays.
        """
        raise NotImplementedError

    def stops(self, history: History) -> ArrayLike:
        """Whether the row ends here, as at a stop sequence. `history` has the new token."""
        raise NotImplementedError

    @staticmethod
    def stack(rules: Sequence["Rule | None"]) -> "Rule":
        """Joins one rule for each row into a single rule. None is a row that has none.

        They must be of one class, with equal static fields. Their other fields must have equal
        shapes, unless they have a `"pad"`.

        Example:
            >>> import jax, jaxdecode
            >>> rule = jaxdecode.Rule.stack([jaxdecode.rules.TopNSigma(0.5), None])
            >>> step = jaxdecode.next_token(
            ...     jax.random.key(0), [[3.0, 2.0, 1.0]] * 2, rules=[rule], max_kept=3
            ... )
            >>> step.kept_count.tolist()
            [1, 3]
        """
        check = Checks("Rule.stack")
        given = checked_rules(check, rules, stacks=False)
        first = given[0] if given else Rule()
        for rule in given:
            require_alike(check, rule, first, "the first rule")
        others = iter(given)
        rows = [first if rule is None else next(others) for rule in rules]

        def stacked(name: str, pad: Any, *values: Any) -> Any:
            shapes = {np.shape(x) for x in values}
            if pad is None and len(shapes) > 1:
                need = 'of one shape in every row, or have a "pad" in its metadata'
                raise check.error(name, f"shapes {sorted(shapes)}", need)
            if any(all(shape) and len(shape) < max(map(len, shapes)) for shape in shapes):
                raise check.error(name, f"shapes {sorted(shapes)}", "of one rank in every row")
            try:
                return _joined(values, pad)
            except OverflowError as error:
                raise check.error(name, str(error), _FITS) from None

        return Stack(
            map_fields(stacked, *rows or [first]), np.array([x is not None for x in rules])
        )

    # For the keywords' rules alone.

    def _forces_when_allowed(self, history: History) -> jax.Array:
        """The token to take unless a grammar bans it or another is forced, or -1."""
        raise NotImplementedError

    def _holds_stops(self, history: History) -> jax.Array:
        """Whether to ignore a stop that ends at the newest token."""
        raise NotImplementedError

    def _by_row(self) -> "Stack":
        return Stack(jax.tree.map(lambda x: x[None], self), None)


def _fields(cls: type) -> tuple[list[str], list[str]]:
    """The names of the traced fields, and of the static ones."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    static = [field.name for field in fields if field.metadata.get("static")]
    return [field.name for field in fields if field.name not in static], static


def _rebuilt(cls: type[R], values: dict[str, Any]) -> R:
    """Skips `__post_init__`, which is there to check one row's values."""
    rule = object.__new__(cls)
    vars(rule).update(values)
    return rule


def _register(cls: type["Rule"]) -> None:
    traced, static = _fields(cls)
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda rule: (
            [(jax.tree_util.GetAttrKey(name), getattr(rule, name)) for name in traced],
            tuple(getattr(rule, name) for name in static),
        ),
        lambda fixed, arrays: _rebuilt(
            cls, dict(zip(traced + static, (*arrays, *fixed), strict=True))
        ),
    )


_register(Rule)


class Stack(Rule):
    """A `rule` whose arrays have a first axis with an entry for each row, or with one for all."""

    rule: Rule
    on: Any  # bool[rows], or None if every row has the rule.

    def _by_row(self) -> "Stack":
        return self


def has(rule: Rule, *methods: str) -> bool:
    """Whether it overrides any of them."""
    cls = type(rule.rule if isinstance(rule, Stack) else rule)
    return any(getattr(cls, name) is not getattr(Rule, name) for name in methods)


def name_of(rule: Rule) -> str:
    return type(rule.rule if isinstance(rule, Stack) else rule).__name__


def checked_rules(
    check: Checks, rules: object, *, stacks: bool = True, lacks: Sequence[str] = ()
) -> list[Rule]:
    """A caller's rules, with arrays in their fields. None of them may have a method in `lacks`."""
    if not isinstance(rules, list | tuple | None):
        raise check.type_error("rules", type(rules).__name__, "a list of rules")
    checked = []
    for index, rule in enumerate(rules or ()):
        name = f"rules[{index}]"
        if rule is None:
            continue
        if not isinstance(rule, Rule):
            got = f"the class {rule.__name__}" if isinstance(rule, type) else type(rule).__name__
            raise check.type_error(name, got, "an instance of a subclass of jaxdecode.Rule")
        for method in filter(functools.partial(has, rule), lacks):
            raise check.error(
                name, name_of(rule), f"a rule without `{method}`, which cannot act here"
            )
        if isinstance(rule, Stack):
            if not stacks:
                raise check.error(name, "the result of Rule.stack", "one row's rule")
            check.array(f"{name}, a stack of {name_of(rule)},", np.zeros(np.shape(rule.on)), "...")
        elif not has(rule, *_METHODS):
            need = f"a rule that overrides at least one of {', '.join(_METHODS)}"
            raise check.error(name, name_of(rule), need)
        checked.append(rule if isinstance(rule, Stack) else _with_arrays(check, rule))
    return checked


def require_alike(check: Checks, rule: Rule, other: Rule, other_name: str) -> None:
    """Two rules can share one compiled program only if they differ in nothing but their arrays."""
    if type(rule) is not type(other):
        raise check.error("each rule", name_of(rule), f"a {name_of(other)}, like {other_name}")
    traced, static = _fields(type(rule))
    for name in static + traced:
        got, need = getattr(rule, name), getattr(other, name)
        if name in traced:
            got, need = jax.tree.structure(got), jax.tree.structure(need)
        if got != need:
            raise check.error(f"{name_of(rule)}.{name}", str(got), f"{need}, as in {other_name}")


def map_fields(fn: Callable[..., Any], rule: R, *others: R) -> R:
    """Applies `fn(its name, its pad or None, *arrays)` to each array of rules that are alike."""
    values = dict(vars(rule))
    for name in _fields(type(rule))[0]:
        mapped = functools.partial(fn, f"{name_of(rule)}.{name}", _pad_of(rule, name))
        values[name] = jax.tree.map(mapped, *(getattr(x, name) for x in (rule, *others)))
    return _rebuilt(type(rule), values)


def _pad_of(rule: Any, name: str) -> Any:
    return next(f.metadata.get("pad") for f in dataclasses.fields(rule) if f.name == name)


def _with_arrays(check: Checks, rule: R) -> R:
    """Python's numbers and lists become NumPy's 32-bit arrays."""
    values, (traced, static) = dict(vars(rule)), _fields(type(rule))
    for name in static:
        try:
            hash(values[name])
        except TypeError:
            got, need = type(values[name]).__name__, "hashable, like a tuple, since it is static"
            raise check.type_error(f"{name_of(rule)}.{name}", got, need) from None

    for name in traced:
        pad = _pad_of(rule, name)

        def is_array(x: Any, pad: Any = pad) -> bool:
            is_list = type(x) in (list, tuple)
            return is_list and (pad is not None or not any(map(np.ndim, jax.tree.leaves(x))))

        try:
            as_array = functools.partial(_as_array, pad=pad)
            values[name] = jax.tree.map(as_array, values[name], is_leaf=is_array)
        except OverflowError as error:
            raise check.error(f"{name_of(rule)}.{name}", str(error), _FITS) from None
        except (TypeError, ValueError):
            need = 'an array of numbers. Its metadata may give a "pad" or say "static": True'
            raise check.type_error(
                f"{name_of(rule)}.{name}", f"{values[name]!r:.60}", need
            ) from None
    return _rebuilt(type(rule), values)


def _as_array(value: Any, pad: Any) -> Any:
    if isinstance(value, jax.Array):
        return _holding(value, pad)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, bool}:
        return _joined([_as_array(part, pad) for part in value], pad)
    array = np.array(value)
    if not array.size and not isinstance(value, np.ndarray):
        array = array.astype(int if pad is None else type(pad))
    if array.dtype.kind in "OSU":
        raise TypeError
    array = _holding(array, pad)
    narrow = {"int64": np.int32, "uint64": np.uint32, "float64": np.float32}
    with np.errstate(over="ignore"):  # float64's most negative value is a common "banned".
        return _cast(array, narrow.get(array.dtype.name, array.dtype))


def _holding(array: Any, pad: Any) -> Any:
    """In a dtype that holds `pad`. A float pad makes whole numbers floats."""
    if pad is None or not (jnp.issubdtype(array.dtype, np.integer) or array.dtype == bool):
        return array
    if isinstance(pad, float | np.floating):
        return array.astype(np.float32)
    return array if np.array(pad).astype(array.dtype) == pad else _cast(array, np.int32)


def _cast(array: Any, dtype: Any) -> Any:
    """Raises OverflowError where an integer would wrap, or on the device if one might."""
    if array.size and np.dtype(dtype).kind in "iu" and not np.can_cast(array.dtype, dtype):
        if isinstance(array, jax.Array):
            raise OverflowError(f"a JAX array of {array.dtype}, which needs .astype('int32')")
        if (wrapped := array[array.astype(dtype) != array]).size:
            raise OverflowError(wrapped[0])
    return array.astype(dtype)


def _joined(arrays: Sequence[Any], pad: Any) -> Any:
    """Stacks arrays, which with a `pad` may differ in size. An empty one may have any rank."""
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in arrays) else np
    if jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.extended):
        return xp.stack(arrays)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*[x.dtype for x in arrays if x.size] or [arrays[0].dtype])
    arrays = [_cast(x, dtype) for x in arrays]
    if pad is not None:
        rank = max(x.ndim for x in arrays)
        arrays = [x if x.size or x.ndim == rank else x.reshape([0] * rank) for x in arrays]
        shape = [max(sizes) for sizes in zip(*(x.shape for x in arrays), strict=True)]
        arrays = [padded(x, shape, pad) for x in arrays]
    return xp.stack(arrays)


def padded(array: Any, shape: Sequence[int], pad: Any) -> Any:
    widths = [(0, size - own) for size, own in zip(shape, array.shape, strict=True)]
    xp: Any = jnp if isinstance(array, jax.Array) else np
    return xp.pad(array, widths, constant_values=pad) if widths else array
