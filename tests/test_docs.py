"""The manual's Python runs and prints what it shows, and its reference is current."""

import contextlib
import doctest
import inspect
import io
import re

import pytest
from absl.testing import absltest, parameterized

from tests import api_reference, manual, test_engines
from tests.util import skip_without_flax

TUTORIAL = manual.ROOT / "docs" / "tutorial.md"
PROGRAMS = [page for page in manual.PAGES if manual.blocks("python", page) and page != TUTORIAL]


class DocsTest(parameterized.TestCase):
    def run_page(self, page):
        """A page's blocks are one program."""
        names = {"__name__": __name__}
        for block in manual.blocks("python", page):
            if "from flax import" in block.code:
                skip_without_flax()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                block.run(names)
            if block.output is not None:
                self.assertMultiLineEqual(printed.getvalue(), block.output, block.place)

    @parameterized.named_parameters((page.stem, page) for page in PROGRAMS)
    @pytest.mark.ci
    @pytest.mark.usual("README", "BUILD", "engines", "sampling", "distillation")
    def test_page_runs(self, page):
        self.run_page(page)

    @pytest.mark.model
    @pytest.mark.ci
    def test_tutorial(self):
        hub = pytest.importorskip("huggingface_hub")
        try:
            self.run_page(TUTORIAL)
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))

    @parameterized.named_parameters((name, value) for name, value in api_reference.public())
    def test_docstring_example(self, value):
        methods = dict(api_reference.methods(value)).values() if inspect.isclass(value) else ()
        text = "\n\n".join(map(inspect.getdoc, (value, *methods)))
        test = doctest.DocTestParser().get_doctest(text, {}, "example", None, 0)
        failed, attempted = doctest.DocTestRunner().run(test)
        self.assertEqual(failed, 0)
        self.assertTrue(attempted or inspect.isclass(value), "every function needs an example")

    def test_reference_is_current(self):
        self.assertTrue(api_reference.PAGE.read_text() == api_reference.page(), "run `make docs`")

    def test_every_block_has_a_test_that_runs_it(self):
        def is_run(block):
            if block.language in ("python", "sh", "toml"):  # Above, and in test_docs_commands.py.
                return True
            if block.language == "py":
                return block.page == test_engines.PAGE and block.section in engines
            if block.page == api_reference.PAGE:  # Signatures, and the docstrings' examples.
                return block.language in ("text", "pycon")
            return (block.page.name, block.language) == ("architecture.md", "text")  # A picture.

        engines = [case.SECTION for case in test_engines.cases()]
        self.assertEmpty([block.place for block in manual.BLOCKS if not is_run(block)])

    def test_links_lead_somewhere(self):
        for page in manual.PAGES:
            for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)[)#]", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")


if __name__ == "__main__":
    absltest.main()
