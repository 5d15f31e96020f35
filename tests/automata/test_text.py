"""`Vocabulary`, and the automata of regular expressions and JSON schemas."""

import itertools
import json
import re

import jax
import jsonschema
import numpy as np
import tokenizers
from absl.testing import parameterized
from tokenizers import decoders, models, pre_tokenizers

import jaxdecode
from jaxdecode import Automaton, Vocabulary
from tests.record import llama2_text

TEXT = "x return\n\t語 é\u00ad\x7f END:  "
BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b"null"], special=[256])


def byte_level():
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠE", "Ã©"]
    merges = [("Ġ", "E"), ("Ã", "©")]
    tokenizer = tokenizers.Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["é\u00ad", "  "])
    return tokenizer


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class VocabularyTest(parameterized.TestCase):
    def test_byte_level_pieces_spell_the_text(self):
        tokenizer = byte_level()
        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        ids = tokenizer.encode(f"{TEXT}é</s>").ids
        self.assertEqual(b"".join(vocabulary.pieces[i] for i in ids).decode(), f"{TEXT}é</s>")
        self.assertEqual((len(vocabulary), vocabulary.special), (261, [258]))

    def test_sentencepiece_pieces_spell_the_text(self):
        vocabulary = Vocabulary.from_tokenizer(llama2_text.tokenizer())
        ids = llama2_text.ids("▁def", "▁▁▁", TEXT, "</s>")
        self.assertEqual(b"".join(vocabulary.pieces[i] for i in ids).decode(), f" def   {TEXT}</s>")
        self.assertEqual(vocabulary.special, [0, 1, 2])

    def test_with_no_byte_fallback_a_name_is_its_text_and_a_gap_spells_nothing(self):
        tokenizer = tokenizers.Tokenizer(models.BPE({"▁a": 0, "<0x41>": 2}, []))
        tokenizer.decoder = decoders.Metaspace()
        self.assertEqual(Vocabulary.from_tokenizer(tokenizer).pieces, [b" a", b"", b"<0x41>"])

    @parameterized.parameters(decoders.WordPiece, decoders.BPEDecoder, lambda: None)
    def test_a_tokenizer_whose_bytes_are_unknown_is_refused(self, decoder):
        tokenizer = byte_level()
        tokenizer.decoder = decoder()
        for unknown in (tokenizer, "gpt2"):
            with self.assertRaisesRegex(ValueError, r"tokenizer must.*Vocabulary\(pieces\)"):
                Vocabulary.from_tokenizer(unknown)

    @parameterized.parameters(
        (["a"], (), "pieces must.*encode.*'a' for the id 0"),
        ([], (), "pieces must.*at least one"),
        ([b"a"], [1], "special must be from 0 to 0"),
    )
    def test_bad_input(self, pieces, special, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            Vocabulary(pieces, special=special)

    def test_it_passes_through_a_saved_program(self):
        saved = jax.export.export(jax.jit(lambda v: v))(BYTES).serialize()
        again = jax.export.deserialize(saved).call(BYTES)
        self.assertEqual((again.pieces, again.special), (BYTES.pieces, [256]))


class RegexTest(parameterized.TestCase):
    PIECES = (b"a", b"b", b"ab", b"ab", b"\xc3", b"\xa9", b"\n", b"", b"a")

    @parameterized.parameters(
        "a|ab",
        "a*?b?",
        "(ab)*",
        "^a$|^b+$",
        "(é|a){1,2}",
        "\n?a\n",
        "[aé]b?|b{3}",
        "(?i)AB?",
        r"\Aab",
    )
    def test_it_accepts_every_spelling_of_a_match_and_nothing_else(self, pattern):
        automaton = Automaton.from_regex(
            pattern, Vocabulary(self.PIECES, special=[8]), vocab_size=11, capacity=64
        )
        rows = [row for n in range(5) for row in itertools.product(range(11), repeat=n)]
        expected = [
            max(row, default=0) < 7
            and re.fullmatch(
                pattern, b"".join(self.PIECES[i] for i in row).decode(errors="replace")
            )
            is not None
            for row in rows
        ]
        found = automaton.lookup(np.array([row + (-1,) * (4 - len(row)) for row in rows]))
        np.testing.assert_array_equal(found >= 0, expected)

    @parameterized.parameters(
        (r"(a)\1", {}, "pattern must be well formed, regular"),
        ("(", {}, "pattern must be well formed, regular"),
        ("c", {}, 'spelt by the vocabulary.*"c"'),
        ("a)|(b", {}, "closes nothing"),
        ("", {}, "matches some text"),
        (re.compile("a"), {}, "pattern must be a str"),
        ("a", {"vocab_size": 3}, "vocab_size must be from 9"),
        ("a", {"vocabulary": [b"a"]}, "Vocabulary.from_tokenizer"),
    )
    def test_bad_input(self, pattern, keywords, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            Automaton.from_regex(pattern, **{"vocabulary": Vocabulary(self.PIECES)} | keywords)


class SchemaTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("record", record(name={"type": "string", "maxLength": 3}, ok={"type": "boolean"})),
        ("names", record(**{'a"b': {"const": "é\n"}, "minimum": {"type": ["integer", "null"]}})),
        ("pattern", record(a={"type": "string", "pattern": r"^x|\d\d$", "title": "A"})),
        ("any_character", {"type": "string", "pattern": r"^.{9}[^a]{9}\D\.[\d\]]\x41$"}),
        (
            "formats",
            record(**{f: {"type": "string", "format": f} for f in ("time", "date", "uuid")}),
        ),
        ("addresses", {"anyOf": [{"type": "string", "format": f} for f in ("email", "uri")]}),
        ("anchors", {"type": "string", "pattern": "^a\t?\\$$|^[$^b]{2}$"}),
        ("typed_enum", {"type": "string", "enum": [None, 1, *"abcde"]}),
        ("list", {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 1, "maxItems": 3}),
        ("tuple", {"prefixItems": [{"type": "null"}, {"type": "number"}], "minItems": 2}),
        (
            "references",
            record(a={"$ref": "#/$defs/n"}, b={"anyOf": [{"$ref": "#/$defs/n"}, {"const": 1}]})
            | {"$defs": {"n": record(c={"type": "null"})}},
        ),
    )
    def test_random_outputs_are_valid(self, schema):
        automaton = Automaton.from_json_schema(json.dumps(schema), BYTES, capacity=16384)
        logits = np.zeros((64, len(BYTES)), np.float32)
        result = jaxdecode.generate(
            jax.random.key(0),
            lambda logits, tokens: (logits, logits),
            logits,
            logits,
            max_new_tokens=2000,
            eos_ids=256,
            automaton=automaton,
        )
        ended = np.asarray(result.tokens)[np.asarray(result.finish) == jaxdecode.Finish.EOS]
        self.assertGreater(len(ended), 32)
        texts = {bytes(row[(row >= 0) & (row < 256)].tolist()) for row in ended}
        self.assertGreater(len(texts), 4)
        for text in texts:
            jsonschema.validate(json.loads(text), schema)

    @parameterized.parameters(
        (record(age={"type": "integer", "minimum": 0}), r"schema\['age'\] must.*minimum"),
        (record(next={"$ref": "#"}), "# inside itself"),
        ({"$ref": "#/$defs/lost"}, "does not define"),
        ({"type": "string", "pattern": "(a$)b"}, "inside its pattern"),
        ({"type": "string", "anyOf": [{"type": "null"}]}, "type string beside anyOf"),
        ({"type": "integer", "maxLength": 2}, "type integer beside maxLength"),
        ({"type": "string", "maxLength": 2.0}, "no JSON integer"),
        ({"properties": [1]}, "no JSON object"),
        ({"type": "text"}, "unknown type"),
        ({"type": "object"}, "nest without limit"),
        ({"type": "array", "items": {}}, r"\['items'\].*nest without limit"),
        ({"type": "string", "pattern": "a", "maxLength": 3}, "pattern beside maxLength"),
        ({"properties": {}, "required": ["a"]}, "'a' required"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ({"prefixItems": [{"type": "null"}], "minItems": 2}, "prefixItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ("{'type': 'null'}", "a dict or its JSON text"),
    )
    def test_a_schema_that_it_would_not_enforce_is_refused(self, schema, message):
        with self.assertRaisesRegex(ValueError, message):
            Automaton.from_json_schema(schema, BYTES)
