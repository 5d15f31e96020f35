"""A request to the batching loop, and the checks that turn it into a slot's row."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.prefixes import Prompt
from jaxdecode.batcher.slots import Slots
from jaxdecode.core.checks import ArrayLike, Checks, OpChecks
from jaxdecode.core.rule import Rule
from jaxdecode.core.settings import PENALTIES, SAMPLING, check_traced, suggests_keywords
from jaxdecode.loops import text_stops
from jaxdecode.ops.split_fuse import locate_items
from jaxdecode.rules.keywords.registry import RequestKeywords
from jaxdecode.rules.keywords.signatures import with_constraint_fields
from jaxdecode.sampling.automaton import FREE
from jaxdecode.sampling.edits import Penalties
from jaxdecode.sampling.settings import SamplingSettings

_SEEDS = 2**64  # A negative seed stands for the unsigned one with the same bits.
_NO_IDS = np.zeros(0, np.int32)


@dataclasses.dataclass(frozen=True)
@with_constraint_fields
class Request:
    """One prompt for a `Batcher`, with its own settings. None turns any of them off.

    Attributes:
        prompt: The token ids, with one placeholder for each token of each item.
        max_new_tokens: The most tokens to generate. It may be 0 only with `prompt_logprobs`.
        items: A `(length, payload)` pair for each item, in the prompt's order. The payload is
            anything that the batcher's `ItemEncoder` understands.
        temperature: As for `sample`, like `top_k`, `top_p` and `min_p`.
        repetition: As for `apply_penalties`, like `frequency` and `presence`.
        seed: A PRNG key, or any 64-bit integer, which stands for `jax.random.key(seed)` as
            `jax_enable_x64` makes it. Token `n` is drawn with `fold_in(key, n)`, as in `generate`.
            The default is the request's id, folded into the batcher's `seed` if it has one.
        eos_ids: An id, or several, that end the request. -1 is padding.
        stop: A text, or a list of texts and sequences of ids, that end it as in `generate`.
            A text needs a batcher with a `vocabulary`.
        bias: What to add to the logits, by token id. -inf bans a token.
        automaton_index: Its automaton in the batcher's stack, or -1 for none.
        cache_salt: Any hashable value. It shares a prefix only with requests whose salt is equal.
        prompt_logprobs: Whether to score its prompt, into `StepReport.prompts`. It then reuses no
            prefix.
        data: What the model needs to know about it, such as an adapter's index. It has the
            structure and shapes of the batcher's `data`, and must be equal to share a prefix.
        rules: Its own `Rule`s. They must be of classes that the batcher was given, in that order.
        **constraints

    Example:
        >>> import jaxdecode
        >>> request = jaxdecode.Request([5, 9, 2], max_new_tokens=16, top_p=0.9, stop=[[7, 8]])
        >>> request.temperature
        1.0
    """

    prompt: ArrayLike
    max_new_tokens: int
    _: dataclasses.KW_ONLY
    items: Sequence[tuple[int, Any]] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    seed: int | jax.Array | None = None
    eos_ids: ArrayLike = ()
    stop: Sequence[ArrayLike | str] | str = ()
    bias: Mapping[int, float] | None = None
    automaton_index: int = -1
    cache_salt: Hashable = None
    prompt_logprobs: bool = False
    data: Any = None
    rules: Sequence[Rule | None] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.kw_only and getattr(self, field.name) is None:
                object.__setattr__(self, field.name, field.default)

    if TYPE_CHECKING:  # The constraints' fields are added as the class is made.

        def __init__(
            self,
            prompt: ArrayLike,
            max_new_tokens: int,
            *,
            items: Sequence[tuple[int, Any]] = (),
            temperature: float = 1.0,
            top_k: int = 0,
            top_p: float = 1.0,
            min_p: float = 0.0,
            repetition: float = 1.0,
            frequency: float = 0.0,
            presence: float = 0.0,
            seed: int | jax.Array | None = None,
            eos_ids: ArrayLike = (),
            stop: Sequence[ArrayLike | str] | str = (),
            bias: Mapping[int, float] | None = None,
            automaton_index: int = -1,
            cache_salt: Hashable = None,
            prompt_logprobs: bool = False,
            data: Any = None,
            rules: Sequence[Rule | None] = (),
            **constraints: Unpack[RequestKeywords],
        ) -> None: ...

        def __getattr__(self, constraint: str) -> Any: ...


Request.__init__ = suggests_keywords(Request.__init__, partner="Batcher")  # type: ignore[method-assign]


@dataclasses.dataclass(frozen=True)
class ItemEncoder:
    """How a `Batcher` turns items, such as image tiles, into rows of the model's input.

    Attributes:
        encode_fn: `(params, payload) -> [length, width]`. The host calls it once for each item,
            at the start of the step that runs the item. Apply `jax.jit` to it yourself.
        placeholder_id: The id that stands for one token of an item in a prompt.
        width: The width of an encoded row.
        dtype: The dtype of `PackedBatch.item_rows`.
        max_items: The most items in one request.
        item_budget: The most items in one step. None means as many as fit the token budget.

    Example:
        >>> import jaxdecode
        >>> encoder = jaxdecode.ItemEncoder(
        ...     lambda params, patches: patches @ params["vision"], placeholder_id=9, width=576
        ... )
        >>> encoder.max_items
        64
    """

    encode_fn: Callable[[Any, Any], jax.Array]
    placeholder_id: int
    width: int
    dtype: jax.typing.DTypeLike = jnp.float32
    _: dataclasses.KW_ONLY
    max_items: int = 64
    item_budget: int | None = None


def idle_row(limits: Limits, order: SamplingSettings, data: Any) -> Slots:
    """The row of a slot with no request, which also gives every field's full shape.

    `order` has the flags that every slot shares, and `data` is the batcher's default.
    """
    zero, check = np.zeros((), np.int32), Checks("Batcher", batch=())
    no_tokens = np.full(limits.max_len, -1, np.int32)
    no_items = np.zeros(limits.max_items, np.int32)
    return Slots(
        prompt=no_tokens,
        prompt_len=zero,
        item_starts=no_items,
        item_lens=no_items,
        **_settings(Request((), 1), order),
        key_data=key_data(check, 0),
        eos_ids=np.full(limits.max_stops, -1, np.int32),
        stop=np.full((limits.max_stops, limits.max_stop_len), -1, np.int32),
        texts=text_stops.blank(limits.max_stops) if limits.has_vocabulary else None,
        stop_places=np.full(limits.max_stops, -1, np.int32),
        limit=zero,
        scores_prompt=np.zeros((), bool),
        first_state=np.full((), FREE, np.int32),
        arrival=zero,
        data=_on_host(check, data),
    )


def request_row(
    request: Request,
    default_key: np.ndarray,
    limits: Limits,
    idle: Slots,
    starts: Sequence[int] = (),
) -> Slots:
    """Checks a request and returns its row, unpadded so that a long queue stays small.

    `default_key` is the data of the key that serves if it has no seed. `starts` has the first state
    of each of the batcher's automata.
    """
    check = Checks("Batcher.submit", batch=())
    if not isinstance(request, Request):
        raise check.type_error("request", type(request).__name__, "a jaxdecode.Request")
    if not isinstance(request.items, Sized):
        got = type(request.items).__name__
        raise check.type_error("items", got, "a sequence, which may be empty")
    prompt = limits.room.ids(check, "prompt", request.prompt)
    if not prompt.size:
        raise check.error("prompt", "an empty one", "at least one token long")
    scores_prompt = check.flag("prompt_logprobs", request.prompt_logprobs)
    limit = check.static_int("max_new_tokens", request.max_new_tokens, low=int(not scores_prompt))
    if prompt.size + limit > limits.max_len:
        got, need = f"{prompt.size} + {limit} tokens", f"at most max_len = {limits.max_len}"
        raise check.error("the prompt plus max_new_tokens", got, need)
    is_one = not isinstance(request.eos_ids, list | tuple) and jnp.isscalar(request.eos_ids)
    eos_ids = [request.eos_ids] if is_one else request.eos_ids
    eos_ids = limits.room.ids(check, "eos_ids", eos_ids, padded=True)
    limits.room.require(check, "eos_ids", eos_ids.size, "max_stops")
    index = check.static_int("automaton_index", request.automaton_index, low=-1)
    if index >= len(starts):
        need = f"-1, or less than the number of automata that the batcher has, {len(starts)}"
        raise check.error("automaton_index", str(index), need)
    item_starts, item_lens = _items(check, request.items, prompt, limits, idle)
    return idle._replace(
        prompt=prompt,
        prompt_len=np.int32(prompt.size),
        item_starts=item_starts,
        item_lens=item_lens,
        **_settings(request, idle.sampling),
        key_data=default_key if request.seed is None else key_data(check, request.seed),
        eos_ids=eos_ids,
        **_stops(check, request.stop, limits, idle),
        scores_prompt=np.bool_(scores_prompt),
        limit=np.int32(limit),
        first_state=np.int32(FREE if index < 0 else starts[index]),
        data=_data(check, request.data, idle.data),
    )


def shared_prompt(request: Request, row: Slots) -> Prompt:
    try:
        hash(request.cache_salt)
    except TypeError:
        got, need = type(request.cache_salt).__name__, "hashable, like a string or a tuple"
        raise Checks("Batcher.submit").type_error("cache_salt", got, need) from None
    has_items = len(request.items) > 0
    tokens = row.prompt[: row.item_starts[0] if has_items else None]
    data = (hashlib.blake2b(x.tobytes()).digest() for x in jax.tree.leaves(row.data))
    return Prompt(tokens, (request.cache_salt, *data), has_items)


def pad_like(value: np.ndarray, padding: np.ndarray) -> np.ndarray:
    """A copy of `padding` with `value` in its leading corner."""
    padded = padding.copy()
    padded[tuple(map(slice, value.shape))] = value
    return padded


def _settings(request: Request, order: SamplingSettings) -> dict[str, Any]:
    """The fields of a row that decide its draws."""

    def checked(names: Iterable[str]) -> dict[str, Any]:
        values = ((name, getattr(request, name)) for name in names)
        return {
            name: (_known_setting if type(x) in (int, float) else _setting)(name, x)
            for name, x in values
        }

    return {
        "sampling": SamplingSettings(**vars(order) | checked(SAMPLING)),
        "penalties": Penalties(**checked(PENALTIES)),
    }


def _setting(name: str, value: Any) -> np.generic:
    given = {name: jax.device_get(value)}  # Ranges are checked on the host only.
    return check_traced(OpChecks("Batcher.submit", batch=()), given)[name][()]


# Requests mostly repeat a few values, and their checks take as long as all the rest of `submit`.
_known_setting = functools.lru_cache(maxsize=1024, typed=True)(_setting)


def key_data(check: Checks, seed: Any) -> np.ndarray:
    if isinstance(seed, float | str):
        raise check.type_error("seed", repr(seed), "a PRNG key or an int")
    kind = jax.config.jax_default_prng_impl
    if isinstance(seed, int | np.integer):
        number = check.static_int("seed", seed, low=-_SEEDS // 2, high=_SEEDS - 1) % _SEEDS
        if kind == "threefry2x32" and not jax.config.jax_random_seed_offset:
            return np.array(divmod(number, 2**32), np.uint32)  # With no wait for the device.
        with jax.enable_x64(True):  # Without it, JAX would drop the upper half.
            seed = jax.random.key(jax.device_put(np.uint64(number)))
    key = check.keys("seed", seed)
    if str(jax.random.key_impl(key)) != kind:
        raise check.type_error("seed", f"a {key.dtype}", "a key of JAX's default kind")
    return jax.device_get(jax.random.key_data(key))


def _stops(check: Checks, stop: Any, limits: Limits, idle: Slots) -> dict[str, Any]:
    """The two tables. An empty sequence is left out of them, so `stop_places` has their places."""
    if stop is Request.stop:
        texts = None if idle.texts is None else idle.texts[:0]
        return {"stop": idle.stop[:0], "texts": texts, "stop_places": _NO_IDS}
    stop, texts = text_stops.split_stops(check, stop, limits.has_vocabulary)
    lists = limits.room.lists(check, "stop", stop)
    if texts is not None and texts.ndim > 2:
        raise check.error("stop", "a list of lists of texts", "a list of texts or sequences of ids")
    for index, ids in enumerate(lists):
        limits.room.require(check, f"stop[{index}]", ids.size, "max_stop_len")
    spelt = text_stops.blank(len(lists))
    spelt = spelt if texts is None else pad_like(texts, spelt)
    places = [i for i, ids in enumerate(lists) if ids.size or spelt[i, -1] != text_stops.NO_BYTE]
    limits.room.require(check, "stop", len(places), "max_stops")
    table = idle.stop[: len(places)].copy()
    for row, place in zip(table, places, strict=True):
        row[: lists[place].size] = lists[place]
    own = None if idle.texts is None else spelt[places if texts is not None else []]
    return {"stop": table, "texts": own, "stop_places": np.int32(places)}


def _data(check: Checks, data: Any, default: Any) -> Any:
    if data is None:
        return default
    if default is None:
        need = "None, since the batcher has no default. Build it with data=..."
        raise check.error("data", f"{data!r:.40}", need)
    own = _on_host(check, data)
    check.like("data", own, default, "the batcher's data")
    return own


def _on_host(check: Checks, data: Any) -> Any:
    """A copy, in the dtypes that JAX would give it."""

    def copy(x: Any) -> np.ndarray:
        if jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key):
            raise check.type_error(
                "data", "a PRNG key", "numbers, so pass jax.random.key_data(key)"
            )
        return np.array(jax.device_get(check.data("data", x, "*")))

    return jax.tree.map(copy, data)


def _items(
    check: Checks, items: Sequence[tuple[int, Any]], prompt: np.ndarray, limits: Limits, idle: Slots
) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of a request's items."""
    if limits.placeholder_id < 0:
        if len(items):
            raise check.error("items", f"{len(items)}", "empty, since the batcher has no encoder")
        return idle.item_starts, idle.item_lens
    limits.room.require(check, "items", len(items), "max_items")
    lens = idle.item_lens.copy()
    for index, item in enumerate(items):
        name = f"items[{index}]"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise check.type_error(name, type(item).__name__, "a (length, payload) pair")
        lens[index] = check.static_int(f"the length of {name}", item[0], low=1)
        limits.room.require(check, name, lens[index], "token_budget")

    found, wanted = np.count_nonzero(prompt == limits.placeholder_id), lens.sum()
    name = f"the placeholders (id {limits.placeholder_id}) in the prompt"
    if found != wanted:
        raise check.error(name, str(found), f"as many as the {wanted} tokens of its items")
    if not wanted:
        return idle.item_starts, idle.item_lens
    padded = pad_like(prompt, idle.prompt[: limits.width_for(len(prompt))])  # So that few compile.
    starts, ok = jax.device_get(locate_items(padded, lens, placeholder_id=limits.placeholder_id))
    if not ok:
        raise check.error(name, "text inside an item", "contiguous within each item")
    return starts, lens
