"""Holds answers to JSON schemas inside one compiled loop, with no work on the host between steps.

    pip install '.[demo,grammar]'
    python examples/json_schema.py

An automaton needs a schema of bounded depth. For any other grammar, see json_server.py.
"""

from typing import Any

import jax
import smollm2
from tokenizers import Tokenizer

import jaxdecode

MAX_NEW_TOKENS = 48
Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


WORD = {"type": "string", "maxLength": 12}
QUESTIONS = {
    "Describe Paris, in JSON.": record(city=WORD, country=WORD, is_capital={"type": "boolean"}),
    "Rate this review from 1 to 5, in JSON: 'A lovely little book.'": record(
        mood={"enum": ["positive", "negative"]}, stars={"enum": [1, 2, 3, 4, 5]}
    ),
}


def answer(questions: dict[str, Schema], samples: int) -> list[tuple[str, jaxdecode.Finish]]:
    """So many answers to each question in turn, with why each ended."""
    weights, tokenizer = smollm2.load_weights(), Tokenizer.from_file(smollm2.file("tokenizer.json"))
    prompts = [tokenizer.encode(smollm2.CHAT.format(question)).ids for question in questions]
    indices = [index for index in range(len(prompts)) for _ in range(samples)]
    state, logits = smollm2.prefill(weights, [prompts[i] for i in indices], MAX_NEW_TOKENS)

    vocabulary = jaxdecode.Vocabulary.from_tokenizer(tokenizer)
    automata = [
        jaxdecode.Automaton.from_json_schema(schema, vocabulary) for schema in questions.values()
    ]
    result = jaxdecode.generate(
        jax.random.key(0),
        jax.tree_util.Partial(smollm2.step_fn, weights),
        state,
        logits,
        max_new_tokens=MAX_NEW_TOKENS,
        eos_ids=smollm2.EOS,
        temperature=0.7,
        automaton=jaxdecode.Automaton.stack(automata),
        automaton_index=indices,
        pad_id=smollm2.EOS,  # Which the tokenizer leaves out.
    )
    texts = tokenizer.decode_batch(result.tokens.tolist())
    return list(zip(texts, map(jaxdecode.Finish, result.finish.tolist()), strict=True))


if __name__ == "__main__":
    for text, finish in answer(QUESTIONS, samples=2):
        print(f"{text} ({finish.name})")
