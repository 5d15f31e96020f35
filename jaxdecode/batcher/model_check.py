"""Tells whether a model keeps the rules of a batcher's cache, by running one prompt in many ways.

Each way adds one demand to those before it, so the first that changes the logits names the fault.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.batcher.device import Device
from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.packing import PackedBatch
from jaxdecode.batcher.program import Shape, run_model
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Static
from jaxdecode.loops.eager.program import Program

_PROMPT_LEN = 8  # Short, so that each token weighs on the last one's logits.
# How far rounding may move the logits, as a share of their standard deviation: in float32, where
# an accelerator multiplies float32 in fewer bits, and with narrower weights or a narrower cache.
_FLOAT32, _SHORTENED, _NARROW = 2e-3, 0.03, 0.1


class _Way(NamedTuple):
    name: str
    cause: str
    logits: np.ndarray
    expected: np.ndarray


def check_model(
    device: Device, limits: Limits, shapes: Sequence[Shape], item_rows: jax.Array | None
) -> None:
    """Overwrites the cache of a few slots."""
    model = _Model(device, limits, shapes, item_rows)
    leaves = jax.tree.leaves((device.model, device.cache))
    is_narrow = any(t.itemsize < 4 and t.kind != "b" for t in map(jnp.result_type, leaves))
    tolerance = _NARROW if is_narrow else _FLOAT32 if jax.default_backend() == "cpu" else _SHORTENED
    for way in _ways(model, limits):
        if not (gap := _gap(way.logits, way.expected)) <= tolerance:
            change = f"move by {gap:.2g} of their spread" if gap < np.inf else "are not finite"
            raise ValueError(
                f"Batcher.check: the logits of a prompt {change} when it runs {way.name}. "
                f"The likely cause: {way.cause}."
            )


def _gap(logits: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of their difference, over the spread of those that are not banned."""
    allowed = expected != -np.inf
    if not np.isfinite([logits[allowed], expected[allowed]]).all() or not allowed.any():
        return np.inf
    # A head may ban a token with a large negative number, which would swamp the spread.
    spread = np.subtract(*np.percentile(expected[allowed], [84, 16])) / 2 or expected[allowed].std()
    return float(np.sqrt(np.mean(np.square(logits[allowed] - expected[allowed]))) / (spread or 1))


def _ways(model: "_Model", limits: Limits) -> Iterator[_Way]:
    rng, last = np.random.default_rng(0), model.device.max_slots - 1
    length = min(_PROMPT_LEN, limits.max_len - 1)

    def text(count: int) -> list[int]:
        return rng.integers(min(1, limits.vocab_size - 1), limits.vocab_size, count).tolist()

    # An unused row has the token 0 at position 0. Until its turn comes, writing it changes nothing.
    prompt, half = [0, *text(length - 1)], length // 2
    other = [0, *text(min(2 * length, limits.max_len - 1) - 1)]
    whole = model.run(0, prompt)
    yield _Way("whole", "the weights or the first cache hold NaN or infinity", whole, whole)

    model.run(0, other)
    cause = (
        "the model reads what a stale slot holds past its positions, or counts positions itself. "
        "Mask the cache by position, and start a state afresh at position 0"
    )
    yield _Way("in a slot with stale contents", cause, model.run(0, prompt), whole)

    cause = "the model ignores the positions that it is given, or is not causal"
    yield _Way("in chunks", cause, model.run(0, prompt, cuts=[half, length - 1]), whole)

    if last and limits.token_budget > 1:
        cause = "a token attends to another slot's tokens or cache"
        yield _Way("beside others", cause, model.run(last, prompt, [half], beside=other), whole)

    second = text(length)
    alone = model.run(0, second)
    cause = "an unused row, whose slot is -1, is written to the cache. Drop its writes"
    for slot in dict.fromkeys((0, last)):
        yield _Way("among unused rows", cause, model.run(slot, second, [half], idles=True), alone)

    if limits.max_draft and length > 2:
        model.run(0, prompt[:half])
        guess = text(min(limits.max_draft, length - half - 1))
        model.step(model.shape_for(Shape.DRAFTS), {0: (half, [prompt[half], *guess])})
        cause = "a position cannot be written again, as in a recurrent state. Set max_draft=0"
        yield _Way("after a rejected draft", cause, model.run(0, prompt, start=half + 1), whole)

    if model.device.config.keeps_prefixes:
        cause = "copy_fn leaves a part of the cache out, or the cache does not keep every position"
        for slot in dict.fromkeys((last, 0)):
            model.run(last, second)
            model.run(0, prompt[:half] + other[half:])
            if slot:
                model.device.copy(0, slot, half)
            yield _Way("from a shared prefix", cause, model.run(slot, prompt, start=half), whole)

    longest = text(limits.max_len - 1)
    cuts = [*range(len(longest), 0, -limits.token_budget)]
    cause = (
        "a write is clamped, as dynamic_update_slice does where a padded chunk passes the end, or "
        "the cache is shorter than max_len"
    )
    ends = [len(longest) - back for back in (1, 2, 4)]
    logits, expected = model.run(0, longest, cuts + ends), model.run(0, longest, cuts)
    yield _Way("up to the end of the cache", cause, logits, expected)


class _Model:
    """Runs steps that are packed here, in the shapes that the batcher would give them."""

    def __init__(
        self, device: Device, limits: Limits, shapes: Sequence[Shape], item_rows: jax.Array | None
    ) -> None:
        self.device, self._limits, self._shapes, self._item_rows = device, limits, shapes, item_rows
        self._programs = {shape: Program(run_model, donates=[2]) for shape in shapes}
        self._past_lens = np.zeros(device.max_slots, np.int32)

    def shape_for(self, wanted: Shape) -> Shape:
        return wanted if wanted in self._shapes else Shape.BUDGET

    def run(
        self,
        slot: int,
        tokens: list[int],
        cuts: Sequence[int] = (),
        *,
        start: int = 0,
        beside: Sequence[int] = (),
        idles: bool = False,
    ) -> np.ndarray:
        """The logits after `tokens`, of which those from `start` on run in chunks.

        Slot 0 runs `beside` meanwhile. If it `idles`, a step with no token follows each chunk.
        """
        budget = self._limits.token_budget // (2 if beside else 1)
        while True:
            end = min(start + budget, len(tokens), *(cut for cut in cuts if cut > start))
            work = {slot: (start, tokens[start:end])}
            if beside:
                work[0] = start, list(beside[start:end])
            decodes = start > 0 and end == start + 1
            logits = self.step(self.shape_for(Shape.DECODE if decodes else Shape.BUDGET), work)
            if logits.shape[1] < self._limits.vocab_size:
                need = f"at most the width of head_fn's logits, {logits.shape[1]}"
                raise Checks("Batcher.check").error(
                    "vocab_size", str(self._limits.vocab_size), need
                )
            if (start := end) == len(tokens):
                return np.asarray(logits, np.float64)[slot, : self._limits.vocab_size]
            for shape in self._shapes if idles else ():
                self.step(shape, {})

    def step(self, shape: Shape, work: Mapping[int, tuple[int, list[int]]]) -> jax.Array:
        """Runs each slot's `(start, tokens)`. Returns the logits after each slot's last."""
        device, lens = self.device, np.zeros_like(self._past_lens)
        for slot, (start, ids) in work.items():
            self._past_lens[slot], lens[slot] = start, len(ids)
        rows = device.config.rows(shape)
        offsets = np.arange(len(lens)) if rows is None else lens.cumsum() - lens
        tokens, slots, positions = np.zeros((3, rows or len(lens)), np.int32) - np.int32(
            [[0], [1], [0]]
        )
        for slot, (start, ids) in work.items():
            own = slice(offsets[slot], offsets[slot] + len(ids))
            tokens[own], slots[own], positions[own] = ids, slot, range(start, start + len(ids))
        arrays: Any = tokens, slots, positions, lens, np.int32(offsets), self._past_lens.copy()
        data = jax.tree.map(lambda x: np.stack([x] * len(lens)), device.idle.data)
        items = np.zeros(len(tokens), bool), self._item_rows if shape is Shape.BUDGET else None
        batch = device.upload(PackedBatch(*(arrays + items), decode_only=rows is None, data=data))  # type: ignore[misc]
        self._past_lens += lens
        picks = None if rows is None else batch.seq_lens
        logits, device.cache, _ = self._programs[shape](
            Static(device.config), device.model, device.cache, batch, picks
        )
        return logits
