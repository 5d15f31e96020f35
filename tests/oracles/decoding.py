"""Greedy decoding and beam search on one request, with Python lists and float64.

`model(tokens)` gives the logits that follow the tokens generated so far.
"""

import itertools

import numpy as np


def log_softmax(logits):
    x = np.asarray(logits, np.float64)
    return x - np.logaddexp.reduce(x)


def finish(tokens, *, eos_ids=(), stops=(), limit, min_new_tokens=0):
    """The name of the reason that ends `tokens`, or None."""
    if tokens and tokens[-1] in eos_ids:
        return "EOS"
    if len(tokens) > min_new_tokens and any(s and tokens[-len(s) :] == list(s) for s in stops):
        return "STOP"
    return "LENGTH" if len(tokens) >= limit else None


def greedy(model, *, eos_ids=(), min_new_tokens=0, **rules):
    tokens = []
    while not (reason := finish(tokens, eos_ids=eos_ids, min_new_tokens=min_new_tokens, **rules)):
        logits = np.array(model(tokens), np.float64)
        if len(tokens) < min_new_tokens:
            logits[list(eos_ids)] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens, reason


def exhaustive_search(model, vocab, *, max_new_tokens, eos_ids=(), length_penalty=1.0):
    """Every possible output as (score, tokens), best first."""
    found = []
    for length in range(1, max_new_tokens + 1):
        for tokens in map(list, itertools.product(range(vocab), repeat=length)):
            ends = tokens[-1] in eos_ids or length == max_new_tokens
            if ends and not set(tokens[:-1]) & set(eos_ids):
                total = sum(log_softmax(model(tokens[:i]))[t] for i, t in enumerate(tokens))
                found.append((total / length**length_penalty, tokens))
    return sorted(found, key=lambda beam: -beam[0])


def beam_search(
    model,
    *,
    num_beams,
    max_new_tokens,
    eos_ids=(),
    length_penalty=1.0,
    early_stopping=False,
    min_new_tokens=0,
    processor=lambda tokens, logprobs: logprobs,
    accepts=lambda tokens: True,
    is_spelt=lambda tokens: False,
):
    """The finished beams as (score, tokens), best first, by transformers' rules.

    Only an output that `accepts` may reach the limit, and one that `is_spelt` ends without an EOS.
    """
    live, finished = [(0.0, [])], []
    for length in range(1, max_new_tokens + 1):
        candidates = []
        for total, tokens in live:
            logprobs = log_softmax(model(tokens))
            if length <= min_new_tokens:
                logprobs[list(eos_ids)] = -np.inf
            logprobs = processor(tokens, logprobs)
            candidates += [(total + p, [*tokens, t]) for t, p in enumerate(logprobs) if p > -np.inf]
        if length == max_new_tokens:
            candidates = [c for c in candidates if c[1][-1] in eos_ids or accepts(c[1])]
        candidates.sort(key=lambda beam: -beam[0])
        live = []
        for rank, (total, tokens) in enumerate(candidates):
            if tokens[-1] not in eos_ids and length < max_new_tokens and not is_spelt(tokens):
                live.append((total, tokens))
            elif rank < num_beams:
                finished.append((total / length**length_penalty, tokens))
        live = live[:num_beams]
        finished = sorted(finished, key=lambda beam: -beam[0])[:num_beams]
        if not live:
            break
        if len(finished) == num_beams:
            horizon = max_new_tokens if early_stopping == "never" and length_penalty > 0 else length
            if early_stopping is True or live[0][0] / horizon**length_penalty <= finished[-1][0]:
                break
    return finished


def propose_draft(tokens, max_draft, max_ngram):
    tokens = [int(token) for token in tokens if token >= 0]
    for n in range(max_ngram, 0, -1):
        for end in range(n, len(tokens)):
            if tokens[end - n : end] == tokens[-n:]:
                return [*tokens[end:], *[-1] * max_draft][:max_draft]
    return [-1] * max_draft
