"""Teaches a small recurrent model to count with GRPO: roll out with top-p, replay, and update.

pip install optax && python examples/grpo.py
"""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxdecode

VOCAB, WIDTH, EOS = 16, 32, 0
PROMPTS, GROUP, MAX_NEW_TOKENS = 8, 16, 6
TEMPERATURE, TOP_P = 0.9, 0.95
ROLLOUTS, UPDATES_PER_ROLLOUT, CLIP, ENTROPY_BONUS = 60, 2, 0.2, 0.02

Params = dict[str, jax.Array]
optimiser = optax.adam(0.01)


def body(params: Params, hidden: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.tanh(params["embed"][tokens] + hidden @ params["recur"])


def model(params: Params, hidden: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    hidden = body(params, hidden, tokens)
    return hidden @ params["head"], hidden


def roll_out(key: jax.Array, params: Params, prompts: jax.Array) -> jaxdecode.Generation:
    """In bfloat16, as a serving engine would, so its logits differ a little from the trainer's."""
    step_fn = functools.partial(model, jax.tree.map(jnp.bfloat16, params))
    logits, hidden = step_fn(jnp.zeros((len(prompts), WIDTH), jnp.bfloat16), prompts)
    return jaxdecode.generate(
        key,
        step_fn,
        hidden,
        logits,
        max_new_tokens=MAX_NEW_TOKENS,
        eos_ids=EOS,
        temperature=TEMPERATURE,
        top_p=TOP_P,
        max_kept=VOCAB,
    )


def previous_tokens(prompts: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.concatenate([prompts[:, None], tokens[:, :-1]], axis=1)


def reward(prompts: jax.Array, tokens: jax.Array) -> jax.Array:
    """The share of tokens that follow on from the one before: 1, 2 ... 15, 1, 2."""
    return (tokens == previous_tokens(prompts, tokens) % (VOCAB - 1) + 1).mean(-1)


def clipped_loss(score: jaxdecode.Score, old: jax.Array, advantages: jax.Array) -> jax.Array:
    """For each token, from its own values."""
    ratio = jnp.exp(score.logprob - old)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    return -(gain + ENTROPY_BONUS * score.entropy)


def loss(
    params: Params, prompts: jax.Array, rollout: jaxdecode.Generation, advantages: jax.Array
) -> jax.Array:
    inputs = jnp.maximum(previous_tokens(prompts, rollout.tokens), 0)
    start = jnp.zeros((len(prompts), WIDTH))
    _, hidden = jax.lax.scan(lambda h, tokens: (body(params, h, tokens),) * 2, start, inputs.T)

    # With top_p here in place of kept, a sampled token could be cut, and its logprob be -inf.
    total, _ = jaxdecode.token_loss(
        clipped_loss,
        hidden.swapaxes(0, 1),
        params["head"],
        rollout.tokens,
        rollout.logprobs,
        advantages,
        kept=rollout.kept,
        temperature=TEMPERATURE,
    )
    return total / (rollout.tokens >= 0).sum()


@jax.jit
def train_step(
    key: jax.Array, params: Params, state: optax.OptState
) -> tuple[Params, optax.OptState, jax.Array]:
    prompt_key, rollout_key = jax.random.split(key)
    prompts = jax.random.randint(prompt_key, (PROMPTS,), 1, VOCAB).repeat(GROUP)
    rollout = roll_out(rollout_key, params, prompts)
    rewards = reward(prompts, rollout.tokens)
    advantages = jax.nn.standardize(rewards.reshape(PROMPTS, GROUP)).reshape(-1, 1)
    for _ in range(UPDATES_PER_ROLLOUT):
        gradients = jax.grad(loss)(params, prompts, rollout, advantages)
        updates, state = optimiser.update(gradients, state)
        params = optax.apply_updates(params, updates)
    return params, state, rewards.mean()


def main() -> None:
    embed, head, *keys = jax.random.split(jax.random.key(0), 2 + ROLLOUTS)
    params = {
        "embed": jax.random.normal(embed, (VOCAB, WIDTH)),
        "recur": jnp.zeros((WIDTH, WIDTH)),
        "head": 0.01 * jax.random.normal(head, (WIDTH, VOCAB)),
    }
    state = optimiser.init(params)
    for number, key in enumerate(keys, 1):
        params, state, mean_reward = train_step(key, params, state)
        if number == 1 or number % 10 == 0:
            print(f"rollout {number}: reward {mean_reward:.2f}")


if __name__ == "__main__":
    main()
