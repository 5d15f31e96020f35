"""Transcribes with timestamps, with Whisper in plain JAX. The timestamps' grammar is a `Rule`.

    pip install '.[demo]'
    python examples/whisper.py speech.wav

It takes English speech, as 16-bit mono WAV files at 16 kHz, and reads the first 30 seconds of each.
"""

import itertools
import json
import sys
import wave
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxdecode

NAME = "openai/whisper-tiny"
LAYERS, HEADS, MAX_NEW_TOKENS = 4, 6, 128
RATE, SECONDS, WINDOW, HOP, SECONDS_A_STAMP = 16_000, 30, 400, 160, 0.02

Weights = dict[str, jax.Array]
Layers = list[tuple[jax.Array, jax.Array]]  # Keys and values, `[rows, positions, heads, size]`.


class Timestamps(jaxdecode.Rule):
    """Each stretch of text lies between two timestamps, and time never runs backwards."""

    first: int  # The id of <|0.00|>. The later times follow it, and <|notimestamps|> precedes it.
    latest_start: int  # In steps of 0.02 s.
    eos: int = 50257  # The ids under it are text.

    def logits(self, history: jaxdecode.History, logits: jax.Array) -> jax.Array:
        ids = jnp.arange(history.vocab_size)
        is_time = ids >= self.first
        last, before = history.newest(2) >= self.first
        opened = last & (before | (history.length == 1))  # Text must follow.
        closed = last & ~opened  # The next stretch, or the end, must follow.
        # A stretch may start when the last one ended, but it takes some time.
        earliest = history.output.max() + jnp.where(closed, 0, 1)

        banned = (ids == self.first - 1) | (is_time & (opened | (ids < earliest)))
        banned |= closed & (ids < self.eos)
        banned |= (history.length == 0) & (~is_time | (ids > self.first + self.latest_start))
        logits = jnp.where(banned, -jnp.inf, logits)
        # The times share their probability, so together they compete with the best other token.
        is_due = (
            jax.nn.logsumexp(logits, where=is_time) > jnp.where(is_time, -jnp.inf, logits).max()
        )
        return jnp.where(is_due & ~is_time, -jnp.inf, logits)


def log_mel(path: str, filters: np.ndarray) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} must be 16-bit mono at {RATE} Hz.")
        samples = np.frombuffer(file.readframes(RATE * SECONDS), "<i2") / 2**15
    samples = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ filters.T, 1e-10))
    return np.float32((np.maximum(levels, levels.max() - 8) + 4) / 4)


def biased(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x + jnp.broadcast_to(weights.get(f"{name}.bias", 0.0), x.shape)


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return biased(weights, name, x @ weights[f"{name}.weight"].T)


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scale = jnp.broadcast_to(weights[f"{name}.weight"], x.shape)
    return biased(weights, name, jax.nn.standardize(x, epsilon=1e-5) * scale)


def heads(weights: Weights, name: str, x: jax.Array, parts: str) -> tuple[jax.Array, ...]:
    shape = *x.shape[:2], HEADS, -1
    return tuple(linear(weights, f"{name}.{part}_proj", x).reshape(shape) for part in parts)


def attend(weights: Weights, name: str, x: jax.Array, *seen: jax.Array, **mask: Any) -> jax.Array:
    mixed = jax.nn.dot_product_attention(*heads(weights, name, x, "q"), *seen, **mask)
    return linear(weights, f"{name}.out_proj", mixed.reshape(x.shape))


def feed_forward(weights: Weights, layer: str, x: jax.Array) -> jax.Array:
    inner = linear(weights, f"{layer}.fc1", norm(weights, f"{layer}.final_layer_norm", x))
    return linear(weights, f"{layer}.fc2", jax.nn.gelu(inner, approximate=False))


def encode(weights: Weights, x: jax.Array) -> Layers:
    """What each of the decoder's layers reads of the spectrograms."""
    for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
        x = jax.lax.conv(x.mT, weights[f"{name}.weight"], [stride], [(1, 1)]).mT
        x = jax.nn.gelu(biased(weights, name, x), approximate=False)
    x += weights["encoder.embed_positions.weight"][None]
    for layer in (f"encoder.layers.{index}" for index in range(LAYERS)):
        name, y = f"{layer}.self_attn", norm(weights, f"{layer}.self_attn_layer_norm", x)
        x += attend(weights, name, y, *heads(weights, name, y, "kv"))
        x += feed_forward(weights, layer, x)
    x = norm(weights, "encoder.layer_norm", x)
    return [heads(weights, f"decoder.layers.{i}.encoder_attn", x, "kv") for i in range(LAYERS)]


def decode_step(
    weights: Weights, audio: Layers, cache: tuple[Layers, jax.Array], tokens: jax.Array
) -> tuple[jax.Array, tuple[Layers, jax.Array]]:
    (layers, position), table, written = cache, weights["decoder.embed_tokens.weight"], []
    x = (table[tokens] + weights["decoder.embed_positions.weight"][position][None])[:, None]
    visible = (jnp.arange(layers[0][0].shape[1]) <= position)[None, None, None]
    for index, (own, source) in enumerate(zip(layers, audio, strict=True)):
        layer = f"decoder.layers.{index}"
        name, y = f"{layer}.self_attn", norm(weights, f"{layer}.self_attn_layer_norm", x)
        new = heads(weights, name, y, "kv")
        written.append(jax.tree.map(lambda a, b: a.at[:, position].set(b[:, 0]), own, new))
        x += attend(weights, name, y, *written[-1], mask=visible)
        y = norm(weights, f"{layer}.encoder_attn_layer_norm", x)
        x += attend(weights, f"{layer}.encoder_attn", y, *source)
        x += feed_forward(weights, layer, x)
    return norm(weights, "decoder.layer_norm", x[:, 0]) @ table.T, (written, position + 1)


def decode(weights: Weights, spectrograms: jax.Array, config: dict[str, Any]) -> jax.Array:
    start = config["decoder_start_token_id"], config["lang_to_id"]["<|en|>"]
    prompt = jnp.array([[*start, config["task_to_id"]["transcribe"]]] * len(spectrograms))
    audio = encode(weights, spectrograms)
    empty = jnp.zeros((len(prompt), prompt.shape[1] + MAX_NEW_TOKENS, *audio[0][0].shape[2:]))
    step_fn = jax.tree_util.Partial(decode_step, weights, audio)
    cache, logits = jax.lax.scan(
        lambda cache, tokens: step_fn(cache, tokens)[::-1], ([(empty, empty)] * LAYERS, 0), prompt.T
    )
    keywords = jaxdecode.from_generation_config(config | {"max_new_tokens": MAX_NEW_TOKENS}, prompt)
    rule = Timestamps(config["no_timestamps_token_id"] + 1, config["max_initial_timestamp_index"])
    key = jax.random.key(0)
    return jaxdecode.generate(key, step_fn, cache, logits[-1], rules=[rule], **keywords).tokens


def transcribe(paths: list[str]) -> tuple[list[str], list[list[int]]]:
    """The text of each file with its times, and its tokens."""

    def read(file: str) -> dict[str, Any]:
        return json.loads(Path(hf_hub_download(NAME, file)).read_bytes())

    config, filters = (
        read("generation_config.json"),
        read("preprocessor_config.json")["mel_filters"],
    )
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    weights = {name.removeprefix("model."): array for name, array in stored.items()}
    spectrograms = np.stack([log_mel(path, np.array(filters)) for path in paths])
    tokens = jax.jit(lambda *arrays: decode(*arrays, config))(weights, spectrograms)
    rows = [[token for token in row if token >= 0] for row in tokens.tolist()]

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    first, texts = config["no_timestamps_token_id"] + 1, []
    for row in rows:
        pieces = [
            "".join(f"[{(token - first) * SECONDS_A_STAMP:.2f}]" for token in run)
            if is_time
            else tokenizer.decode(list(run))
            for is_time, run in itertools.groupby(row, lambda token: token >= first)
        ]
        texts.append("".join(pieces))
    return texts, rows


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    print(*transcribe(sys.argv[1:])[0], sep="\n")
