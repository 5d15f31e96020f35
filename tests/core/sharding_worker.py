"""One of two processes that sample from a vocabulary split between them: `PORT RANK`."""

import sys

import jax

if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

    from tests.core.test_sharding import LOGITS, draws  # It makes a key, which starts the backend.

    sharding = jax.NamedSharding(jax.make_mesh((2,), ("v",)), jax.P(None, "v"))
    logits = jax.make_array_from_callback(LOGITS.shape, sharding, lambda index: LOGITS[index])
    print(jax.jit(draws)(logits)[0].tolist())
