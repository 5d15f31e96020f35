"""The command counts the memory that it will allocate."""

import types
from unittest import mock

import jax
import pytest

from jaxdecode.demo import beams, memory
from tests.demo.util import LLAMA, DemoTestCase, main

pytestmark = pytest.mark.ci


class MemoryTest(DemoTestCase):
    def test_a_search_is_counted_as_it_is_compiled(self):
        seen = types.SimpleNamespace()

        def compile_only(*args, real=beams._search, **options):
            seen.sizes = real.lower(*args, **options).compile().memory_analysis()
            raise KeyboardInterrupt

        argv = "run", "--model", self.checkpoint(max_position_embeddings=999), "--prompt", "hi"
        with (
            mock.patch.object(beams, "_search", compile_only),
            mock.patch.object(memory, "of_request", wraps=memory.of_request) as counted,
        ):
            main(*argv, "--num-beams", 256, "--max-new-tokens", 257)
        allocated = seen.sizes.temp_size_in_bytes + seen.sizes.argument_size_in_bytes
        needed = memory.of_request(*counted.call_args.args) + memory.of_weights(LLAMA, "float32")
        if jax.default_backend() == "cpu":
            self.assertBetween(needed / allocated, 0.9, 1.5)

    def test_requests_that_fit_only_in_turn_take_turns(self):
        self.checkpoint()
        requests = [{"prompt": "a", "max_new_tokens": 15, "temperature": 0}] * 3
        room = memory.of_weights(LLAMA, "float32") + 2 * memory.of_request(LLAMA, "float32", 16, 0)
        with mock.patch.object(memory, "of_device", return_value=room):
            outcome = self.generate(requests, "--trace")
        self.assertIn("slot 1", outcome.stderr)
        self.assertNotIn("slot 2", outcome.stderr)
