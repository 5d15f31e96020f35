"""The arrays that a batcher keeps on the device, and the calls that replace them."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxdecode.automata.guide import Guide
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.batcher.bitmasks import Bitmasks
from jaxdecode.batcher.drafts import GivenDrafts
from jaxdecode.batcher.program import (
    Constrained,
    Model,
    Shape,
    StepConfig,
    StepOutput,
    copy_prefix,
    forward,
    plan_step,
    run_step,
    try_rules,
)
from jaxdecode.batcher.prompts import PromptRows, score_rows
from jaxdecode.batcher.request import pad_like
from jaxdecode.batcher.rules import Level
from jaxdecode.batcher.slots import SlotProgress, SlotRules, Slots, put_row, put_rules
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback, Static
from jaxdecode.loops.eager.program import Program, on_device
from jaxdecode.ops.schedule import StepPlan


class Device:
    """Keeps every argument of the step placed as it was when the step was compiled."""

    def __init__(
        self,
        config: StepConfig,
        model: Model,
        cache: Any,
        copy_fn: Callback | None,
        idle: Slots,
        idle_rules: SlotRules,
        progress: SlotProgress,
    ) -> None:
        """`idle` is one row with no request, and `progress` that of idle slots. Both are NumPy."""
        model = on_device(model)
        self.config, self.model, self.cache = config, model, _own_buffers(cache, model)
        self._steps = {shape: Program(run_step, donates=[3, 5]) for shape in Shape}
        self._plan, self._copy = Program(plan_step), Program(copy_prefix, donates=[1])
        self._put_row, self._put_rules = Program(put_row, [0, 1]), Program(put_rules, [0])
        self.idle, self.idle_rules, self._no_progress = idle, idle_rules, progress
        self.max_slots = len(progress.running)
        self.upload = functools.partial(jax.device_put, device=_placement((cache, model)))
        self._no_masks = self.upload(Bitmasks.of_slots({}, self.max_slots, config.vocab_size))
        self._no_drafts = self.upload(progress.draft and GivenDrafts.of_slots({}, progress.draft))
        self._copy_fn = on_device(copy_fn)
        if copy_fn is not None:  # So that a wrong one is refused before any request needs it.
            places = self.upload(tuple(np.zeros(3, np.int32)))
            jax.eval_shape(functools.partial(copy_prefix, copy_fn), self.cache, *places)
        self.guide: Guide | None = None
        self.vocabulary: Vocabulary | None = None
        self._score, self._can_score = Program(score_rows), False
        self._levels = list(map(Level.of, idle_rules))
        self.clear_slots()
        if max(self._levels) > Level.KEYWORDS:
            limited = Constrained(self.rules, self._no_masks)
            jax.eval_shape(functools.partial(try_rules, config), self.slots, self.progress, limited)

    def trace_model(self, shape: Shape, item_rows: jax.Array | None) -> None:
        """So that `pinned` callbacks take the arrays that they close over now."""
        traced = functools.partial(forward, self.config, shape, self.model)
        rows = None if shape is Shape.DECODE else item_rows
        with contextlib.suppress(Exception):  # The first step that needs it will raise it again.
            jax.eval_shape(traced, self.cache, self.slots, self.progress, rows, None, None)

    def clear_slots(self) -> None:
        rows = jax.tree.map(lambda x: np.stack([x] * self.max_slots), (self.idle, self.idle_rules))
        self.slots, self.rules, self.progress = self.upload((*rows, self._no_progress))
        self._have_rules: set[int] = set()

    def lost(self) -> bool:
        """Whether a call took the arrays that were donated to it, and gave no good ones back."""
        try:
            jax.block_until_ready((self.progress, self.cache))
        except Exception:  # They were deleted, or hold the error of the program that made them.
            return True
        return False

    def set_params(self, params: Any) -> None:
        self.model = self.model._replace(params=_placed_like("params", params, self.model.params))

    def set_cache(self, cache: Any) -> None:
        self.cache = _own_buffers(_placed_like("cache", cache, self.cache), self.model)

    def fill(
        self, slot: int, row: Slots, rules: SlotRules | None = None, past_len: int = 0
    ) -> None:
        if rules is not None or slot in self._have_rules:
            own = jax.tree.map(pad_like, rules or self.idle_rules, self.idle_rules)
            self.rules = self._put_rules(self.rules, *self.upload((np.int32(slot), own)))
            (self._have_rules.discard if rules is None else self._have_rules.add)(slot)
        padded = self.upload((*np.int32([slot, past_len]), jax.tree.map(pad_like, row, self.idle)))
        self.slots, self.progress = self._put_row(self.slots, self.progress, *padded)

    def copy(self, source: int, target: int, length: int) -> None:
        assert self._copy_fn is not None
        places = self.upload(tuple(np.int32([source, target, length])))
        self.cache = self._copy(self._copy_fn, self.cache, *places)

    def plan(self) -> StepPlan:
        """The plan that the next step will make, on the host."""
        return jax.device_get(self._plan(Static(self.config), self.slots, self.progress))

    def step(
        self,
        shape: Shape,
        item_rows: jax.Array | None,
        level: Level,
        masks: dict[int, Bitmasks],
        drafts: dict[int, np.ndarray],
        scores_prompts: bool = False,
    ) -> StepOutput:
        """Starts a step. `masks` and `drafts` are by slot."""
        table = self._no_masks
        if masks:
            table = self.upload(Bitmasks.of_slots(masks, self.max_slots, self.config.vocab_size))
        rows = None if shape is Shape.DECODE else item_rows
        rules = tuple(
            stack for stack, own in zip(self.rules, self._levels, strict=True) if own <= level
        )
        limited = Constrained(rules, table, self.guide, self.vocabulary) if level else None
        given = self._no_drafts
        if drafts and self._no_progress.draft:
            given = self.upload(GivenDrafts.of_slots(drafts, self._no_progress.draft))
        state = self.cache, self.slots, self.progress
        self.cache, self.progress, output, prompt_rows = self._steps[shape](
            Static(self.config), Static(shape), self.model, *state, rows, limited, given
        )
        if scores_prompts:
            return output._replace(prompts=self._score(*self._scoring(prompt_rows)))
        return output

    def try_scoring(self, item_rows: jax.Array | None) -> None:
        """Raises now if the head cannot score a prompt. Later, that would cost a step's tokens."""

        def traced(*state: Any) -> None:
            step = functools.partial(forward, self.config, Shape.BUDGET, self.model)
            rows = step(*state).prompt_rows
            score_rows(*(x.value if isinstance(x, Static) else x for x in self._scoring(rows)))

        if not self._can_score:
            jax.eval_shape(traced, self.cache, self.slots, self.progress, item_rows, None, None)
            self._can_score = True

    def _scoring(self, rows: PromptRows | None) -> tuple[Any, ...]:
        config = self.config.vocab_size, self.config.report.top_n, self.config.backend
        return *map(Static, config), self.model.head_fn, self.model.params, rows

    def rehearse(self, shapes: list[Shape], item_rows: jax.Array | None) -> None:
        """Runs every program with no request in any slot, and leaves the real slots as they are."""
        real = self.slots, self.rules, self._have_rules, self.progress
        past_len = jax.device_get(self.progress.past_len)
        with contextlib.suppress(Exception):  # A head may take only a row for each slot.
            self.try_scoring(item_rows)
        self.clear_slots()
        try:
            # Twice, since the cache that a step returns may be placed unlike the caller's.
            for shape in shapes * 2:
                self.fill(0, self.idle, self.idle_rules)
                for level in sorted({Level.NONE, *self._levels}):
                    # A model may clear the state of a slot that has no past.
                    self.progress = self.progress._replace(past_len=self.upload(past_len.copy()))
                    scores = self._can_score and shape is Shape.BUDGET
                    jax.block_until_ready(self.step(shape, item_rows, level, {}, {}, scores))
                if self._copy_fn is not None:  # Not run, since every slot may hold something.
                    places = self.upload(tuple(np.zeros(3, np.int32)))
                    self._copy.prepare(self._copy_fn, self.cache, *places)
                if item_rows is not None:
                    self.plan()
        finally:
            self.slots, self.rules, self._have_rules, self.progress = real


def _placement(model: Any) -> Sharding | None:
    """Where the step's results will live. Slots that began elsewhere would compile it again."""
    for leaf in jax.tree.leaves(model):
        if isinstance(leaf, jax.Array) and leaf.committed:
            if isinstance(leaf.sharding, NamedSharding):
                return NamedSharding(leaf.sharding.mesh, PartitionSpec())
            return leaf.sharding
    return None


def _placed_like(name: str, new: Any, old: Any) -> Any:
    """`new`, placed so that the programs which were compiled for `old` take it."""
    Checks("Batcher").like(name, new, old, "the last")

    def place(new: Any, old: Any) -> Any:
        new = new.copy() if isinstance(new, np.ndarray) else new  # JAX may go on reading it.
        if isinstance(old, jax.Array) and old.committed:
            # JAX would compile a program to cut up an array that is whole on one device.
            cut = (
                isinstance(new, jax.Array)
                and len(new.devices()) == 1
                and not old.is_fully_replicated
            )
            return jax.device_put(jax.device_get(new) if cut else new, old.sharding)
        # To `jit`, a committed array is another signature. Only the host can undo that.
        committed = isinstance(new, jax.Array) and new.committed
        return jax.device_put(jax.device_get(new) if committed else new)

    return jax.tree.map(place, new, old)


def _own_buffers(cache: Any, model: Model) -> Any:
    """Copies each array whose memory another has too, since a step cannot donate it."""

    def address(x: jax.Array) -> int:
        return x.addressable_data(0).unsafe_buffer_pointer()

    seen = {address(x) for x in jax.tree.leaves(model) if isinstance(x, jax.Array)}

    def own(x: Any) -> Any:
        if isinstance(x, jax.Array):
            x = jax.device_put(x, may_alias=False) if address(x) in seen else x
            seen.add(address(x))
        return x

    return jax.tree.map(own, cache)
