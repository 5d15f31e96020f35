"""Rollouts that call a tool, as in RL: they stop at a closing tag, get its answer, and go on.

    pip install '.[demo]'
    python examples/tool_calls.py

Each question gets a group of rollouts, which run its prompt once. A second turn starts from the
cache of its first. In the end one call of `score` gives a trainer the logprobs of both turns.
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import smollm2
from tokenizers import Tokenizer

import jaxdecode

PROMPT = """\
Q: What is 12 times 4?
A: <calc>12*4</calc>[48] It is 48.
Q: What is 31 plus 9?
A: <calc>31+9</calc>[40] It is 40.
Q: {}
A:"""
QUESTIONS = ["What is 37 times 19?", "What is 458 plus 267?"]
GROUP, MAX_LEN, TURN, TEMPERATURE = 2, 128, 14, 0.7


class Rollouts(NamedTuple):
    texts: list[str]
    drawn: jax.Array  # [rollouts, MAX_LEN]: each drawn token's logprob as it was drawn, or else 0.
    replayed: jax.Array  # The same, as a trainer finds it.


def calculator(text: str) -> str:
    call = re.search(r"<calc>(\d+)([+*])(\d+)</calc>", text)
    if call is None:
        return "error"
    a, b = int(call[1]), int(call[3])
    return str(a + b if call[2] == "+" else a * b)


def roll_out(questions: list[str]) -> Rollouts:
    weights, tokenizer = smollm2.load_weights(), Tokenizer.from_file(smollm2.file("tokenizer.json"))
    head, cache = weights["embed_tokens.weight"].T, smollm2.new_cache(weights, 1, MAX_LEN)
    batcher = jaxdecode.Batcher.from_model(
        smollm2.one_sequence,
        smollm2.head_fn,
        weights,
        cache,
        max_slots=GROUP * len(questions),
        max_len=MAX_LEN,
        token_budget=32,
        vocab_size=head.shape[1],
        vocabulary=jaxdecode.Vocabulary.from_tokenizer(tokenizer),
        report="filtered",
        seed=0,
    )

    def turn(prompts: list[list[int]], stop: str) -> tuple[list[list[int]], jax.Array, jax.Array]:
        """The new tokens, and then those and their logprobs at their places in each sequence."""
        options = {"stop": stop, "temperature": TEMPERATURE}
        result = batcher.run(jaxdecode.Request(ids, TURN, **options) for ids in prompts)
        starts, room = jnp.array(list(map(len, prompts))), MAX_LEN - result.tokens.shape[1]

        def placed(rows: jax.Array, padding: int) -> jax.Array:
            padded = jnp.pad(rows, ((0, 0), (0, room)), constant_values=padding)
            return jax.vmap(jnp.roll)(padded, starts)

        new = [row[row >= 0].tolist() for row in np.asarray(result.tokens)]
        return new, placed(result.tokens, -1), placed(result.logprobs, 0)

    prompts = [tokenizer.encode(PROMPT.format(q)).ids for q in questions for _ in range(GROUP)]
    calls, first_tokens, first_logprobs = turn(prompts, stop="</calc>")
    # The token that closes the tag may already have opened the tool's answer, as ">[" does.
    answers = [
        "[" * (not text.endswith("[")) + f"{calculator(text)}]"
        for text in tokenizer.decode_batch(calls)
    ]
    histories = [
        prompt + call + tokenizer.encode(answer).ids
        for prompt, call, answer in zip(prompts, calls, answers, strict=True)
    ]
    replies, second_tokens, second_logprobs = turn(histories, stop="\n")
    sequences = [history + reply for history, reply in zip(histories, replies, strict=True)]

    @jax.jit
    def replay(weights: smollm2.Weights, ids: jax.Array, drawn: jax.Array) -> jax.Array:
        hidden = jax.lax.map(lambda row: smollm2.one_sequence(weights, cache, row, 0)[0], ids)
        hidden = jax.vmap(lambda rows: smollm2.norm(weights, "norm", rows))(hidden)
        before = jnp.roll(hidden, 1, axis=1)  # A token is drawn from the row before it.
        head = weights["embed_tokens.weight"].T
        return jaxdecode.score(before, head, drawn, temperature=TEMPERATURE).logprob

    ids = jnp.array([row + [0] * (MAX_LEN - len(row)) for row in sequences])
    return Rollouts(
        [tokenizer.decode(row[len(p) :]) for row, p in zip(sequences, prompts, strict=True)],
        first_logprobs + second_logprobs,
        replay(weights, ids, jnp.maximum(first_tokens, second_tokens)),
    )


if __name__ == "__main__":
    rollouts = roll_out(QUESTIONS)
    for text, logprob in zip(rollouts.texts, rollouts.replayed.sum(1), strict=True):
        print(f"{logprob:6.2f} {text.strip()}")
    print(f"The replay is within {abs(rollouts.replayed - rollouts.drawn).max():.0e} of the draws.")
