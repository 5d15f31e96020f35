"""Which tests each tier runs. Most of a test's time is compiling, so the slow ones are rationed.

A test's tier is a marker on its method, class or module. With none, it is `usual`. A marker that
is given names applies only to the `named_parameters` cases that have one of them in their name.
Of the markers that apply to a case, the last one wins:

    @each_implementation
    @pytest.mark.ci("xla", "interpret")
    @pytest.mark.quick("native")
    def test_ties(self, implementation): ...
"""

import inspect
import os

# Each tier also runs those before it.
TIERS = {
    "quick": "depends on the version of JAX, so CI runs it on every version",
    "usual": "runs in `make test`, which covers every op, loop and command",
    "ci": "too slow for `make test`, and checks something that no test there does",
    "full": "another variant of a test that CI runs",
}
TIER = os.getenv("JAXDECODE_TEST_TIER", "usual")


def _markers(item):
    """Those that name a tier, the last one first."""
    return [marker for marker in item.iter_markers() if marker.name in TIERS]


def _is_named(item, name):
    case = item.name.removeprefix(inspect.unwrap(item.function).__name__)
    return f"_{name}_" in f"{case}_"


def tier_of(item):
    for marker in _markers(item):
        if not marker.args or any(_is_named(item, name) for name in marker.args):
            return marker.name
    return "usual"


def runs(item):
    return list(TIERS).index(tier_of(item)) <= list(TIERS).index(TIER)


def unmatched(items):
    """The names in markers that no case has, each with the place of its marker."""
    found = {}
    for item in items:
        for marker in _markers(item):
            for name in marker.args:
                place, matched = found.get((id(marker), name), (item.nodeid, False))
                found[id(marker), name] = place, matched or _is_named(item, name)
    return [f"{name!r} on {place}" for (_, name), (place, matched) in found.items() if not matched]
