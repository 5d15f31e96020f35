"""Distils SmolLM2-360M into the head of SmolLM2-135M, on the student's own samples.

    pip install '.[demo]'
    python examples/distill.py [TEACHER STUDENT]

The two models are hub names or folders, and must share a tokenizer. Only the head learns, so that
a CPU takes about a minute.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import smollm2
from tokenizers import Tokenizer

import jaxdecode

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = """rain bread music sleep trains bees money maps chess coffee glass rivers cats paint stars
salt books wind teeth ships clocks snow soap fire rice birds wool tides games roads milk sand"""
QUESTIONS = (
    "Tell me about {}.",
    "Who really likes {}?",
    "Write poetry about {}.",
    "What good is {}?",
)
ROWS, NEW_TOKENS, ROUNDS, RATE = 16, 24, 7, 0.05


class Batch(NamedTuple):
    """The student's new tokens, and each model's hidden state before each of them."""

    tokens: jax.Array  # [B, T], padded with -1.
    hidden: jax.Array  # [B, T, D]
    teacher: jaxdecode.Teacher


def head_of(weights: smollm2.Weights) -> jax.Array:
    return weights["embed_tokens.weight"].T


def run(weights: smollm2.Weights, ids: jax.Array, room: int = 0) -> tuple[jax.Array, smollm2.Cache]:
    """The last hidden states of `ids[B, T]`, and a cache with `room` for more."""
    cache = smollm2.new_cache(weights, len(ids), ids.shape[1] + room)
    hidden, cache = smollm2.forward(
        weights, cache, ids.ravel(), *jnp.indices(ids.shape).reshape(2, -1)
    )
    return smollm2.norm(weights, "norm", hidden).reshape(*ids.shape, -1), cache


@jax.jit
def roll_out(
    key: jax.Array,
    teacher: smollm2.Weights,
    student: smollm2.Weights,
    head: jax.Array,
    prompts: jax.Array,
) -> Batch:
    def step_fn(state: tuple, tokens: jax.Array) -> tuple[jax.Array, tuple]:
        cache, seen, step = state
        positions = jnp.full_like(tokens, prompts.shape[1] + step)
        hidden, cache = smollm2.forward(student, cache, tokens, jnp.arange(len(tokens)), positions)
        hidden = smollm2.norm(student, "norm", hidden)
        return hidden @ head, (cache, seen.at[:, step + 1].set(hidden), step + 1)

    hidden, cache = run(student, prompts, NEW_TOKENS)
    state = cache, hidden[:, -1:].repeat(NEW_TOKENS, 1), 0
    rollout = jaxdecode.generate(
        key, step_fn, state, hidden[:, -1] @ head, max_new_tokens=NEW_TOKENS, eos_ids=smollm2.EOS
    )
    inputs = jnp.concatenate([prompts, jnp.maximum(rollout.tokens[:, :-1], 0)], axis=1)
    taught = run(teacher, inputs)[0][:, -NEW_TOKENS:]
    return Batch(rollout.tokens, rollout.state[1], jaxdecode.Teacher(taught, head_of(teacher)))


@jax.jit
def train(head: jax.Array, batch: Batch) -> jax.Array:
    def loss(head: jax.Array) -> jax.Array:
        total, _ = jaxdecode.token_loss(
            lambda score: score.divergence,
            batch.hidden,
            head,
            batch.tokens,
            teacher=batch.teacher,
            beta=1.0,  # KL(student, teacher).
        )
        return total / (batch.tokens >= 0).sum(dtype=jnp.float32)

    return head - RATE * jax.grad(loss)(head)


@jax.jit
def true_kl(head: jax.Array, batch: Batch) -> jax.Array:
    """From all of the logits, as a check that owes nothing to the library."""
    p = jax.nn.log_softmax(batch.teacher.hidden @ batch.teacher.head)
    q = jax.nn.log_softmax(batch.hidden @ head)
    return (jnp.exp(q) * (q - p)).sum(-1).mean(where=batch.tokens >= 0)


def distil(
    teacher: smollm2.Weights, student: smollm2.Weights, prompts: jax.Array, rounds: int = ROUNDS
) -> list[float]:
    """The KL at first and after each round, on the first `ROWS` prompts, which are held out."""
    head, keys = head_of(student), jax.random.split(jax.random.key(0), 1 + rounds)
    held_out, history = roll_out(keys[0], teacher, student, head, prompts[:ROWS]), []
    for number in range(rounds + 1):
        if number:
            own = prompts[number * ROWS :][:ROWS]
            head = train(head, roll_out(keys[number], teacher, student, head, own))
        history.append(float(true_kl(head, held_out)))
        print(f"round {number}: KL {history[-1]:.4f}")
    return history


def make_prompts(model: str = STUDENT) -> jax.Array:
    """They all have as many tokens. A topic's questions are side by side."""
    tokenizer = Tokenizer.from_file(smollm2.file("tokenizer.json", model))
    texts = [smollm2.CHAT.format(q.format(topic)) for topic in TOPICS.split() for q in QUESTIONS]
    return jnp.array([encoding.ids for encoding in tokenizer.encode_batch(texts)])


def main(teacher: str = TEACHER, student: str = STUDENT) -> None:
    distil(smollm2.load_weights(teacher), smollm2.load_weights(student), make_prompts(student))


if __name__ == "__main__":
    main(*sys.argv[1:])
