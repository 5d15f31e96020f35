"""Checkpoints, chat templates and images, good and bad."""

import json
import struct
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode.demo.errors import InputError
from tests.demo.util import BOS, IMAGE, LLAMA, WEIGHTS, DemoTestCase, main
from tests.util import load_json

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
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling must be null"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type must be "default"'),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"hidden_act": "gelu"}, 'hidden_act must be "silu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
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

    def test_no_weights_are_fetched_for_a_prompt_that_is_too_long(self):
        with mock.patch("huggingface_hub.snapshot_download", return_value=self.checkpoint()) as get:
            outcome = main("run", self.config([{"prompt": "x" * 100}], model="a/b"))
        self.assert_one_line(outcome, "too long", "100 tokens", "at most 128")
        self.assertNotIn("safetensors", str(get.call_args_list))

    def test_sharded_weights(self):
        folder = self.checkpoint()
        (folder / "model.safetensors").unlink()
        files = {name: f"model-{i % 2}-of-2.safetensors" for i, name in enumerate(WEIGHTS)}
        for file in set(files.values()):
            safetensors.save_file({n: WEIGHTS[n] for n in files if files[n] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        np.testing.assert_equal(load(folder).checkpoint.weights(LLAMA.weight_shapes()), WEIGHTS)

    def test_newer_and_older_settings(self):
        folder = self.checkpoint(eos_token_id=5, rope_parameters={"rope_theta": 77})
        checkpoint = load(folder).checkpoint
        self.assertEqual((checkpoint.eos_ids, checkpoint.llama.rope_theta), ((5,), 77))
        (folder / "generation_config.json").write_text('{"eos_token_id": [6, 7]}')
        self.assertEqual(load(folder).checkpoint.eos_ids, (6, 7))

    def test_chat_template(self):
        folder = self.checkpoint()
        self.assertEqual(load(folder).encode("{{ 1 }}", [], chat=True), [BOS, *b"{{ 1 }}>"])
        (folder / "chat_template.jinja").write_text("[{{ messages[0].role }}]")
        self.assertEqual(load(folder).encode("x", [], chat=True), list(b"[user]"))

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

    @parameterized.parameters((case,) for case in load_json("tiling.json")["cases"])
    def test_tiles_equal_transformers(self, case):
        shape = (case["height"], case["width"], 3)
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        text, tiles = images.Tiler(64, 16, 4, case["split"], (0.5,) * 3, (0.5,) * 3).cut(noise)
        probes = np.stack(tiles)[:, [0, 5], [15, 9]].swapaxes(1, 2).reshape(len(tiles), -1)
        np.testing.assert_allclose(probes * 127.5 + 127.5, case["probes"], atol=0.01)
        self.assertEqual(text.count("<row_"), case["rows"] * case["cols"])
        self.assertEqual(text.count("_col_1>"), case["rows"])

    def test_prompt_of_two_images(self):
        model = load(self.checkpoint(vision=True))
        Image.new("RGB", (40, 10)).save(path := self.folder / "a.png")
        texts, tiles = model.cut_images([path, path])
        boundary, overview, first, second = range(IMAGE + 1, IMAGE + 5)
        tile = [IMAGE] * 4
        image = [boundary, first, *tile, boundary, second, *tile, *b"\n\n"]
        image += [boundary, overview, *tile, boundary]
        self.assertLen(tiles, 6)
        self.assertEqual(model.encode("x", texts, chat=False), [*image, *image, *b"x"])
        self.assertEqual(model.encode("x", texts, chat=True), [*image, *image, *b"x>"])
