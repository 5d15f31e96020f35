"""A checkpoint with its tokenizer, chat template and image processor, which transformers runs."""

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers
from PIL import Image

import jaxdecode
from jaxdecode.demo.errors import InputError, explained
from jaxdecode.demo.models.checkpoint import Checkpoint
from jaxdecode.demo.models.images import read_image
from jaxdecode.demo.models.layers import Params

_CONTEXT = 16  # The tokens of a prompt that its continuation is decoded after.


class Pretrained:
    def __init__(self, source: str | Path, *, split_images: bool | None = None) -> None:
        self.checkpoint = checkpoint = Checkpoint(source)
        self._source = source
        self._tiling = {} if split_images is None else {"do_image_splitting": split_images}
        self._tower_params: Params | None = None
        checkpoint.require("tokenizer.json")  # Without it, transformers makes an empty tokenizer.
        self._processor: Any
        if checkpoint.tower:
            with explained(f"{source}: cannot read tokenizer.json or the processor's settings"):
                self._processor = transformers.Idefics3Processor.from_pretrained(
                    checkpoint.folder,
                    image_seq_len=checkpoint.tower.tokens_per_tile,
                    backend="pil",  # The same pixels, whether or not torchvision is installed.
                    trust_remote_code=False,
                )
                tile_edge = self._processor.image_processor.max_image_size["longest_edge"]
            if tile_edge != checkpoint.tower.image_size:
                raise InputError(
                    f"{source}: the processor's max_image_size must be the vision tower's size, "
                    f"{checkpoint.tower.image_size}."
                )
            self._tokenizer = self._processor.tokenizer
        else:
            with explained(f"{source}: cannot read tokenizer.json or the tokenizer's settings"):
                self._processor = self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    checkpoint.folder, trust_remote_code=False
                )
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self.end_of_turn: int | None = self._tokenizer.eos_token_id
        self._byte_ids = self._tokenizer.convert_tokens_to_ids([f"<0x{b:02X}>" for b in range(256)])
        has_bytes = len(set(self._byte_ids)) == len(self._byte_ids)
        self._bytes = {token: byte for byte, token in enumerate(self._byte_ids) if has_bytes}
        vocabulary = self._tokenizer.get_vocab()
        marks = {
            "thinking_start": vocabulary.get("<think>"),
            "thinking_end": vocabulary.get("</think>"),
        }
        self.thinking_marks: dict[str, Any] = {} if None in marks.values() else marks
        # A processor's own template comes first, but older ones leave it to their tokenizer.
        self._templated = self._processor if self._processor.chat_template else self._tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templated.chat_template)

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """The bytes of each id, or none if they cannot be known."""
        try:
            return jaxdecode.Vocabulary.from_tokenizer(self._tokenizer).pieces
        except ValueError:
            return []

    def vocabulary(self, keep: Sequence[str]) -> jaxdecode.Vocabulary:
        """It spells what `decode` does, so no stop matches inside a token that is not shown."""
        hidden = {i for i, token in self.special_tokens.items() if token not in keep}
        return jaxdecode.Vocabulary(b"" if i in hidden else p for i, p in enumerate(self.pieces))

    def encode(
        self, prompt: str, images: Sequence[str] = (), *, chat: bool, system: str | None = None
    ) -> tuple[list[int], list[np.ndarray]]:
        """The token ids of a prompt that follows some images, and the tiles of those."""
        pictures = self._read_images(images)
        marker = self._processor.image_token if self.checkpoint.tower else ""
        if marker and marker in prompt + (system or ""):
            raise InputError(f"remove {marker} from the prompt; images come before its text.")
        text = self._as_chat(prompt, system, len(images)) if chat else marker * len(images) + prompt
        options = {"add_special_tokens": not chat}  # A chat template writes its own BOS.
        with explained(f"the tokenizer of {self._source} failed"):
            if not pictures:
                return self._tokenizer.encode(text, **options), []
            found = self._processor(text=[text], images=[pictures], **options, **self._tiling)
        return list(found["input_ids"][0]), _tiles(found)

    def spell(self, text: str, after: Sequence[int]) -> list[int] | None:
        """Ids that add exactly `text` after others, if there are any. None of them is special."""

        def encode(text: str) -> list[int]:
            with explained(f"the tokenizer of {self._source} failed"):
                return self._tokenizer.encode(
                    text, add_special_tokens=False, split_special_tokens=True
                )

        # Some tokenizers put a space before a text, but not after a line's end.
        spellings = encode(text), encode("\n" + text)[len(encode("\n")) :]
        return next((ids for ids in spellings if self.decode(ids, after=after) == text), None)

    def cut_images(self, images: Sequence[str]) -> list[np.ndarray]:
        """The tiles of images whose placeholders are already in a prompt."""
        if not (pictures := self._read_images(images)):
            return []
        with explained(f"the image processor of {self._source} failed"):
            return _tiles(self._processor(images=[pictures], **self._tiling))

    def decode(
        self, tokens: Sequence[int], keep: Sequence[str] = (), *, after: Sequence[int] = ()
    ) -> str:
        """The text that `tokens` add `after` others, with only the special tokens in `keep`.

        Some tokenizers drop the first space of a text. Ids past the tokenizer add none.
        """
        special = self.special_tokens
        shown = [token for token in tokens if token not in special or special[token] in keep]
        context = [token for token in after if token not in special][-_CONTEXT:]
        before, text = self._text(context), self._text(context + shown)
        return text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071

    def _text(self, tokens: Sequence[int]) -> str:
        # One broken character would make a tokenizer give up on a whole run of byte tokens.
        mended: list[int] = []
        for are_bytes, run in itertools.groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                text = bytes(self._bytes[token] for token in run).decode(errors="replace")
                run = (self._byte_ids[byte] for byte in text.encode())
            mended += run
        with explained(f"the tokenizer of {self._source} failed"):
            return self._tokenizer.decode(mended, clean_up_tokenization_spaces=False)

    def encode_tile(self, tile: np.ndarray, dtype: str) -> jax.Array:
        """The tile's rows of embeddings. The tower's weights are loaded on first use."""
        tower = self.checkpoint.tower
        assert tower  # No request gets a tile without one.
        if self._tower_params is None:
            weights = self.checkpoint.files.select(tower.weight_shapes())
            self._tower_params = tower.params(weights, dtype)
        return tower.encode(self._tower_params, tile)

    def _as_chat(self, prompt: str, system: str | None, num_images: int) -> str:
        """One user turn, with its images first, and the start of the assistant's."""
        if not self.has_chat_template:
            raise InputError(f"{self._source} has no chat template; leave out chat and system.")

        def turn(role: str, text: str, num_images: int = 0) -> dict[str, Any]:
            parts = [{"type": "image"}] * num_images + [{"type": "text", "text": text}]
            return {"role": role, "content": parts if self.checkpoint.tower else text}

        turns = [] if system is None else [turn("system", system)]
        with explained(f"the chat template of {self._source} failed"):
            return self._templated.apply_chat_template(
                [*turns, turn("user", prompt, num_images)],
                add_generation_prompt=True,
                tokenize=False,
            )

    def _read_images(self, paths: Sequence[str]) -> list[Image.Image]:
        if paths and not self.checkpoint.tower:
            raise InputError(f"{self._source} reads only text; remove the images.")
        return [read_image(path) for path in paths]


def _tiles(processed: Any) -> list[np.ndarray]:
    return list(np.asarray(processed["pixel_values"][0], np.float32).transpose(0, 2, 3, 1))
