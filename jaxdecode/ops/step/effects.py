"""Calls the rules' methods for each row, checks their results, and puts those together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import INT32_MAX, Checks
from jaxdecode.core.history import History, for_rule
from jaxdecode.core.rows import each_row
from jaxdecode.core.rule import Rule, Stack, has, name_of
from jaxdecode.ops.step.forcing import Forced
from jaxdecode.sampling.edits import Edits
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla.edits import totalled

T = TypeVar("T")
Stacks: TypeAlias = tuple[Stack, ...]

_LISTS = ("biases", "amounts", "bans", "forces", "_forces_when_allowed")


def by_row(rules: Sequence[Rule]) -> Stacks:
    return tuple(rule._by_row() for rule in rules)


def any_has(rules: Sequence[Rule], *methods: str) -> bool:
    return any(has(rule, *methods) for rule in rules)


def effects(rules: Stacks, history: History, edits: Edits) -> tuple[Edits, Forced | None]:
    """`edits` with what the rules add and ban, and the tokens that they force."""
    if not any_has(rules, *_LISTS):
        return edits, None
    given = None
    if edits.bias is not None and any_has(rules, "biases"):
        given = edits.bias_ids, edits.bias
    lists, forced = each_row(_effects, history, rules, given)
    return dataclasses.replace(edits, **lists), forced


def new_logits(rules: Stacks, history: History, logits: jax.Array) -> jax.Array:
    return each_row(_new_logits, history, rules, logits) if any_has(rules, "logits") else logits


# All below sees one row.


class Call(NamedTuple):
    """One method of one rule."""

    rule: Rule
    method: str
    history: History
    on: jax.Array | None  # None if every row has the rule.

    def __call__(self, *args: jax.Array) -> Any:
        try:
            return getattr(self.rule, self.method)(self.history, *args)
        except Exception as error:
            beams = " In a beam search, history.key is None." * self.history._is_beam
            error.add_note(f"That was in {self.check.op}, which sees one row.{beams}")
            if isinstance(error, jax.errors.ConcretizationTypeError):
                error.add_note('A field is traced, unless its metadata has "static": True.')
            raise

    @property
    def check(self) -> Checks:
        return Checks(f"{name_of(self.rule)}.{self.method}")

    def ids(self, value: Any, shape: str) -> jax.Array:
        ids = self.check.ints("its ids" if shape else "its result", value, shape)
        return ids if self.on is None else jnp.where(self.on, ids, -1)

    def banned(self) -> jax.Array:
        return self.ids(self(), "n")

    def amounts(self) -> tuple[jax.Array, jax.Array]:
        if not isinstance(pair := self(), tuple | list) or len(pair) != 2:
            raise self.check.type_error("its result", f"{pair!r:.60}", "a pair (ids, amounts)")
        ids, amounts = self.ids(pair[0], "n"), pair[1]
        if self.rule._is_keyword or jnp.isscalar(amounts):
            amounts = jnp.broadcast_to(jnp.asarray(amounts, jnp.float32), ids.shape)
        return ids, self.check.floats("its amounts", amounts, str(len(ids))).astype(jnp.float32)

    def listed(self, entries: Callable[["Call"], T]) -> T:
        """`entries(self)`: ids, or ids and their amounts.

        A batcher's slots hold every keyword's rule at its full size, and mostly none uses it.
        """
        if self.on is None or not self.rule._is_keyword:
            return entries(self)
        traced, types = jax.make_jaxpr(lambda: entries(self), return_shape=True)()
        padding = jax.tree.map(lambda x: jnp.full(x.shape, -(x.dtype.kind == "i"), x.dtype), types)

        def replayed() -> T:
            leaves = jax.core.eval_jaxpr(traced.jaxpr, traced.consts)
            return jax.tree.unflatten(jax.tree.structure(types), leaves)

        return lax.cond(any_row(self.on), replayed, lambda: padding)

    def flags(self, *args: jax.Array, shape: str = "") -> jax.Array:
        flags = self.check.array("its result", self(*args), shape)
        if flags.dtype != bool:
            raise self.check.type_error("its result", f"dtype {flags.dtype}", "of dtype bool")
        return flags


def calls(rules: Stacks, history: History, method: str) -> Iterator[Call]:
    place: jax.Array | int = 0  # Among the caller's rules that this row has.
    for stack in rules:
        if has(stack, method):
            yield Call(stack.rule, method, for_rule(history, place, stack.on), stack.on)
        if not stack.rule._is_keyword:
            place += 1 if stack.on is None else stack.on.astype(jnp.int32)


def when(on: jax.Array | None, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` in a row where `on` holds or is None. It is not run if that is no row."""
    if on is None:
        return compute()

    def chosen() -> T:
        return jax.tree.map(functools.partial(jnp.where, on), compute(), otherwise)

    return lax.cond(any_row(on), chosen, lambda: otherwise)


def stops_by_rule(rules: Stacks, history: History) -> tuple[jax.Array, jax.Array]:
    """Whether a rule stops the row at its newest token, and whether stops count there."""

    def any_says(method: str) -> jax.Array:
        says = (x.flags() & (True if x.on is None else x.on) for x in calls(rules, history, method))
        return functools.reduce(jnp.logical_or, says, jnp.bool_(False))

    return any_says("stops"), ~any_says("_holds_stops")


def _on_beams(fn: Callable[..., T], history: History, *arrays: jax.Array) -> T:
    """`fn(history, *arrays)`, for each beam if the row is a request that has several."""
    if not history._is_beam:
        return fn(history, *arrays)

    def on_beam(output: jax.Array, allowed: jax.Array | None, *arrays: jax.Array) -> T:
        return fn(dataclasses.replace(history, output=output, _allowed=allowed), *arrays)

    return jax.vmap(on_beam)(history.output, history._allowed, *arrays)


def _effects(
    history: History, rules: Stacks, given: tuple[jax.Array, jax.Array] | None
) -> tuple[dict[str, jax.Array], Forced | None]:
    def of(history: History) -> tuple[dict[str, jax.Array], Forced | None]:
        lists = {}
        biases = [call.amounts() for call in calls(rules, history, "biases")]
        if given is not None:
            biases.insert(0, (given[0], jnp.broadcast_to(jnp.float32(given[1]), given[0].shape)))
        if biases:
            lists["bias_ids"], lists["bias"] = map(jnp.concatenate, zip(*biases, strict=True))
        if adders := list(calls(rules, history, "amounts")):
            ids, added = map(
                jnp.concatenate, zip(*(x.listed(Call.amounts) for x in adders), strict=True)
            )
            is_distinct = not ids.size or (len(adders) == 1 and adders[0].rule._is_keyword)
            lists["added_ids"], lists["added"] = (
                (ids, added) if is_distinct else totalled(ids, added)
            )
        if bans := [call.listed(Call.banned) for call in calls(rules, history, "bans")]:
            # The longest goes last, where the kernels can skip its padding.
            lists["banned_ids"] = jnp.concatenate(sorted(bans, key=len))
        return {name: x for name, x in lists.items() if x.size}, _forced(rules, history)

    return _on_beams(of, history)


def _forced(rules: Stacks, history: History) -> Forced | None:
    def first(method: str) -> jax.Array:
        token = jnp.full_like(history.length, -1)
        for call in calls(rules, history, method):
            token = jnp.where(token >= 0, token, call.ids(call(), "").clip(-1))
        return jnp.where(token < history.vocab_size, token, INT32_MAX)  # Past a padded head too.

    if not any_has(rules, "forces", "_forces_when_allowed"):
        return None
    given = first("forces")
    return Forced(given, jnp.where(given >= 0, -1, first("_forces_when_allowed")))


def _new_logits(history: History, rules: Stacks, logits: jax.Array) -> jax.Array:
    def changed(call: Call, old: jax.Array) -> jax.Array:
        new = call.check.floats("its result", call(old), str(len(old))).astype(jnp.float32)
        return jnp.where(jnp.isfinite(old), new, old)  # It can neither lift a ban nor hide a NaN.

    def of(history: History, logits: jax.Array) -> jax.Array:
        row = logits[: history.vocab_size].astype(jnp.float32)
        for call in calls(rules, history, "logits"):
            row = when(call.on, functools.partial(changed, call, row), row)
        return jnp.pad(row, (0, len(logits) - len(row)), constant_values=-jnp.inf)

    return _on_beams(of, history, logits)
