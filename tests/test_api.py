"""What is public, and which way imports run."""

import ast
import inspect
import tomllib
from pathlib import Path

from absl.testing import absltest

from tests import api_reference
from tests.util import DATA

ROOT = Path(__file__).parents[1]
PUBLIC = "jaxdecode"
# A part may import itself and the layers below it.
LAYERS = [
    ["jaxdecode.cli"],
    ["jaxdecode.bench"],
    ["jaxdecode.demo"],
    ["jaxdecode.loops", "jaxdecode.paddle"],
    ["jaxdecode.ops"],
    ["jaxdecode.xla"],
    ["jaxdecode.core"],
    ["jaxdecode.native"],
    ["jaxdecode.sampling"],  # The kernels themselves are loaded by name, when they run.
]
ALLOWED = {
    part: [below for lower in LAYERS[depth + 1 :] for below in lower]
    for depth, layer in enumerate(LAYERS)
    for part in layer
}
ALLOWED["jaxdecode.cli"].append(PUBLIC)
# The demo and the benchmark show what a user can do, but for reading the list of settings.
USER = [PUBLIC, "jaxdecode.core.settings", "jaxdecode.sampling.fields"]
ALLOWED |= {"jaxdecode.demo": USER, "jaxdecode.bench": [*USER, "jaxdecode.demo"]}
ALLOWED |= {"pallas_kernels": [], "tests.oracles": []}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(module, package):
    if package == PUBLIC:
        return module in ("jaxdecode", "jaxdecode.paddle") or any(
            module == f"jaxdecode.{name}" for name, _ in api_reference.public()
        )
    return f"{module}.".startswith(f"{package}.")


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
        setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
        folders = [
            ".".join(path.parent.relative_to(ROOT).parts)
            for top in ("jaxdecode", "pallas_kernels")
            for path in (ROOT / top).rglob("__init__.py")
        ]
        self.assertCountEqual(setuptools["packages"], [*folders, *setuptools["package-dir"]])
        self.assertContainsSubset([name for name in folders if name.count(".") == 1], ALLOWED)

    def test_imports_run_one_way(self):
        for part, allowed in ALLOWED.items():
            base = ROOT.joinpath(*part.split("."))
            paths = list(base.rglob("*.py"))
            self.assertNotEmpty(paths)
            for path in paths:
                for module in imports(path):
                    if module.split(".")[0] in ("jaxdecode", "pallas_kernels"):
                        fine = any(within(module, package) for package in (part, *allowed))
                        self.assertTrue(fine, f"{path.name} in {part} imports {module}")
                    self.assertFalse(within(module, "jax._src"), f"{path.name}: private JAX")
                    if part == "tests.oracles":
                        self.assertFalse(within(module, "jax"), f"{path.name} imports JAX")


if __name__ == "__main__":
    absltest.main()
