"""The manual's shell commands and configs run: here, or else in one of CI's scripts."""

import contextlib
import io
import itertools
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from jaxdecode.bench import serving
from jaxdecode.cli import bench, check, prompt
from jaxdecode.demo import config
from jaxdecode.demo.errors import InputError
from tests import manual
from tests.demo.util import DemoTestCase, main, write_checkpoint

# Only their arguments are checked.
NEED_A_GPU = [
    ".ci/first-run results",
    "python -m jaxdecode check",
    "compute-sanitizer --target-processes all python -m jaxdecode check --width 50257",
    "python -m jaxdecode bench --peers",
]


def commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [line for line in (re.sub(r"(^|\s)#.*", "", x).strip() for x in lines) if line]


def is_ours(command):
    return command.startswith("jaxdecode ")


PLAIN = [c for block in manual.blocks("sh") if not block.output for c in commands(block.code)]
WITH_OUTPUT = [(block.place, block) for block in manual.blocks("sh") if block.output]


class ScriptsTest(parameterized.TestCase):
    def test_ci_runs_the_commands_that_install_and_build(self):
        scripts = [(manual.ROOT / ".ci" / name).read_text() for name in ("run", "installs")]
        in_ci = commands("\n".join(scripts))
        made = {word for line in in_ci if line.startswith("make ") for word in line.split()}
        for command in set(PLAIN) - set(NEED_A_GPU):
            if command.startswith("make "):  # CI chooses the environment and the tier.
                self.assertIn(command.split()[1], made)
            elif not is_ours(command):
                self.assertIn(command, in_ci)

    def test_the_commands_for_a_gpu_are_well_formed(self):
        self.assertContainsSubset(NEED_A_GPU, PLAIN)
        self.assertTrue((manual.ROOT / NEED_A_GPU[0].split()[0]).exists())
        for command in NEED_A_GPU[1:]:
            with mock.patch.object(check, "run") as a, mock.patch.object(bench, "run") as b:
                main(*command.partition("jaxdecode ")[2].split())
            self.assertEqual(a.call_count + b.call_count, 1, command)


@pytest.mark.ci
class SmallScaleTest(DemoTestCase):
    """In a folder where the models' names are tiny checkpoints, and with benchmarks cut short."""

    def setUp(self):
        super().setUp()
        self.enterContext(contextlib.chdir(self.folder))
        for name in (prompt.TEXT_MODEL, prompt.VISION_MODEL, "path/to/checkpoint"):
            Path(name).mkdir(parents=True)
            vision = name == prompt.VISION_MODEL
            write_checkpoint(Path(name), vision=vision, max_position_embeddings=1024)
        Path("configs").symlink_to(manual.ROOT / "configs")
        Path("question.txt").write_text("Why?\n")
        self.config([{"prompt": "Why?"}], prompt.TEXT_MODEL).rename("my-requests.toml")

    def shorten_benchmarks(self):
        def first_case(suite):
            return lambda setup: itertools.islice(suite(setup), 1)

        def small_workload(workload, rounds, note, measure=serving.measure):
            """The same for every config that the command has read, so that it compiles once."""
            self.assertNotEmpty(workload.requests)
            small = config.read_toml(Path("my-requests.toml"))
            return measure(config.parse_config(small, Path()), 1, note)

        suites = {name: first_case(suite) for name, suite in bench.SUITES.items()}
        self.enterContext(mock.patch.dict(bench.SUITES, suites))
        self.enterContext(mock.patch.object(serving, "measure", small_workload))

    @parameterized.parameters(sorted(set(filter(is_ours, PLAIN))))
    def test_command(self, command):
        command, _, file = command.partition(" < ")
        argv = shlex.split(command)[1:]
        if file:
            stdin = io.TextIOWrapper(io.BytesIO(Path(file).read_bytes()))
            self.enterContext(mock.patch("sys.stdin", stdin))
        if argv[0] == "bench":
            self.shorten_benchmarks()
            argv += [] if "--serving" in argv else ["--quick", "--vocab", "2048", "--batch", "1"]
        outcome = main(*argv)
        self.assertEqual(outcome.status, 0, outcome.stderr)
        self.assertNotEmpty(outcome.stdout)

    @parameterized.parameters(block.code for block in manual.blocks("toml"))
    def test_config(self, text):
        Path("config.toml").write_text(text)
        outcome = main("run", "config.toml", "--json")
        self.assertEqual(outcome.status, 0, outcome.stderr)
        self.assertLen(outcome.results, text.count("[["))


@pytest.mark.model
@pytest.mark.ci
class RealModelTest(parameterized.TestCase):
    @parameterized.named_parameters(WITH_OUTPUT)
    def test_it_prints_what_the_page_shows(self, block):
        try:
            pytest.importorskip("jaxdecode.demo.models.checkpoint").Checkpoint(prompt.TEXT_MODEL)
        except InputError as error:  # No network, and not in the cache.
            pytest.skip(str(error))
        [command] = commands(block.code)
        self.assertTrue(is_ours(command))
        outcome = main(*shlex.split(command)[1:])
        self.assertEqual(outcome.status, 0, outcome.stderr)
        self.assertIn(block.output, outcome.stdout)


if __name__ == "__main__":
    absltest.main()
