"""The rules that a batcher's slots hold: every keyword's, and then those that it was given."""

import enum
import functools
import operator

import jax
import numpy as np

from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.request import Request
from jaxdecode.batcher.slots import Array, SlotRules
from jaxdecode.core.checks import Checks, OpChecks
from jaxdecode.core.rule import Rule, Stack, checked_rules, has, map_fields, name_of, require_alike
from jaxdecode.ops.step.sequence import NEED_THE_ROW
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.registry import KEYWORD_RULES, REQUEST_DEFAULTS
from jaxdecode.rules.keywords.room import MAX_LEN

_ON, _OFF = np.array(True), np.array(False)
_keywords_of = operator.attrgetter(*REQUEST_DEFAULTS)


class Level(enum.IntEnum):
    """How much a draw heeds. Each level has those before it, and its own programs."""

    NONE = 0  # It reads no earlier token.
    HISTORY = 1  # Penalties, stop sequences and drafts.
    KEYWORDS = 2  # Their rules, with bitmasks, automata and stops on text.
    FUSED = 3  # The caller's rules.
    STORED = 4  # Those of them that need the edited logits.

    @classmethod
    def of(cls, stack: Stack) -> "Level":
        if stack.rule._is_keyword:
            return cls.KEYWORDS
        return cls.STORED if has(stack, *NEED_THE_ROW) else cls.FUSED


def idle_rules(check: Checks, limits: Limits, rules: object) -> SlotRules:
    """One slot's, all off and at their full sizes."""

    def emptied(name: str, pad: object, array: np.ndarray) -> np.ndarray:
        if pad is None:
            return array
        return np.full([max(size, 1) for size in array.shape], pad, array.dtype)

    given = _on_host(check, rules)
    ours = [rule.idle(limits.room) for rule in KEYWORD_RULES]
    return tuple(Stack(rule, _OFF) for rule in (*ours, *(map_fields(emptied, x) for x in given)))


def request_rules(request: Request, limits: Limits, idle: SlotRules) -> SlotRules | None:
    """Checks a request's rules, and returns them unpadded, or None if it has none."""
    if request.rules is Request.rules and all(
        map(operator.is_, _keywords_of(request), REQUEST_DEFAULTS.values())
    ):
        return None
    check, on_host = Checks("Batcher.submit", batch=()), OpChecks("Batcher.submit", batch=())
    fields, on_host.sizes["V"] = vars(request), limits.vocab_size
    own: dict[int, Rule | None] = {}
    for place, cls in enumerate(KEYWORD_RULES):
        if any(fields[name] is not x for name, x in cls.request_defaults().items()):
            own[place] = cls.of_request(on_host, fields, limits.room)
    place = len(KEYWORD_RULES) - 1
    for rule in _on_host(check, request.rules):
        for name, low, high in rule._ranges:
            check.reals(f"{name_of(rule)}.{name}", getattr(rule, name), "", low=low, high=high)
        place, fitted = _placed(check, rule, idle, place + 1)
        own[place] = fitted
    if all(rule is None for rule in own.values()):
        return None
    rules = map(own.get, range(len(idle)))
    return tuple(off if x is None else Stack(x, _ON) for x, off in zip(rules, idle, strict=True))


def narrowed(rules: SlotRules, width: int) -> SlotRules:
    """With only `width` entries of each list that has one for every step."""

    def cut(stack: Stack) -> Stack:
        lists = {name: x[..., :width] for name, x in _by_step(stack).items()}
        return Stack(type(stack.rule)(**vars(stack.rule) | lists), stack.on) if lists else stack

    return tuple(map(cut, rules))


def steps_in(rules: SlotRules) -> int:
    """The length of the longest such list that one request has."""
    return max((len(x) for stack in rules if stack.on for x in _by_step(stack).values()), default=0)


def _by_step(stack: Stack) -> dict[str, Array]:
    keywords = stack.rule.keywords() if isinstance(stack.rule, KeywordRule) else {}
    return {name: getattr(stack.rule, name) for name, k in keywords.items() if MAX_LEN in k.room}


def _on_host(check: Checks, rules: object) -> list[Rule]:
    def fetched(name: str, pad: object, array: jax.Array) -> np.ndarray:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            need = "numbers: give jax.random.key_data(key), and use wrap_key_data in the method"
            raise check.type_error(name, "a PRNG key", need)
        return jax.device_get(array)

    return [map_fields(fetched, rule) for rule in checked_rules(check, rules, stacks=False)]


def _placed(check: Checks, rule: Rule, idle: SlotRules, start: int) -> tuple[int, Rule]:
    """The first place from `start` on that has room for `rule`, and the rule in its dtypes."""
    places = [place for place, stack in enumerate(idle) if type(stack.rule) is type(rule)]
    names = [name_of(stack) for stack in idle[len(KEYWORD_RULES) :]]
    if not places:
        need = f"of the classes in Batcher(rules=...), which are [{', '.join(names)}]"
        raise check.error("rules", name_of(rule), need)
    need = f"in the order of Batcher(rules=[{', '.join(names)}]), each at most as often"
    error = check.error("rules", f"{name_of(rule)} out of order", need)
    for place in (place for place in places if place >= start):
        try:
            require_alike(check, rule, idle[place].rule, "the batcher's")
            return place, map_fields(functools.partial(_fitted, check), rule, idle[place].rule)
        except ValueError as misfit:
            error = misfit
    raise error


def _fitted(check: Checks, name: str, pad: object, own: np.ndarray, room: np.ndarray) -> np.ndarray:
    if pad is not None and not own.size:
        return room
    if pad is None and own.shape != room.shape:
        need = f'of shape {room.shape}, as in the batcher\'s, or have a "pad" in its metadata'
        raise check.error(name, f"shape {own.shape}", need)
    if own.ndim != room.ndim or any(np.greater(own.shape, room.shape)):
        raise check.error(name, f"shape {own.shape}", f"no larger than the batcher's, {room.shape}")
    is_whole = room.dtype.kind in "biu"
    if is_whole and (own.astype(room.dtype) != own).any():
        need = f"values of {room.dtype}, as in the batcher's. Give the batcher's a wider dtype"
        raise check.error(name, f"dtype {own.dtype}", need)
    return own.astype(room.dtype)
