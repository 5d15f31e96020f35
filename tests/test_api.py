"""What is public, and which way imports run."""

import ast
import inspect
from pathlib import Path

from absl.testing import absltest

from tests import api_reference
from tests.util import DATA

ROOT = Path(__file__).parents[1]
PUBLIC = "jaxdecode"
# What each part may import from this project, besides itself.
ALLOWED = {
    "pallas_kernels.portable": (),
    "pallas_kernels": (),
    "jaxdecode.ops": ("pallas_kernels.portable",),  # Kernels are loaded by name, when they run.
    "jaxdecode.loops": ("jaxdecode.ops",),
    "jaxdecode.paddle": ("jaxdecode.ops",),
    "jaxdecode.demo": (PUBLIC,),
    "jaxdecode.bench": (PUBLIC,),
    "jaxdecode.cli.check": (PUBLIC,),
    "tests.oracles": (),
}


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

    def test_imports_run_one_way(self):
        for part, allowed in ALLOWED.items():
            base = ROOT.joinpath(*part.split("."))
            paths = list(base.glob("*.py")) or [base.with_suffix(".py")]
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
