"""A model for testing a batcher. It repeats itself, so drafts fare well, and it fails on demand.

The last token decides most of the logits. The rest depends on the value and the place of every
input so far, so that one wrong entry in the cache shows in the logprobs.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode

VOCAB, MAX_LEN, STATES = 10, 48, 101
faults = []  # The model raises these as it runs, one a step.


def random_params(seed=0):
    rng = np.random.default_rng(seed)
    following = np.roll(np.eye(VOCAB, dtype=np.float32), seed + 1, axis=1)
    return {
        "by_token": 3 * following + 0.5 * rng.standard_normal((VOCAB, VOCAB), np.float32),
        "by_history": 0.5 * rng.standard_normal((STATES, VOCAB), np.float32),
    }


def logits_after(params, history, lengths):
    places = jnp.arange(MAX_LEN, dtype=jnp.int32)[None]
    state = jnp.where(places < lengths[:, None], history * (places + 1), 0).sum(1) % STATES
    last = jnp.where(places == lengths[:, None] - 1, history, 0).sum(1)
    return params["by_token"][last] + params["by_history"][state]


@jax.jit  # So that each new batcher skips its traces.
def model_fn(params, cache, batch):
    inputs = batch.tokens
    if batch.item_rows is not None:
        inputs = jnp.where(batch.is_item, batch.item_rows[:, 0], inputs)
    slots = jnp.where(batch.slots < 0, len(cache), batch.slots)
    cache = cache.at[slots, batch.positions].set(inputs, mode="drop")
    return logits_after(params, cache[jnp.maximum(batch.slots, 0)], batch.positions + 1), cache


def fallible_model_fn(params, cache, batch):
    def run(cache):
        if faults:
            raise faults.pop()
        return cache

    return model_fn(params, jax.pure_callback(run, jax.typeof(cache), cache), batch)


@jax.jit
def copy_fn(cache, source, target, length):
    """It spoils the rest of the target, which a batcher must not count on."""
    places = jnp.arange(MAX_LEN, dtype=jnp.int32)
    return jax.tree.map(lambda x: x.at[target].set(jnp.where(places < length, x[source], 7)), cache)


@jax.jit
def head_fn(params, hidden):
    return hidden


def new_cache(slots):
    return jax.device_put(np.zeros((slots, MAX_LEN), np.int32))


def make_batcher(model_fn=model_fn, head_fn=head_fn, *, max_slots=3, token_budget=8, **options):
    arrays = {"params": jax.device_put(random_params()), "cache": new_cache(max_slots)}
    sizes = {"max_slots": max_slots, "token_budget": token_budget, "max_len": MAX_LEN}
    room = {"max_biases": 2, "max_bad_words": 3, "max_bad_word_len": 3, "max_banned_tokens": 16}
    return jaxdecode.Batcher(model_fn, head_fn, vocab_size=VOCAB, **arrays | sizes | room | options)


def generate(keys, prompts, params=None, inputs=None, **options):
    """`jaxdecode.generate` on the same model. `prompts` is ragged, as are the model's `inputs`."""
    params = jax.device_put(params or random_params())
    prompts, history = (
        np.array([[*row, *[-1] * (MAX_LEN - len(row))] for row in rows], np.int32)
        for rows in (prompts, inputs or prompts)
    )
    state = params, history, (history >= 0).sum(1, dtype=np.int32)
    logits = jax.jit(logits_after)(*state)
    result = jaxdecode.generate(keys, _step_fn, state, logits, prompt_tokens=prompts, **options)
    return jax.device_get(result)


@jax.jit
def _step_fn(state, tokens):
    params, history, lengths = state
    history = history.at[jnp.arange(len(tokens)), lengths].set(tokens, mode="drop")
    state = params, history, lengths + 1
    return logits_after(*state), state


@functools.cache
def greedy(prompt, count, seed=0):
    """The model's own continuation, with no loop of ours."""
    params, tokens = random_params(seed), list(prompt)
    for _ in range(count):
        state = np.dot(tokens, np.arange(len(tokens)) + 1) % STATES
        tokens.append(int((params["by_token"][tokens[-1]] + params["by_history"][state]).argmax()))
    return tokens[len(prompt) :]


def words(allowed):
    """The bitmask of these ids."""
    return np.array([sum(1 << int(token) for token in set(allowed))], np.int32)


@contextlib.contextmanager
def compilations():
    """Gives a list that gains an entry each time that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
