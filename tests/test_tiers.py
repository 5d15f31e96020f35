"""A tier's marker does what it says."""

import ast
from pathlib import Path

import pytest
from absl.testing import absltest, parameterized

from tests import tiers


@pytest.mark.ci
class MarkerTest(parameterized.TestCase):
    @pytest.fixture(autouse=True)
    def item_of_the_test(self, request):
        self.item = request.node

    @parameterized.named_parameters(
        ("xla", "usual"), ("wide_xla", "quick"), ("wider_xla", "usual"), ("native", "ci")
    )
    @pytest.mark.usual("xla")
    @pytest.mark.quick("wide")
    def test_the_last_marker_that_names_the_case_wins_also_on_xla(self, tier):
        self.assertEqual(tiers.tier_of(self.item), tier)


class PlacementTest(absltest.TestCase):
    def test_no_marker_stands_above_the_cases(self):
        """absl replaces the decorated object with its cases, and a marker on it would be lost."""
        for path in Path(__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.FunctionDef):
                    own = [x for x in map(ast.unparse, node.decorator_list) if "skip" not in x]
                    marks = [decorator.startswith("pytest.mark") for decorator in own]
                    self.assertEqual(marks, sorted(marks), f"{path}: put {node.name}'s marks last")
