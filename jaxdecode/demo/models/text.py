"""A checkpoint's tokenizer and chat template."""

import datetime
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from jaxdecode.demo.errors import InputError, first_line
from jaxdecode.demo.models.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        definition = checkpoint.text("tokenizer.json", required=True)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition or "")
        except Exception as error:  # tokenizers raises nothing narrower.
            message = f"{checkpoint.source}: cannot read tokenizer.json: {first_line(error)}."
            raise InputError(message) from None
        # A file saved during training may cut or pad every text to one length.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, templated: bool) -> list[int]:
        """Token ids. A chat template writes its own BOS, so none is added after one."""
        return self._tokenizer.encode(text, add_special_tokens=not templated).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def apply_chat_template(self, text: str, num_images: int) -> str:
        """One user turn, with its images first, and the start of the assistant's."""
        settings = self._checkpoint.settings("tokenizer_config.json")
        template = (
            self._checkpoint.text("chat_template.jinja")
            or self._checkpoint.settings("chat_template.json").string("chat_template", "")
            or settings.string("chat_template", "")
        )
        if not template:
            raise InputError(f"{self._checkpoint.source} has no chat template; remove chat = true.")
        content: Any = text
        if self._checkpoint.tower:
            content = [{"type": "image"}] * num_images + [{"type": "text", "text": text}]
        special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.entries.items()
            if key.endswith("_token")
        }
        # A template is code from the checkpoint's author, so it runs in a sandbox.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return sandbox.from_string(template).render(
                special_tokens,
                messages=[{"role": "user", "content": content}],
                add_generation_prompt=True,
                raise_exception=_raise_exception,
                strftime_now=datetime.datetime.now().strftime,
            )
        except Exception as error:  # As any code can, it may raise anything.
            message = f"the chat template of {self._checkpoint.source} failed: {first_line(error)}."
            raise InputError(message) from None


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
