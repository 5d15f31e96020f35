"""Checkpoints, chat templates and images, good and bad."""

import contextlib
import functools
import http.server
import json
import struct
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode.demo.errors import InputError
from tests.demo.util import BOS, IMAGE, WEIGHTS, DemoTestCase, main

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
safetensors = pytest.importorskip("safetensors.numpy")
images = pytest.importorskip("jaxdecode.demo.models.images")
pretrained = pytest.importorskip("jaxdecode.demo.models.pretrained")


def load(folder, split_images=None):
    return pretrained.Pretrained(folder, split_images=split_images)


class CheckpointTest(DemoTestCase):
    def run_tiny(self, **top):
        return main("run", self.config([{"prompt": "x"}], **top))

    @parameterized.parameters(
        ({"model_type": "gpt2"}, "the architecture 'gpt2' is unsupported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 'must be "default" or "llama3"'),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window must be false"),
        ({"sliding_window": 8}, "sliding_window must be null"),
        ({"attention_chunk_size": 8}, "attention_chunk_size must be null"),
        ({"is_causal": False}, "is_causal must be true"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types must be all"),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"hidden_act": "gelu"}, 'hidden_act must be "silu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"model_type": "qwen3", "num_hidden_layers": 10**9}, "an integer from 1 to 1024"),
        ({"num_labels": 10**9}, "num_labels must be an integer"),
        ({"vocab_size": 2 * 10**9}, "vocab_size must be an integer from 1 to 4194304"),
        ({"vocab_size": 10**200}, "integers may have 100 digits"),
        ({"vocab_size": 2**22, "hidden_size": 2**22}, "GB in float32, and this machine has"),
    )
    def test_unsupported(self, changes, message):
        self.checkpoint(**changes)
        self.assert_one_line(self.run_tiny(), message)

    @parameterized.product(
        name=["config.json", "tokenizer.json", "model.safetensors"], cut=[True, False]
    )
    def test_missing_or_truncated_file(self, name, cut):
        path = self.checkpoint() / name
        if cut:
            path.write_bytes(path.read_bytes()[:-20])
        else:
            path.unlink()
        outcome = self.run_tiny()
        self.assertEqual(outcome.status, 2)
        self.assertIn(name, outcome.stderr.splitlines()[-1])

    @parameterized.product(
        name=["config.json", "generation_config.json", "tokenizer_config.json"],
        value=["[" * 2000 + "]" * 2000, "9" * 5000, "1, "],
    )
    def test_absurd_json(self, name, value):
        path = self.checkpoint(files={"generation_config.json": {"top_k": 1}}) / name
        path.write_text(path.read_text().replace("{", f'{{"x": {value}, ', 1))
        self.assert_one_line(self.run_tiny(), "tokenizer" if "tokenizer" in name else name)

    def test_a_checkpoint_s_own_code_never_runs(self):
        names = ("AutoConfig", "AutoTokenizer", "AutoProcessor", "AutoImageProcessor")
        auto_map = dict.fromkeys(names, "own.Own") | {"AutoTokenizer": ["own.Own"] * 2}
        settings = {"auto_map": auto_map, "tokenizer_class": "Own"}
        for vision in (False, True):
            files = {"tokenizer_config.json": settings}
            folder = self.checkpoint(vision=vision, auto_map=auto_map, files=files)
            (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Own: pass")
            with mock.patch("builtins.input", return_value="y"), contextlib.suppress(InputError):
                load(folder)
            self.assertFalse((folder / "ran").exists())

    def test_a_tokenizer_that_raises(self):
        import tokenizers

        only_a = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="absent"))
        only_a.save(str(self.checkpoint() / "tokenizer.json"))
        self.assert_one_line(self.run_tiny(), "the tokenizer of", "failed")

    def test_weights_that_disagree_with_the_config(self):
        self.checkpoint(intermediate_size=50)
        self.assertIn("gate_proj.weight is F32[48, 32], but", self.run_tiny().stderr)
        self.checkpoint(num_hidden_layers=3)
        self.assertIn("model.layers.2.", self.run_tiny().stderr)

    def test_failed_download(self):
        with mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("down\nmore")):
            self.assert_one_line(
                self.run_tiny(model="a/b"), "cannot download the model 'a/b'", "down"
            )

    @parameterized.product(status=[401, 403, 404, 500], code=["", "GatedRepo", "RepoNotFound"])
    def test_the_hub_refuses(self, status, code):
        """The hub's client has several ways to report it, so the real one reads these replies."""

        class Hub(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.end_headers()

            def log_message(self, *args):
                pass

        import huggingface_hub

        server = self.enterContext(http.server.HTTPServer(("127.0.0.1", 0), Hub))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(server.shutdown)
        download = functools.partial(
            huggingface_hub.snapshot_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=self.folder,
            token=False,
        )
        with (
            mock.patch("huggingface_hub.snapshot_download", download),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False),
        ):
            outcome = self.run_tiny(model="a/b")
        advice = ["and the network"] if status == 500 else ["gated", "hf auth login", "HF_TOKEN"]
        self.assert_one_line(outcome, "'a/b'", *advice)

    @parameterized.parameters(
        ("config.json", '"image_size": 16', "image_size must be an integer from 1 to 4096"),
        ("config.json", '"hidden_size": 16', "hidden_size must be an integer"),
        ("preprocessor_config.json", '"longest_edge": 16', "max_image_size must be the vision"),
    )
    def test_absurd_vision_tower(self, name, entry, message):
        path = self.checkpoint(vision=True) / name
        path.write_text(path.read_text().replace(entry, entry + "00000000"))
        self.assert_one_line(self.run_tiny(), message)

    def test_a_stored_copy_of_a_tied_head_is_not_loaded(self):
        weights = WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"].copy()}
        folder = self.checkpoint(weights=weights, tie_word_embeddings=True)
        self.assertNotIn("lm_head.weight", load(folder).checkpoint.language_weights())

    def test_loading_holds_few_tensors_at_once(self):
        checkpoint = load(self.checkpoint()).checkpoint
        weights, read, alive = checkpoint.language_weights(), [], []

        class Watched(dict):
            def __getitem__(self, name):
                alive.append(sum(ref() is not None for ref in read))
                read.append(weakref.ref(tensor := weights[name]))
                return tensor

        checkpoint.llama.params(Watched.fromkeys(weights), "float16")
        self.assertLen(read, len(WEIGHTS))
        self.assertLess(max(alive), len(WEIGHTS) / 2)  # JAX lets go of its inputs a little late.

    def test_qwen_s_tokenizer(self):
        import tokenizers

        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocab = {name: i for i, name in enumerate([*alphabet, "Ġa"])}
        folder = self.checkpoint(model_type="qwen2")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("Ġ", "a")]))
        tokenizer.save(str(folder / "tokenizer.json"))
        model, ids = load(folder), [vocab[name] for name in ("b", "Ġa", "Ã", "©")]
        self.assertEqual(model.encode("b ae\u0301", chat=False)[0], ids)  # In NFC.
        self.assertEqual(model.decode([*ids, 300]), "b aé")

    def test_no_weights_are_fetched_for_a_prompt_that_is_too_long(self):
        with mock.patch("huggingface_hub.snapshot_download", return_value=self.checkpoint()) as get:
            outcome = main("run", self.config([{"prompt": "x" * 100}], model="a/b"))
        self.assert_one_line(outcome, "too long", "100 tokens", "at most 128")
        self.assertNotIn("safetensors", str(get.call_args_list))

    def test_shards_are_fetched_by_name_and_a_missing_one_is_named(self):
        folder = self.checkpoint()
        (folder / "model.safetensors").unlink()
        files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
        for file in set(files.values()):
            safetensors.save_file({n: WEIGHTS[n] for n in files if files[n] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        with mock.patch("huggingface_hub.snapshot_download", return_value=folder) as get:
            np.testing.assert_equal(dict(load("a/b").checkpoint.language_weights()), WEIGHTS)
        self.assertCountEqual(get.call_args.kwargs["allow_patterns"], set(files.values()))
        (folder / "part-1.safetensors").unlink()
        self.assert_one_line(self.run_tiny(), "has no part-1.safetensors")

    def test_newer_and_older_settings(self):
        folder = self.checkpoint(eos_token_id=5, rope_parameters={"rope_theta": 77})
        checkpoint = load(folder).checkpoint
        self.assertEqual((checkpoint.eos_ids, checkpoint.llama.rope_theta), ((5,), 77))
        settings = '{"eos_token_id": [6, 7], "num_return_sequences": 3}'  # transformers refuses it.
        (folder / "generation_config.json").write_text(settings, "utf-8-sig")
        self.assertEqual(load(folder).checkpoint.eos_ids, (6, 7))

    def test_a_bos_that_only_the_map_of_special_tokens_names(self):
        files = {
            "tokenizer_config.json": {"chat_template": "{{ bos_token }}{{ messages[0].content }}"},
            "special_tokens_map.json": {"bos_token": "<s>"},
        }
        self.assertEqual(load(self.checkpoint(files=files)).encode("x", chat=True)[0], [BOS, *b"x"])

    @parameterized.parameters((True, [1, 6]), (False, [1, 4]))
    def test_llama_2_puts_a_space_after_a_special_token_only_if_legacy(self, legacy, ids):
        import tokenizers

        vocab = {name: i for i, name in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")]))
        tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": "<s>a"}
        folder = self.checkpoint(files={"tokenizer_config.json": settings})
        tokenizer.save(str(folder / "tokenizer.json"))
        self.assertEqual(load(folder).encode("", chat=True)[0], ids)

    def test_chat_template(self):
        folder = self.checkpoint()
        self.assertEqual(load(folder).encode("{{ 1 }}", chat=True)[0], [BOS, *b"{{ 1 }}>"])
        (folder / "chat_template.jinja").write_text("{{ messages | map(attribute='role') | join }}")
        self.assertEqual(load(folder).encode("x", chat=True)[0], list(b"user"))
        self.assertEqual(load(folder).encode("x", chat=True, system="")[0], list(b"systemuser"))

    @parameterized.parameters(
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ messages[0].content | tojson(ensure_ascii=False) }}", '"é<"'),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
        ("{% if tools is not none %}tools{% endif %}.", "."),
    )
    def test_chat_templates_give_the_prompt_of_transformers(self, template, text):
        folder = self.checkpoint(files={"tokenizer_config.json": {"chat_template": template}})
        self.assertEqual(load(folder).encode("é<", chat=True)[0], list(text.encode()))

    @parameterized.parameters(
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no system turn') }}", "no system turn"),
        ("{% if %}", "failed"),
        ("", "has no chat template"),
    )
    def test_bad_chat_template(self, template, message):
        folder = self.checkpoint()
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        self.assert_one_line(main("run", self.config([{"prompt": "x", "chat": True}])), message)


class ImageTest(DemoTestCase):
    def read(self, image, name="a.png", **options):
        image.save(self.folder / name, **options)
        return np.asarray(images.read_image(self.folder / name))

    @parameterized.product(orientation=list(range(1, 9)), name=("a.png", "a.tiff"))
    def test_every_orientation(self, orientation, name):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
        pixels = self.read(image, name, exif=exif)
        with Image.open(self.folder / name) as file:
            np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(file))

    def test_a_malformed_tag_beside_the_orientation(self):
        tags = struct.pack("<HHI4sHHI4s", 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72")
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
        self.assertEqual(self.read(Image.new("RGB", (8, 4)), "a.jpg", exif=exif).shape, (8, 4, 3))

    def test_jpeg_is_turned_upright(self):
        image = Image.new("RGB", (32, 16), "black")
        image.paste("white", (0, 0, 16, 16))
        exif = Image.Exif()
        exif[0x0112] = 6  # Orientation: turn a quarter clockwise.
        pixels = self.read(image, "a.jpg", exif=exif)
        self.assertEqual(pixels.shape, (32, 16, 3))
        np.testing.assert_allclose(pixels[[4, 28], 8, 0], [255, 0], atol=2)

    @parameterized.parameters(
        ("RGBA", (0, 0, 0, 0), [255, 255, 255]),
        ("RGBA", (255, 0, 0, 51), [255, 204, 204]),
        ("LA", (0, 0), [255, 255, 255]),
        ("L", 90, [90, 90, 90]),
        ("1", 1, [255, 255, 255]),
        ("I;16", 90 * 257, [90, 90, 90]),
    )
    def test_png_modes(self, mode, colour, expected):
        self.assertEqual(self.read(Image.new(mode, (2, 2), colour))[0, 0].tolist(), expected)

    def test_palette_with_a_transparent_entry(self):
        image = Image.new("P", (2, 1))
        image.putpalette([0, 0, 0, 10, 20, 30])
        image.putpixel((1, 0), 1)
        self.assertEqual(self.read(image, transparency=0).tolist(), [[[255] * 3, [10, 20, 30]]])

    def test_unreadable(self):
        path = self.folder / "a.png"
        Image.effect_noise((64, 64), 50).save(path)
        for data in (path.read_bytes()[:200], b"text", b""):
            path.write_bytes(data)
            with self.assertRaisesRegex(InputError, r"cannot read the image .*a\.png"):
                images.read_image(path)

    def test_prompt_of_two_images(self):
        model = load(self.checkpoint(vision=True))
        Image.new("RGB", (40, 10)).save(path := self.folder / "a.png")
        ids, tiles = model.encode("x", [path, path], chat=False)
        boundary, overview, first, second = range(IMAGE + 1, IMAGE + 5)
        tile = [IMAGE] * 4
        image = [boundary, first, *tile, boundary, second, *tile, *b"\n\n"]
        image += [boundary, overview, *tile, boundary]
        self.assertLen(tiles, 6)
        np.testing.assert_array_equal(tiles, model.cut_images([path, path]))
        self.assertEqual(ids, [*image, *image, *b"x"])
        self.assertEqual(model.encode("x", [path, path], chat=True)[0], [*image, *image, *b"x>"])
