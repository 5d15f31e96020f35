"""Continuous batching: requests join and leave between the steps of one compiled program."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxdecode.core.checks import Checks
from jaxdecode.core.implementation import IMPLEMENTATIONS, Implementation
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.loops.batcher.limits import Limits
from jaxdecode.loops.batcher.request import (
    ItemEncoder,
    Request,
    idle_row,
    pad_like,
    request_row,
)
from jaxdecode.loops.batcher.slots import (
    HeadFn,
    ModelFn,
    Slots,
    StepConfig,
    plan_step,
    put_row,
    run_step,
)
from jaxdecode.loops.stopping import Finish
from pallas_kernels.portable.settings import Settings


class TokenEvent(NamedTuple):
    """An entry of `StepReport.events`."""

    request_id: int
    token: int
    finish: Finish | None


class SlotWork(NamedTuple):
    """An entry of `StepReport.work`."""

    request_id: int
    slot: int
    text_tokens: int
    item_tokens: int
    decode_tokens: int


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What one `Batcher.step` did.

    Attributes:
        events: A `(request_id, token, finish)` named tuple for each new token. `finish` is None
            until a request's last token, and then a `Finish`. `Finish.ERROR` has token -1.
        work: A `(request_id, slot, text_tokens, item_tokens, decode_tokens)` named tuple for each
            occupied slot. The counts are all 0 for a request that had to wait.
    """

    events: list[TokenEvent]
    work: list[SlotWork]


@dataclasses.dataclass
class _Job:
    """The host's record of a request."""

    request_id: int
    row: Slots
    prompt_left: int
    constrained: bool
    payloads: dict[int, Any]  # Of the items that have not run, by index.
    encoded: dict[int, jax.Array] = dataclasses.field(default_factory=dict)


class Batcher:
    """Runs many requests through one model, a fixed budget of tokens at a time.

    Each `step` is one compiled program: `schedule_step`, the model, `rebuild_padding`, the output
    head, `next_token` and the update of the slots. A request's tokens do not depend on the budget,
    its slot or its neighbours, as long as the model's logits do not. A batcher is not thread-safe.

    Args:
        model_fn: `(params, cache, batch: PackedBatch) -> (hidden[T, D], cache)`.
        head_fn: `(params, hidden[max_slots, D]) -> logits[max_slots, V]`.
        params: Any pytree of arrays. It is an argument of the compiled step, not a constant.
        cache: Any pytree of arrays, with room for `max_slots` requests of `max_len` tokens. Each
            step donates it, so read it back from the `cache` attribute.
        max_slots: The most requests in flight. The others wait in a queue.
        max_len: The most tokens in a request, its prompt and `max_new_tokens` together.
        token_budget: The most tokens in a step.
        vocab_size: Requests that hold an id beyond it are refused.
        encoder: Needed for requests with items, such as images.
        max_stops: The most EOS ids, and the most stop sequences, in a request.
        max_stop_len: The most tokens in a stop sequence.
        max_biases: The most entries in a request's `bias`.
        max_bad_words: The most `bad_words` in a request.
        max_bad_word_len: The most tokens in one of those.
        max_banned_tokens: The most ids in a request's `banned_tokens`, over all its steps.
        min_p_first: As for `sample`, for every request.
        top_p_first: Likewise.
        decode_shape: Whether steps without a prefill run `max_slots` rows instead of
            `token_budget`, at the cost of a second compilation. It has no effect when
            `max_slots` is the larger.
        implementation: As for `sample` and `rebuild_padding`.

    Example:
        A model that counts, and needs no cache.

        >>> import jax.numpy as jnp
        >>> import jaxdecode
        >>> batcher = jaxdecode.Batcher(
        ...     lambda table, cache, batch: (table[batch.tokens], cache),
        ...     lambda table, hidden: hidden,
        ...     params=jnp.eye(8, k=1), cache=None,
        ...     max_slots=2, max_len=16, token_budget=4, vocab_size=8, decode_shape=False,
        ... )
        >>> batcher.submit(jaxdecode.Request([0, 1, 2], max_new_tokens=2, temperature=0))
        0
        >>> while batcher.pending:
        ...     print([tuple(event) for event in batcher.step().events])
        [(0, 3, None)]
        [(0, 4, <Finish.LENGTH: 3>)]
    """

    @suggests_keywords
    def __init__(
        self,
        model_fn: ModelFn,
        head_fn: HeadFn,
        params: Any,
        cache: Any,
        *,
        max_slots: int,
        max_len: int,
        token_budget: int,
        vocab_size: int,
        encoder: ItemEncoder | None = None,
        max_stops: int = 8,
        max_stop_len: int = 16,
        max_biases: int = 300,
        max_bad_words: int = 256,
        max_bad_word_len: int = 16,
        max_banned_tokens: int = 256,
        min_p_first: bool = False,
        top_p_first: bool = False,
        decode_shape: bool = True,
        implementation: Implementation = "auto",
    ) -> None:
        check = Checks("Batcher")
        max_slots = check.static_int("max_slots", max_slots, low=1)
        token_budget = check.static_int("token_budget", token_budget, low=1)
        check.choice("implementation", implementation, IMPLEMENTATIONS)
        self._to_device = functools.partial(jax.device_put, device=_placement((cache, params)))
        placeholder_id, max_items, item_budget = -1, 0, None
        self._no_item_rows = None
        if encoder is not None:
            placeholder_id = check.static_int("encoder.placeholder_id", encoder.placeholder_id)
            max_items = check.static_int("encoder.max_items", encoder.max_items)
            if encoder.item_budget is not None:
                item_budget = check.static_int("encoder.item_budget", encoder.item_budget, low=1)
            width = check.static_int("encoder.width", encoder.width)
            self._no_item_rows = self._to_device(np.zeros((token_budget, width), encoder.dtype))
        self._limits = Limits(
            max_len=check.static_int("max_len", max_len, low=2),
            token_budget=token_budget,
            vocab_size=check.static_int("vocab_size", vocab_size, low=1),
            max_items=max_items,
            max_stops=check.static_int("max_stops", max_stops),
            max_stop_len=check.static_int("max_stop_len", max_stop_len),
            max_biases=check.static_int("max_biases", max_biases),
            max_bad_words=check.static_int("max_bad_words", max_bad_words),
            max_bad_word_len=check.static_int("max_bad_word_len", max_bad_word_len),
            max_banned_tokens=check.static_int("max_banned_tokens", max_banned_tokens),
            placeholder_id=placeholder_id,
        )
        self._config = StepConfig(
            model_fn=model_fn,
            head_fn=head_fn,
            token_budget=token_budget,
            item_budget=item_budget,
            placeholder_id=placeholder_id,
            implementation=implementation,
        )
        self._decode_shape = check.flag("decode_shape", decode_shape) and max_slots <= token_budget
        self._encoder = encoder
        self._params, self._cache = params, cache
        order = Settings(
            min_p_first=check.flag("min_p_first", min_p_first),
            top_p_first=check.flag("top_p_first", top_p_first),
        )
        self._idle = idle_row(self._limits, order)
        self._slots = self._to_device(jax.tree.map(lambda x: np.stack([x] * max_slots), self._idle))
        self._free = list(reversed(range(max_slots)))
        self._running: dict[int, _Job] = {}  # By slot.
        self._queue: collections.OrderedDict[int, _Job] = collections.OrderedDict()  # By id.
        self._next_id = 0

    @property
    def pending(self) -> int:
        """The number of requests that are queued or running."""
        return len(self._queue) + len(self._running)

    @property
    def cache(self) -> Any:
        """The model's cache, which is valid until the next step."""
        return self._cache

    def submit(self, request: Request) -> int:
        """Queues a request and returns its id. Ids count up from 0.

        Raises:
            ValueError, TypeError: The request can never run. The other requests are unaffected.
        """
        request_id = self._next_id
        row = request_row(request, request_id, self._limits, self._idle)
        payloads = {index: payload for index, (_, payload) in enumerate(request.items)}
        constrained = row.constraints is not self._idle.constraints or bool(row.min_new_tokens)
        self._queue[request_id] = _Job(request_id, row, int(row.prompt_len), constrained, payloads)
        self._next_id += 1
        return request_id

    def cancel(self, request_id: int) -> bool:
        """Drops a request, which gets no further events. Returns False if it is not pending."""
        for slot, job in self._running.items():
            if job.request_id == request_id:
                self._put(slot, self._idle)
                self._release(slot)
                return True
        return self._queue.pop(request_id, None) is not None

    def step(self) -> StepReport:
        """Fills the free slots from the queue, and runs the model once if there is any work."""
        while self._queue and self._free:
            slot, (_, job) = self._free.pop(), self._queue.popitem(last=False)
            self._put(slot, job.row)
            self._running[slot] = job
        report = StepReport([], [])
        if not self._running:
            return report

        prefilling = any(job.prompt_left for job in self._running.values())
        decode_only = self._decode_shape and not prefilling
        item_rows, item_tokens = self._encode_items()
        self._cache, self._slots, output = run_step(
            self._config,
            self._params,
            self._cache,
            self._slots,
            None if decode_only else item_rows,
            decode_only,
            any(job.constrained for job in self._running.values()),
        )

        seq_lens, samples, tokens, finishes = (x.tolist() for x in jax.device_get(output))
        for slot, job in sorted(self._running.items()):
            prefilled = min(seq_lens[slot], job.prompt_left)
            job.prompt_left -= prefilled
            counts = prefilled - item_tokens[slot], item_tokens[slot], seq_lens[slot] - prefilled
            report.work.append(SlotWork(job.request_id, slot, *counts))
            if samples[slot]:
                finish = Finish(finishes[slot]) or None
                report.events.append(TokenEvent(job.request_id, tokens[slot], finish))
                if finish:
                    self._release(slot)
        return report

    def _put(self, slot: int, row: Slots) -> None:
        padded = jax.tree.map(pad_like, row, self._idle)
        self._slots = put_row(self._slots, *self._to_device((np.int32(slot), padded)))

    def _release(self, slot: int) -> None:
        del self._running[slot]
        self._free.append(slot)

    def _encode_items(self) -> tuple[jax.Array | None, collections.Counter[int]]:
        """Encodes the items of the coming step. Returns their rows, and their tokens by slot."""
        rows, counts = self._no_item_rows, collections.Counter[int]()
        if not any(job.payloads for job in self._running.values()):
            return rows, counts
        assert self._encoder is not None and rows is not None
        # Payloads stay on the host, so it looks ahead at the plan that the step will make.
        plan = jax.device_get(plan_step(self._config, self._slots))
        begun = np.argwhere(plan.new_items).tolist()
        for slot, index in begun:
            job = self._running[slot]
            start, length = job.row.item_starts[index], int(job.row.item_lens[index])
            try:
                if index not in job.encoded:  # It is, if a neighbour's item failed last time.
                    result = self._encoder.encode_fn(self._params, job.payloads[index])
                    name, shape = "the rows from encode_fn", f"{length} {rows.shape[1]}"
                    job.encoded[index] = Checks("Batcher").data(name, result, shape)
            except Exception as error:
                # It would fail again in every step, and so hold up all the others.
                self.cancel(job.request_id)
                error.add_note(f"Request {job.request_id} was cancelled. The others can go on.")
                raise
            first = np.argmax((plan.slots == slot) & (plan.positions == start))
            rows = _write_rows(rows, *self._to_device((job.encoded[index], np.int32(first))))
            counts[slot] += length
        for slot, index in begun:
            del self._running[slot].payloads[index], self._running[slot].encoded[index]
        return rows, counts


def _placement(model: Any) -> Sharding | None:
    """Where the step's results will live. Slots that began elsewhere would compile it again."""
    for leaf in jax.tree.leaves(model):
        if isinstance(leaf, jax.Array) and leaf.committed:
            if isinstance(leaf.sharding, NamedSharding):
                return NamedSharding(leaf.sharding.mesh, PartitionSpec())
            return leaf.sharding
    return None


@jax.jit
def _write_rows(rows: jax.Array, encoded: jax.Array, first: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(rows, encoded.astype(rows.dtype), first, axis=0)
