"""The model that a config names, and the prompts that it is given."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

import jaxdecode
from jaxdecode.demo import memory
from jaxdecode.demo.config import Config
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.models.layers import Weights
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.request import ID_LISTS, THINKING, RequestConfig
from jaxdecode.demo.table import SHOWN_CHARS
from jaxdecode.demo.text import before_stop, settled

if TYPE_CHECKING:
    from jaxdecode.demo.models.pretrained import Pretrained

Implementation = Literal["auto", "xla", "native", "pallas", "interpret"]
Prompt = tuple[Sequence[int], Sequence[np.ndarray]]  # Its ids, and its images' tiles.
_CACHE_STEP = 16  # Cache lengths are rounded up to this, which keeps rows aligned for vector loads.
_PROMPT_END = 1024  # Enough of a prompt to hold text, after an image's placeholders.
_MAX_TOKENS = 1 << 24  # In a request, whatever its model allows.
_MAX_STOP_BYTES = 128  # The library's limit, checked here so that it need not wait for weights.


@dataclasses.dataclass(frozen=True)
class Job:
    """A request that can run, with its prompt as token ids and image tiles."""

    index: int  # The position in the config.
    request: RequestConfig
    ids: Sequence[int]
    tiles: Sequence[np.ndarray]
    eos_ids: tuple[int, ...] = ()
    choices: Sequence[Sequence[int]] = ()
    in_stops: tuple[str, ...] = ()  # The special tokens that its stops hold. Others have no text.

    @property
    def context(self) -> Sequence[int]:
        """What its output is read after. An answer in a chat starts a new text."""
        return () if self.request.chat else self.ids[-_PROMPT_END:]


class Model:
    """Knows its sizes and tokenizer from the start, so bad requests need not wait for weights."""

    def __init__(self, config: Config, implementation: Implementation = "auto") -> None:
        self.config, self.implementation = config, implementation
        self.name = "random weights" if isinstance(config.model, Llama) else str(config.model)
        self.pretrained: Pretrained | None = None
        self.placeholder_id = -1
        self.tokens_per_tile = 0
        if isinstance(config.model, Llama):
            self.llama = config.model
        else:
            from jaxdecode.demo.models import pretrained  # Random weights need no demo extra.

            self.pretrained = pretrained.Pretrained(config.model, split_images=config.split_images)
            checkpoint = self.pretrained.checkpoint
            self.llama = checkpoint.llama
            if checkpoint.tower:
                self.placeholder_id = checkpoint.config.image_token_id
                self.tokens_per_tile = checkpoint.tower.tokens_per_tile
        self.context_len = min(self.llama.max_position_embeddings, _MAX_TOKENS)
        self._check_memory("the model", 0)

    def encode(self, request: RequestConfig) -> Prompt:
        if request.prompt is not None:
            assert self.pretrained  # The config reader refuses text for random weights.
            chat, system = request.chat, request.system
            return self.pretrained.encode(request.prompt, request.images, chat=chat, system=system)
        tiles = self.pretrained.cut_images(request.images) if self.pretrained else []
        if not request.prompt_length:
            return list(request.prompt_ids), tiles
        self.check_length(request.prompt_length, request.max_new_tokens)
        rng = np.random.default_rng(request.position)
        drawn = rng.integers(self.llama.vocab_size, size=request.prompt_length)
        return np.where(drawn == self.placeholder_id, 0, drawn).tolist(), tiles

    def prepare(
        self,
        index: int,
        request: RequestConfig,
        prompt: Prompt | None = None,
        name: Callable[[str], str] = str,
    ) -> Job:
        """The request's job, or an `InputError` that says why not. It calls keys by `name`."""
        ids, tiles = prompt or self.encode(request)
        self.check_length(len(ids), request.max_new_tokens)
        self._check_memory("the model with its cache", self._request_bytes(request, len(ids)))
        request = self._with_thinking(request, name)
        named = request.changed([*ID_LISTS, "thinking_start", "thinking_end"])
        for key, value in ({"": ids, "bias": list(request.bias or ())} | named).items():
            if (largest := max(jax.tree.leaves(value), default=0)) >= self.llama.vocab_size:
                raise InputError(
                    f"the token id {largest}{key and f' in {name(key)}'} is outside the "
                    f"vocabulary of {self.llama.vocab_size}."
                )
        placeholders, needed = ids.count(self.placeholder_id), len(tiles) * self.tokens_per_tile
        if placeholders != needed:
            raise InputError(
                f"the prompt has {placeholders} image placeholders, but its images need {needed}."
            )
        runs = (len(list(run)) for i, run in itertools.groupby(ids) if i == self.placeholder_id)
        if any(run % self.tokens_per_tile for run in runs):
            raise InputError(
                f"image placeholders must come in runs of {self.tokens_per_tile}, one per tile."
            )
        if tiles and self.tokens_per_tile > self.config.token_budget:
            raise InputError(
                f"an image tile takes {self.tokens_per_tile} tokens and is never cut; "
                f"raise token_budget from {self.config.token_budget} to at least that."
            )
        job = Job(index, request, ids, tiles, self._eos_ids(request))
        if request.stop:
            return dataclasses.replace(job, in_stops=self._in_stops(request.stop, name("stop")))
        choices = [self._choice_ids(job, choice, name) for choice in request.choices]
        return dataclasses.replace(job, choices=choices)

    def automaton(self, jobs: Sequence[Job]) -> tuple[jaxdecode.Automaton | None, list[int]]:
        """A stack of the jobs' choices, if any has some, and each job's index in it."""
        numbers = itertools.count()
        indices = [next(numbers) if job.choices else -1 for job in jobs]
        tries = [
            jaxdecode.Automaton.from_sequences(
                job.choices,
                vocab_size=self.llama.vocab_size,
                capacity=self.room(sum(map(len, job.choices))),
            )
            for job in jobs
            if job.choices
        ]
        return jaxdecode.Automaton.stack(tries) if tries else None, indices

    def room(self, length: int) -> int:
        """The size that a compiled program sets aside for `length` tokens or tiles."""
        return 1 << (length - 1).bit_length() if self.config.round_shapes and length else length

    def cache_length(self, jobs: Iterable[Job]) -> int:
        return max(self._cache_length(job.request, len(job.ids)) for job in jobs)

    def most_at_once(self, jobs: Sequence[Job]) -> int:
        """How many of `jobs` the memory holds together, when each has room for the longest."""
        largest = max(self._request_bytes(job.request, len(job.ids)) for job in jobs)
        return max(min(self._spare_bytes() // largest, len(jobs)), 1)

    def fitting_length(self, request: RequestConfig, prompt_len: int) -> int:
        """Its `max_new_tokens`, halved until the request needs at most half the spare memory."""
        while request.max_new_tokens > 1 and (
            2 * self._request_bytes(request, prompt_len) > self._spare_bytes()
        ):
            request = dataclasses.replace(request, max_new_tokens=request.max_new_tokens // 2)
        return request.max_new_tokens

    def weights(self) -> Weights:
        """The language model's weights, downloaded if need be."""
        if self.pretrained:
            return self.pretrained.checkpoint.language_weights()
        return self.llama.random_weights()

    def encode_tile(self, tile: np.ndarray) -> jax.Array:
        assert self.pretrained  # Only a checkpoint gives a job tiles.
        return self.pretrained.encode_tile(tile, self.config.dtype)

    def text(
        self, job: Job, tokens: Sequence[int], *, ended: bool = True, stopped: bool = False
    ) -> str:
        """The text that no later token can change, without an EOS. Random weights have none."""
        if not self.pretrained:
            return ""
        decode = functools.partial(self.pretrained.decode, keep=job.in_stops, after=job.context)
        text = decode(tokens[:-1] if tokens and tokens[-1] in job.eos_ids else tokens)
        if stopped:
            text = before_stop(text, decode(tokens[:-1]), job.request.stop)
        elif not ended:
            text = settled(text, job.request.stop)
        for token in job.in_stops:
            text = text.replace(token, "")
        return text

    def check_length(self, prompt_len: int, max_new_tokens: int) -> None:
        if prompt_len == 0:
            raise InputError("the prompt is empty.")
        if prompt_len + max_new_tokens > self.context_len:
            raise InputError(
                f"too long for the model: the prompt's {prompt_len} tokens and max_new_tokens = "
                f"{max_new_tokens} must add up to at most {self.context_len}."
            )

    def _in_stops(self, stops: Sequence[str], name: str) -> tuple[str, ...]:
        assert self.pretrained  # The config reader refuses stops for random weights.
        if (size := max(len(stop.encode()) for stop in stops)) > _MAX_STOP_BYTES:
            raise InputError(
                f"a text in {name} has {size} bytes in UTF-8; shorten it to {_MAX_STOP_BYTES}."
            )
        if not self.pretrained.pieces:
            raise InputError(f"{name} needs a byte-level or SentencePiece tokenizer; leave it out.")
        special = self.pretrained.special_tokens.values()
        return tuple(token for token in special if any(token in stop for stop in stops))

    def _choice_ids(self, job: Job, choice: str, name: Callable[[str], str]) -> list[int]:
        assert self.pretrained  # The config reader refuses choices for random weights.
        shown = f"{choice[:SHOWN_CHARS]!r} in {name('choices')}"
        ids = self.pretrained.spell(choice, job.context)
        if not ids or max(ids) >= self.llama.vocab_size or set(ids) & set(job.eos_ids):
            raise InputError(f"the model has no tokens that spell {shown} exactly.")
        if (needed := len(ids) + bool(job.eos_ids)) > job.request.max_new_tokens:
            raise InputError(f"{shown} needs {name('max_new_tokens')} to be at least {needed}.")
        return ids

    def _with_thinking(self, request: RequestConfig, name: Callable[[str], str]) -> RequestConfig:
        """Gives the request the model's own marks of thinking, if it has any use for them."""
        given = request.changed(THINKING)
        uses = [key for key in given if key != "thinking_end"]
        if (uses or request.stop) and self.pretrained:
            request = dataclasses.replace(request, **self.pretrained.thinking_marks | given)
        if uses and request.thinking_end < 0:
            raise InputError(f"{name(uses[0])} needs {name('thinking_end')}.")
        return request

    def _eos_ids(self, request: RequestConfig) -> tuple[int, ...]:
        if not self.pretrained:
            return ()
        ids, end_of_turn = self.pretrained.checkpoint.eos_ids, self.pretrained.end_of_turn
        if request.chat and end_of_turn is not None and end_of_turn < self.llama.vocab_size:
            return tuple(dict.fromkeys((*ids, end_of_turn)))
        return ids

    def _cache_length(self, request: RequestConfig, prompt_len: int) -> int:
        # A search is compiled for its own length, so rounding that would gain nothing.
        new = request.max_new_tokens if request.num_beams else self.room(request.max_new_tokens)
        length = self.room(prompt_len) + new
        return length + -length % _CACHE_STEP

    def _request_bytes(self, request: RequestConfig, prompt_len: int) -> int:
        length = self._cache_length(request, prompt_len)
        return memory.of_request(self.llama, self.config.dtype, length, request.num_beams)

    def _spare_bytes(self) -> int:
        return memory.of_device() - memory.of_weights(self.llama, self.config.dtype)

    def _check_memory(self, what: str, request_bytes: int) -> None:
        """Linux would grant what does not fit, and kill the process later."""
        if request_bytes > self._spare_bytes():
            needed = memory.of_weights(self.llama, self.config.dtype) + request_bytes
            raise InputError(
                f"{what} needs {needed / 1e9:,.1f} GB in {self.config.dtype}, and this machine has "
                f"{memory.of_device() / 1e9:,.1f} GB; try smaller sizes or a 16-bit dtype."
            )
