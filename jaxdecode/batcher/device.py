"""The arrays that a batcher keeps on the device, and the calls that replace them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxdecode.automata.guide import Guide
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.batcher import bitmasks
from jaxdecode.batcher.drafts import GivenDrafts
from jaxdecode.batcher.draw import Constrained, StepOutput, draw
from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.program import (
    Forward,
    Model,
    Shape,
    StepConfig,
    copy_prefix,
    forward,
    plan_step,
)
from jaxdecode.batcher.prompts import PromptRows, score_rows
from jaxdecode.batcher.rules import Level
from jaxdecode.batcher.slot_state import SlotState
from jaxdecode.batcher.slots import SlotProgress, SlotRules, Slots
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback, Static
from jaxdecode.loops.eager.program import Program, on_device
from jaxdecode.ops.schedule import StepPlan

_COMPILERS = 4  # Programs that `rehearse` compiles at a time. Each takes memory, and several cores.


class Ran(NamedTuple):
    """A step whose model has run, and which has yet to draw."""

    shape: Shape
    forward: Forward
    prompt_rows: PromptRows | None


class Device:
    """Keeps every argument of the step placed as it was when the step was compiled."""

    def __init__(
        self,
        config: StepConfig,
        limits: Limits,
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
        self.limits, self._config = limits, Static(config)
        self._forward = Program(forward, donates=[3])
        # Shapes share a compiled draw, unless their logits are placed differently.
        self._draws = {shape: Program(draw, donates=[4]) for shape in Shape}
        self._plan, self._copy = Program(plan_step), Program(copy_prefix, donates=[1])
        self.idle, self.idle_rules, self._no_progress = idle, idle_rules, progress
        self.max_slots = len(progress.running)
        self.upload = functools.partial(jax.device_put, device=_placement((cache, model)))
        self.state = SlotState(limits, idle, idle_rules, progress, self.upload)
        self._no_masks = self.upload(bitmasks.of_slots({}, self.max_slots, config.vocab_size))
        self._no_drafts = self.upload(progress.draft and GivenDrafts.of_slots({}, progress.draft))
        self._copy_fn = on_device(copy_fn)
        if copy_fn is not None:  # So that a wrong one is refused before any request needs it.
            places = self.upload(tuple(np.zeros(3, np.int32)))
            jax.eval_shape(functools.partial(copy_prefix, copy_fn), self.cache, *places)
        self.guide: Guide | None = None
        self.vocabulary: Vocabulary | None = None
        self._score, self._can_score = Program(score_rows), False
        self._levels = list(map(Level.of, idle_rules))
        least = Level.HISTORY if limits.max_draft else Level.NONE
        self._all_levels = sorted({least, Level.HISTORY, *self._levels})
        if max(self._levels) > Level.KEYWORDS:
            self._try_rules()

    def _try_rules(self) -> None:
        """Traces a draw, so that a faulty rule is refused before any request needs it."""
        logits = jax.ShapeDtypeStruct((self.max_slots, self.config.vocab_size), np.float32)
        ran = Forward(logits, np.zeros((3, self.max_slots), np.int32), None)
        traced = functools.partial(draw, self.config, (max(self._levels), self.limits.width_for(0)))
        limited = Constrained(self.state.rules, self._no_masks)
        jax.eval_shape(traced, ran, self.state.slots, self.state.progress, limited)

    def trace_model(self, shape: Shape, item_rows: jax.Array | None) -> None:
        """So that `pinned` callbacks take the arrays that they close over now."""
        traced = functools.partial(forward, self.config, shape, self.model)
        with contextlib.suppress(Exception):  # The first step that needs it will raise it again.
            jax.eval_shape(traced, *self._operands(shape, item_rows))

    def lost(self) -> bool:
        """Whether a call took the arrays that were donated to it, and gave no good ones back."""
        try:
            jax.block_until_ready((self.state.progress, self.cache))
        except Exception:  # They were deleted, or hold the error of the program that made them.
            return True
        return False

    def set_params(self, params: Any) -> None:
        self.model = self.model._replace(params=_placed_like("params", params, self.model.params))

    def set_cache(self, cache: Any) -> None:
        self.cache = _own_buffers(_placed_like("cache", cache, self.cache), self.model)

    def copy(self, source: int, target: int, length: int) -> None:
        assert self._copy_fn is not None
        places = self.upload(tuple(np.int32([source, target, length])))
        self.cache = self._copy(self._copy_fn, self.cache, *places)

    def plan(self) -> StepPlan:
        """The plan that the next step will make, on the host."""
        self.state.write()
        return jax.device_get(self._plan(self._config, self.state.slots, self.state.progress))

    def forward(
        self,
        shape: Shape,
        item_rows: jax.Array | None,
        drafts: dict[int, np.ndarray],
    ) -> Ran:
        """Starts a step. `drafts` is by slot."""
        self.state.write()
        operands = self._operands(shape, item_rows, drafts)
        self.cache, result, prompt_rows = self._forward(
            self._config, Static(shape), self.model, *operands
        )
        return Ran(shape, result, prompt_rows)

    def _operands(
        self, shape: Shape, item_rows: jax.Array | None, drafts: dict[int, np.ndarray] | None = None
    ) -> tuple[Any, ...]:
        """Those of `forward` that follow the model."""
        state, given = (
            (self.cache, self.state.slots.for_model(), self.state.progress),
            self._no_drafts,
        )
        if shape is Shape.DECODE:
            return *state, None, None
        if drafts and self._no_progress.draft:
            given = self.upload(GivenDrafts.of_slots(drafts, self._no_progress.draft))
        return *state, item_rows, given

    def draw(
        self,
        ran: Ran,
        level: Level,
        tokens: int,
        masks: dict[int, np.ndarray],
        scores_prompts: bool,
    ) -> StepOutput:
        """Ends a step, after which no request will hold more `tokens`. `masks` is by slot."""
        prompts = self._score(*self._scoring(ran.prompt_rows)) if scores_prompts else None
        operands = self._draw_operands(ran, level, tokens, masks)
        self.state.progress, output = self._draws[ran.shape](*operands)
        return output._replace(prompts=prompts)

    def _draw_operands(
        self, ran: Ran, level: Level, tokens: int, masks: dict[int, np.ndarray]
    ) -> tuple[Any, ...]:
        level, limited, state = max(level, self._all_levels[0]), None, self.state
        if level >= Level.KEYWORDS:
            words = self._no_masks
            if masks:
                words = self.upload(
                    bitmasks.of_slots(masks, self.max_slots, self.config.vocab_size)
                )
            pairs = zip(state.rules, self._levels, strict=True)
            rules = tuple(stack for stack, own in pairs if own <= level)
            limited = Constrained(rules, words, self.guide, self.vocabulary)
        form = level, self.limits.width_for(tokens) if level else 0
        return self._config, Static(form), ran.forward, state.slots, state.progress, limited

    def try_scoring(self, item_rows: jax.Array | None) -> None:
        """Raises now if the head cannot score a prompt. Later, that would cost a step's tokens."""

        def traced(*state: Any) -> None:
            step = functools.partial(forward, self.config, Shape.BUDGET, self.model)
            *_, rows = step(*state)
            score_rows(*(x.value if isinstance(x, Static) else x for x in self._scoring(rows)))

        if not self._can_score:
            jax.eval_shape(traced, *self._operands(Shape.BUDGET, item_rows))
            self._can_score = True

    def _scoring(self, rows: PromptRows | None) -> tuple[Any, ...]:
        config = self.config.vocab_size, self.config.report.top_n, self.config.backend
        return *map(Static, config), self.model.head_fn, self.model.params, rows

    def rehearse(self, shapes: list[Shape], item_rows: jax.Array | None) -> None:
        """Runs the model with no request in any slot, and compiles every other program meanwhile.

        It leaves the real slots as they are.
        """
        self.state.write()
        past_len = jax.device_get(self.state.progress.past_len)
        with contextlib.suppress(Exception):  # A head may take only a row for each slot.
            self.try_scoring(item_rows)
        with self.state.set_aside(), ThreadPoolExecutor(_COMPILERS) as pool:
            compiling: list[Future[Any]] = []
            # Twice, since the arrays that a step returns may be placed unlike the first ones.
            for levels, shape in itertools.product(([Level.NONE], self._all_levels), shapes):
                compiling += map(pool.submit, self.state.lower())
                # A model may clear the state of a slot that has no past.
                past = self.upload(past_len.copy())
                self.state.progress = self.state.progress._replace(past_len=past)
                ran = self.forward(shape, item_rows, {})
                compiling += map(pool.submit, self._lower_all_after(ran))
                scores = self._can_score and shape is Shape.BUDGET
                for level in levels:
                    jax.block_until_ready(self.draw(ran, level, 0, {}, scores))
                if item_rows is not None:
                    self.plan()
            for future in compiling:
                future.result()

    def _lower_all_after(self, ran: Ran) -> Iterator[Callable[[], Any]]:
        """A function that compiles it, for each draw that may follow, and for the copy."""
        for level, width in itertools.product(self._all_levels[::-1], self.limits.widths):
            yield self._draws[ran.shape].lower(*self._draw_operands(ran, level, width, {})).compile
        if self._copy_fn is not None:
            places = self.upload(tuple(np.zeros(3, np.int32)))
            yield self._copy.lower(self._copy_fn, self.cache, *places).compile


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
