"""The model that a config names, and the prompts that it is given."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdecode.demo.config import Config, RequestConfig
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.models.layers import Params, Weights
from jaxdecode.demo.models.llama import Llama

if TYPE_CHECKING:
    from jaxdecode.demo.models.pretrained import Pretrained

_CACHE_STEP = 16  # Cache lengths are rounded up to this, which keeps rows aligned for vector loads.


@dataclasses.dataclass(frozen=True)
class Job:
    """A request that can run, with its prompt as token ids and image tiles."""

    index: int  # The position in the config.
    request: RequestConfig
    ids: Sequence[int]
    tiles: Sequence[np.ndarray]


def cache_length(jobs: Iterable[Job]) -> int:
    longest = max(len(job.ids) + job.request.max_new_tokens for job in jobs)
    return longest + -longest % _CACHE_STEP


class Model:
    """Knows its sizes and tokenizer from the start, so bad requests need not wait for weights."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.name = "random weights" if isinstance(config.model, Llama) else str(config.model)
        self.pretrained: Pretrained | None = None
        self.eos_ids: tuple[int, ...] = ()
        self.placeholder_id = -1
        self.tokens_per_tile = 0
        if isinstance(config.model, Llama):
            self.llama = config.model
            return

        from jaxdecode.demo.models import pretrained  # Random weights need no demo extra.

        self.pretrained = pretrained.Pretrained(config.model, split_images=config.split_images)
        checkpoint = self.pretrained.checkpoint
        self.llama, self.eos_ids = checkpoint.llama, checkpoint.eos_ids
        if checkpoint.tower:
            self.placeholder_id = checkpoint.image_token_id
            self.tokens_per_tile = checkpoint.tower.tokens_per_tile

    def prepare(self, index: int, request: RequestConfig) -> Job:
        """The request's job, or an `InputError` that says why it can never run."""
        texts, tiles = self.pretrained.cut_images(request.images) if self.pretrained else ([], [])
        if isinstance(request.prompt, str):
            assert self.pretrained  # The config reader refuses text for random weights.
            ids = self.pretrained.encode(request.prompt, texts, chat=request.chat)
        elif isinstance(request.prompt, int):
            self._check_length(request.prompt, request.max_new_tokens)
            drawn = np.random.default_rng(index).integers(
                self.llama.vocab_size, size=request.prompt
            )
            ids = np.where(drawn == self.placeholder_id, 0, drawn).tolist()
        else:
            ids = list(request.prompt)

        self._check_length(len(ids), request.max_new_tokens)
        for key, tokens in ({"": ids} | request.constraints.ids()).items():
            if (largest := max(tokens, default=0)) >= self.llama.vocab_size:
                raise InputError(
                    f"the token id {largest}{key and f' in {key}'} is outside the vocabulary of "
                    f"{self.llama.vocab_size}."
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
        return Job(index, request, ids, tiles)

    def weights(self) -> Weights:
        """The language model's weights, downloaded if need be."""
        if self.pretrained:
            return self.pretrained.checkpoint.weights(self.llama.weight_shapes())
        return self.llama.random_weights()

    def params(self) -> Params:
        return self.llama.params(self.weights(), self.config.dtype)

    def encode_tile(self, tile: np.ndarray) -> jax.Array:
        assert self.pretrained  # Only a checkpoint gives a job tiles.
        return self.pretrained.encode_tile(tile, self.config.dtype)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without an EOS. Random weights have no text."""
        if tokens and tokens[-1] in self.eos_ids:
            tokens = tokens[:-1]
        return self.pretrained.tokenizer.decode(tokens) if self.pretrained else ""

    def _check_length(self, prompt_len: int, max_new_tokens: int) -> None:
        limit = self.llama.max_position_embeddings
        if prompt_len == 0:
            raise InputError("the prompt is empty.")
        if prompt_len + max_new_tokens > limit:
            raise InputError(
                f"too long for the model: the prompt's {prompt_len} tokens and max_new_tokens = "
                f"{max_new_tokens} must add up to at most {limit}."
            )
