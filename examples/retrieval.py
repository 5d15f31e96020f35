"""Completes sentences with names from a catalogue: a beam search that can spell nothing else.

pip install '.[demo]' && python examples/retrieval.py
"""

import jax
import smollm2
from tokenizers import Tokenizer

import jaxdecode

BEAMS = 8
PROMPTS = ["The city of Lima is the capital of", "The city of Lagos is in", "Auckland is a city in"]
# Some start others, such as Niger and Nigeria, so the full stop decides between them.
COUNTRIES = """
    Afghanistan, Albania, Algeria, Angola, Antigua and Barbuda, Argentina, Australia, Austria,
    Bangladesh, Belgium, Bolivia, Bosnia and Herzegovina, Brazil, Burkina Faso, Canada,
    Central African Republic, Chad, Chile, China, Colombia, Costa Rica, Cuba,
    Democratic Republic of the Congo, Denmark, Dominica, Dominican Republic, Ecuador, Egypt,
    El Salvador, Equatorial Guinea, Estonia, Ethiopia, Finland, France, Germany, Ghana, Greece,
    Guinea, Guinea-Bissau, Iceland, India, Indonesia, Ireland, Italy, Japan, Kenya, Latvia,
    Lithuania, Mali, Mexico, Morocco, Nepal, Netherlands, New Zealand, Niger, Nigeria, Norway,
    Papua New Guinea, Paraguay, Peru, Philippines, Poland, Portugal, Russia, Saint Kitts and Nevis,
    Saint Lucia, Saudi Arabia, Senegal, South Africa, South Korea, South Sudan, Spain, Sri Lanka,
    Sudan, Sweden, Switzerland, Thailand, Trinidad and Tobago, Ukraine, United Arab Emirates,
    United Kingdom, United States, Uruguay, Venezuela, Vietnam, Zambia, Zimbabwe
"""
NAMES = [name.strip() for name in COUNTRIES.split(",")]


def retrieve(prompts: list[str]) -> list[list[tuple[str, float]]]:
    """For each prompt, the best names with their logprobs."""
    weights, tokenizer = smollm2.load_weights(), Tokenizer.from_file(smollm2.file("tokenizer.json"))
    spellings = [tokenizer.encode(f" {name}").ids for name in NAMES]
    full_stop, longest = tokenizer.token_to_id("."), max(map(len, spellings)) + 1
    state, logits = smollm2.prefill(weights, [tokenizer.encode(p).ids for p in prompts], longest)

    catalogue = jaxdecode.Automaton.from_sequences(spellings, vocab_size=logits.shape[1])
    beams = jaxdecode.beam_search(
        jax.tree_util.Partial(smollm2.step_fn, weights),
        state,
        logits,
        num_beams=BEAMS,
        max_new_tokens=longest,
        eos_ids=full_stop,
        length_penalty=0.0,  # So that a score is the name's logprob.
        automaton=catalogue,
    )
    places = catalogue.lookup(beams.tokens, eos_ids=full_stop)  # -1 for an unfilled beam.
    return [
        [(NAMES[place], score) for place, score in zip(*row, strict=True) if place >= 0]
        for row in zip(places.tolist(), beams.scores.tolist(), strict=True)
    ]


if __name__ == "__main__":
    for prompt, found in zip(PROMPTS, retrieve(PROMPTS), strict=True):
        print(prompt, *(f"  {score:6.1f}  {name}" for name, score in found[:3]), sep="\n")
