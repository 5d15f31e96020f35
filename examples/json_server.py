"""An asyncio server around `Batcher`, with streaming, cancellation and JSON schemas.

    pip install '.[demo]' llguidance
    python examples/json_server.py

`Server.stream` is what an HTTP handler would call.
"""

import asyncio
import codecs
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import llguidance
import numpy as np
import smollm2
from smollm2 import CHAT, EOS

import jaxdecode

SLOTS, MAX_LEN = 3, 128
Schema = dict[str, Any]


class Piece(NamedTuple):
    """A token's text, which is empty if it ends in the middle of a character."""

    text: str
    logprob: float
    finish: jaxdecode.Finish | None


@dataclasses.dataclass
class Client:
    matcher: llguidance.LLMatcher | None
    tokens: asyncio.Queue = dataclasses.field(default_factory=asyncio.Queue)


class Server:
    """Steps the batcher in a thread. A lock keeps every other call to it between the steps."""

    def __init__(self, batcher: jaxdecode.Batcher, tokenizer: llguidance.LLTokenizer) -> None:
        self.batcher, self.tokenizer = batcher, tokenizer
        self._clients: dict[int, Client] = {}
        self._masks: dict[int, np.ndarray] = {}  # That the batcher has yet to be given.
        self._gone: list[int] = []  # Likewise, the requests whose clients have left.
        self._lock, self._has_work = asyncio.Lock(), asyncio.Event()

    async def stream(
        self, prompt: str, schema: Schema | None = None, **settings: Any
    ) -> AsyncIterator[Piece]:
        """The answer, as it comes. Closing the stream, or cancelling its task, frees its slot."""
        ids = self.tokenizer.tokenize_str(CHAT.format(prompt), parse_special=True)
        client = Client(None if schema is None else await asyncio.to_thread(self._matcher, schema))
        async with self._lock:
            request_id = self.batcher.submit(jaxdecode.Request(ids, eos_ids=[EOS], **settings))
            self._clients[request_id] = client
            self._steer(request_id)
            self._has_work.set()
        decoder, finish = codecs.getincrementaldecoder("utf-8")("replace"), None
        try:
            while finish is None:
                token, logprob, finish = await client.tokens.get()
                data = b"" if token in (EOS, -1) else self.tokenizer.decode_bytes([token])
                yield Piece(decoder.decode(data, final=finish is not None), logprob, finish)
        finally:
            del self._clients[request_id]
            self._gone.append(request_id)

    async def run(self) -> None:
        """Serves until it is cancelled or fails. The open streams then end with `Finish.ERROR`."""
        try:
            while await self._has_work.wait():
                await asyncio.shield(self._step())  # A thread cannot be cancelled.
        finally:
            async with self._lock:
                for request_id in self._clients:
                    if self.batcher.cancel(request_id):
                        self._deliver(request_id, -1, jaxdecode.Finish.ERROR, 0.0)

    async def _step(self) -> None:
        async with self._lock:
            while self._gone:
                self.batcher.cancel(self._gone.pop())
            masks, self._masks = self._masks, {}
            report = await asyncio.to_thread(self.batcher.step, bitmasks=masks)
            if report.error:  # The running requests have ended. The queued ones can go on.
                self.batcher.cache = smollm2.new_cache(self.batcher.params, SLOTS, MAX_LEN)
            for event, drawn in zip(report.events, report.logprobs, strict=True):
                self._deliver(*event, drawn.logprob)
            if not self.batcher.pending:
                self._has_work.clear()

    def _matcher(self, schema: Schema) -> llguidance.LLMatcher:
        # Free to add white space, a small model may never stop.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"schema: {matcher.get_error()}")
        return matcher

    def _deliver(
        self, request_id: int, token: int, finish: jaxdecode.Finish | None, logprob: float
    ) -> None:
        if client := self._clients.get(request_id):  # It may have left during the step.
            client.tokens.put_nowait((token, logprob, finish))
            if client.matcher is not None and finish is None:
                client.matcher.consume_token(token)
                self._steer(request_id)

    def _steer(self, request_id: int) -> None:
        if (matcher := self._clients[request_id].matcher) is not None:
            words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
            # A grammar that has failed allows nothing, so its request ends with `Finish.ERROR`.
            self._masks[request_id] = 0 * words if matcher.is_error() else words


def load() -> Server:
    weights = smollm2.load_weights()
    tokenizer = llguidance.LLTokenizer(smollm2.file("tokenizer.json"), eos_token=EOS)
    batcher = jaxdecode.Batcher(
        smollm2.model_fn,
        smollm2.head_fn,
        weights,
        smollm2.new_cache(weights, SLOTS, MAX_LEN),
        max_slots=SLOTS,
        max_len=MAX_LEN,
        token_budget=16,
        vocab_size=tokenizer.vocab_size,
        report="raw",
        decode_shape=False,  # Half as much to compile. A real server would leave it on.
    )
    batcher.warmup()
    return Server(batcher, tokenizer)


def record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 20}
QUESTIONS = {
    "Describe Paris, in JSON.": record(city=WORD, country=WORD, is_capital={"type": "boolean"}),
    "Name three fruits, in JSON.": record(fruits={"type": "array", "items": WORD, "maxItems": 3}),
    "Rate this review from 1 to 5: 'A lovely little book.'": record(
        mood={"enum": ["positive", "negative"]},
        stars={"type": "integer", "minimum": 1, "maximum": 5},
    ),
    "Say hello.": None,
}


async def ask(
    server: Server, prompt: str, schema: Schema | None, delay: float, patience: int | None = None
) -> None:
    """A client that arrives after `delay` seconds, and hangs up after `patience` tokens."""
    await asyncio.sleep(delay)
    pieces = []
    stream = server.stream(prompt, schema, max_new_tokens=64, temperature=0.7, top_p=0.9, seed=0)
    async with contextlib.aclosing(stream):
        async for piece in stream:
            pieces.append(piece)
            if len(pieces) == patience:
                break
    text, logprob = "".join(p.text for p in pieces), sum(p.logprob for p in pieces)
    ending = "hung up" if pieces[-1].finish is None else pieces[-1].finish.name
    print(f"{prompt}\n  {text!r} ({ending}, logprob {logprob:.1f})")


async def main(server: Server) -> None:
    async with asyncio.TaskGroup() as tasks:  # If the server fails, no client waits for ever.
        serving = tasks.create_task(server.run())
        await asyncio.gather(
            ask(server, "Tell me a long story.", None, delay=0, patience=5),
            *(ask(server, *question, delay=i / 10) for i, question in enumerate(QUESTIONS.items())),
        )
        serving.cancel()


if __name__ == "__main__":
    asyncio.run(main(load()))
