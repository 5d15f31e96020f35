"""What is public, and what is shipped."""

import inspect
import tomllib
from pathlib import Path

import pytest
from absl.testing import absltest

from tests import api_reference
from tests.util import DATA

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]


class ApiTest(absltest.TestCase):
    def test_names_and_signatures(self):
        """Programs depend on these lines. Add to them; never change or remove what is there."""
        lines = []
        for name, value in api_reference.public():
            methods = api_reference.methods(value) if inspect.isclass(value) else []
            lines.append(api_reference.signature(name, value))
            lines += [api_reference.signature(f"{name}.{n}", method) for n, method in methods]
        self.assertEqual(lines, (DATA / "public_api.txt").read_text().splitlines())

    def test_every_folder_has_a_layer_and_is_shipped(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
        setuptools = project["setuptools"]
        folders = [
            ".".join(path.parent.relative_to(ROOT).parts)
            for top in ("jaxdecode", "pallas_kernels")
            for path in (ROOT / top).rglob("__init__.py")
        ]
        self.assertCountEqual(setuptools["packages"], [*folders, *setuptools["package-dir"]])
        layers = " ".join(project["importlinter"]["contracts"][0]["layers"]).split()
        self.assertContainsSubset([name for name in folders if name.count(".") == 1], layers)


if __name__ == "__main__":
    absltest.main()
