"""A Llama in float64 that runs one whole sequence, with no cache."""

import numpy as np


def next_logits(config, weights, tokens):
    """The logits of the token after `tokens`."""
    w = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in weights.items()}
    length, heads = len(tokens), config["num_attention_heads"]
    size = config["hidden_size"] // heads
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = np.exp(1j * np.outer(np.arange(length), frequencies))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def head(x, index):
        return x[:, index * size : (index + 1) * size]

    def rotated(x):
        return (x[:, : size // 2] + 1j * x[:, size // 2 :]) * turns

    x = w["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (normed @ w[f"{layer}.self_attn.{name}_proj"].T for name in "qkv")
        mixed = []
        for index in range(heads):
            shared = index * config["num_key_value_heads"] // heads
            scores = (rotated(head(q, index)) @ rotated(head(k, shared)).conj().T).real
            mass = np.tril(np.exp(scores / np.sqrt(size)))
            mixed.append(mass / mass.sum(-1, keepdims=True) @ head(v, shared))
        x = x + np.hstack(mixed) @ w[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return w["lm_head"] @ norm(x[-1], "model.norm")


def next_logprobs(config, weights, tokens):
    logits = next_logits(config, weights, tokens)
    return logits - np.log(np.exp(logits).sum())


def greedy(config, weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(config, weights, tokens).argmax()))
    return tokens[len(prompt) :]
