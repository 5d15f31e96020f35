"""The manual's code runs, and its reference is current."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
from absl.testing import absltest, parameterized

from tests import api_reference
from tests.util import skip_without_flax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((page.stem, page) for page in PAGES if blocks(page))
    @pytest.mark.ci("distributed", "generation", "serving", "grammars", "rl", "rules")
    def test_page_runs(self, page):
        code = "\n".join(blocks(page))
        if "from flax import" in code:
            skip_without_flax()
        exec(compile(code, page.name, "exec"), {"__name__": __name__})

    @parameterized.named_parameters((name, value) for name, value in api_reference.public())
    def test_docstring_example(self, value):
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), {}, "example", None, 0)
        failed, attempted = doctest.DocTestRunner().run(test)
        self.assertEqual(failed, 0)
        self.assertTrue(attempted or inspect.isclass(value), "every function needs an example")

    def test_reference_is_current(self):
        self.assertTrue(api_reference.PAGE.read_text() == api_reference.page(), "run `make docs`")

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)[)#]", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")


if __name__ == "__main__":
    absltest.main()
