"""The loops' constraints on one row, with Python lists and float64."""

import numpy as np

from tests.oracles.penalties import apply_logit_bias, apply_penalties


def unpadded(ids):
    return [int(token) for token in ids if token >= 0]


def repeated_ngram_ends(history, n):
    history = unpadded(history)
    seen = [history[start : start + n] for start in range(len(history) - n + 1)] if n > 0 else []
    return {gram[-1] for gram in seen if gram[:-1] == history[len(history) - n + 1 :]}


def bad_word_ends(history, words):
    newest_first = unpadded(history)[::-1]
    words = [unpadded(word)[::-1] for word in words]
    return {word[0] for word in words if word and word[1:] == newest_first[: len(word) - 1]}


def dry_penalties(history, multiplier, base, allowed, breakers):
    """For each token that would extend a long enough repeat, what it loses."""
    history, breakers, longest = unpadded(history), unpadded(breakers), {}
    for end, token in enumerate(history):
        n = 0
        while n < min(end, 128) and history[end - 1 - n] == history[-1 - n] not in breakers:
            n += 1
        if n >= allowed and token not in breakers:
            longest[token] = max(n, longest.get(token, 0))
    return {token: multiplier * base ** (n - allowed) for token, n in longest.items()}


def thinks(prompt, output, start, end):
    if start < 0:
        return end not in output
    return [token for token in (end, *prompt, *output) if token in (start, end)][-1] == start


def ban(logits, ids):
    return np.array([-np.inf if token in ids else x for token, x in enumerate(logits)], np.float64)


def constrained(
    logits,
    output,
    *,
    prompt_tokens=(),
    bias_ids=(),
    bias=(),
    no_repeat_ngram=0,
    bad_words=(),
    forced_tokens=(),
    banned_tokens=(),
    thinking_limit=-1,
    thinking_end=None,
    thinking_start=-1,
    dry_multiplier=0,
    dry_base=1.75,
    dry_allowed=2,
    dry_breakers=(),
    eos_ids=(),
    min_new_tokens=0,
    **penalties,
):
    """What the next token is chosen from, once a row has produced `output`."""
    step, history = len(output), [*prompt_tokens, *output]
    forced = forced_tokens[step] if step < len(forced_tokens) else -1
    marks = thinking_start, thinking_end
    *before, now = (thinks(prompt_tokens, output[:n], *marks) for n in range(step + 1))
    if forced < 0 and now and 0 <= thinking_limit <= sum(before):
        forced = thinking_end
    if forced >= 0:
        return np.where(np.arange(len(logits)) == forced, 0.0, -np.inf)

    x = apply_logit_bias(logits, bias_ids, bias)
    x = apply_penalties(x, prompt_tokens, output, **penalties)
    dry = dry_penalties(history, dry_multiplier, dry_base, dry_allowed, dry_breakers)
    x = x - [dry.get(token, 0) for token in range(len(x))]
    banned = repeated_ngram_ends(history, no_repeat_ngram) | bad_word_ends(history, bad_words)
    banned |= set(banned_tokens[step] if step < len(banned_tokens) else ())
    return ban(x, banned | set(eos_ids if step < min_new_tokens else ()))
