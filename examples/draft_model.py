"""Speculative decoding with a small draft model, which gives the tokens of ordinary decoding.

    pip install '.[demo]'
    python examples/draft_model.py [TARGET DRAFTER]

The two models are hub names or folders, and must share a tokenizer.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import smollm2
from tokenizers import Tokenizer

import jaxdecode

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Explain why the sky is blue.", "What should I think about before I adopt a dog?"]
MAX_DRAFT, MAX_NEW_TOKENS, MAX_LEN = 3, 48, 96


@jax.jit(donate_argnames="cache")
def guess(
    weights: smollm2.Weights,
    cache: smollm2.Cache,
    newest: jax.Array,
    lengths: jax.Array,
    keys: jax.Array,
    temperature: float,
) -> tuple[jax.Array, smollm2.Cache]:
    """Each request's draft, from its two `newest` tokens and the `keys` of its next draws.

    The cache may lack both: a step can accept a whole draft, whose last token the drafter never
    ran, and then add one. What it holds past them is written again.
    """
    slots, positions = jnp.indices(newest.shape)
    places = newest, slots, lengths[:, None] - 2 + positions
    hidden, cache = smollm2.forward(weights, cache, *(x.ravel() for x in places))
    logits, state, draft = smollm2.head_fn(weights, hidden[1::2]), (cache, lengths), []
    for step in range(MAX_DRAFT):
        if draft:
            logits, state = smollm2.step_fn(weights, state, draft[-1])
        draft.append(jaxdecode.sample(keys[:, step], logits, temperature=temperature))
    return jnp.stack(draft, axis=1), state[0]


class Served(NamedTuple):
    outputs: list[list[int]]
    drafted: int
    accepted: int


def serve(
    target: smollm2.Weights,
    drafter: smollm2.Weights | None,
    prompts: list[list[int]],
    temperature: float,
) -> Served:
    """Answers the prompts. Request i lives in row i of the drafter's cache."""
    batcher = jaxdecode.Batcher(
        smollm2.model_fn,
        smollm2.head_fn,
        target,
        smollm2.new_cache(target, len(prompts), MAX_LEN),
        max_slots=len(prompts),
        max_len=MAX_LEN,
        token_budget=len(prompts) * (MAX_DRAFT + 1),
        vocab_size=len(target["embed_tokens.weight"]),
        max_draft=MAX_DRAFT,
        decode_shape=False,  # Nearly every step has drafts.
    )
    texts, keys = [list(prompt) for prompt in prompts], []
    for prompt in prompts:
        settings = {"temperature": temperature, "eos_ids": smollm2.EOS}
        request_id = batcher.submit(jaxdecode.Request(prompt, MAX_NEW_TOKENS, **settings))
        keys.append(batcher.draft_keys(request_id))
    if drafter:
        (cache, _), _ = smollm2.prefill(drafter, prompts, MAX_NEW_TOKENS + MAX_DRAFT)

    drafts, drafted, accepted = {}, 0, 0
    while batcher.pending:
        report = batcher.step(drafts=drafts)
        drafted += sum(work.drafted for work in report.drafts)
        accepted += sum(work.accepted for work in report.drafts)
        for request_id, token, _ in report.events:
            texts[request_id].append(token)
        for request_id, finish in {
            event.request_id: event.finish for event in report.events
        }.items():
            if finish is None:
                keys[request_id] = batcher.draft_keys(request_id)
        if drafter and report.events:
            newest, lengths = np.int32([t[-2:] for t in texts]), np.int32(list(map(len, texts)))
            guesses, cache = guess(drafter, cache, newest, lengths, jnp.stack(keys), temperature)
            drafts = dict(enumerate(jax.device_get(guesses)))
    outputs = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
    return Served(outputs, drafted, accepted)


def main(target: str = TARGET, drafter: str = DRAFTER) -> None:
    tokenizer = Tokenizer.from_file(smollm2.file("tokenizer.json", target))
    prompts = [tokenizer.encode(smollm2.CHAT.format(prompt)).ids for prompt in PROMPTS]
    models = smollm2.load_weights(target), smollm2.load_weights(drafter)
    for name, temperature in (("Greedy", 0.0), ("Sampled", 0.8)):
        outputs, drafted, accepted = serve(*models, prompts, temperature)
        print(f"{name}: {accepted} of {drafted} drafted tokens accepted ({accepted / drafted:.0%})")
        print(*(f"  {text!r}" for text in tokenizer.decode_batch(outputs)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
