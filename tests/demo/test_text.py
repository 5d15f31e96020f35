"""What is shown of a request's text is never taken back, and is held no longer than it must be."""

import itertools

import numpy as np
from absl.testing import absltest

from jaxdecode.demo.text import before_stop, settled


def decode(tokens):
    return b"".join(tokens).decode(errors="replace")


class TextTest(absltest.TestCase):
    def test_random_texts_cut_into_tokens_at_any_byte(self):
        rng = np.random.default_rng(0)

        def word(length):
            return "".join(rng.choice(list("aé😀"), length))

        for _ in range(500):
            stops = [word(rng.integers(2, 6)) for _ in range(rng.integers(3))]
            data = word(12).encode()
            cuts = sorted({0, len(data), *rng.integers(len(data), size=15)})
            tokens = [data[a:b] for a, b in itertools.pairwise(cuts)]
            before = ""
            for count in range(1, len(tokens) + 1):
                whole = b"".join(tokens[:count]).decode(errors="ignore")
                starts = [whole.index(stop) for stop in stops if stop in whole]
                openings = [s[:n] for s in stops for n in range(len(s)) if whole.endswith(s[:n])]
                held = max(map(len, openings), default=0)
                wanted = whole[: min(starts, default=len(whole) - held)]
                text, earlier = decode(tokens[:count]), decode(tokens[: count - 1])
                shown = before_stop(text, earlier, stops) if starts else settled(text, stops)
                self.assertEqual(shown, wanted)
                self.assertStartsWith(wanted, before)
                before = wanted
                if starts:
                    break
