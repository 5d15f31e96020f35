"""Writes the constraints' keywords into the signatures and docstrings that users read."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxdecode.rules.keywords.registry import KEYWORDS, REQUEST_DEFAULTS, SIZES

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

_PLACE = re.compile(r"^( *)\*\*constraints\n", re.MULTILINE)  # Its line in a docstring.


def takes_constraints(loop: F) -> F:
    """For a loop that takes them in `**keywords`, or in `**sampling` beside the settings."""
    _add_keywords(loop, {name: keyword.default for name, keyword in KEYWORDS.items()})
    shapes = {name: ", ".join(["B", *keyword.axes.split()]) for name, keyword in KEYWORDS.items()}
    _document(loop, {name: f"[{shapes[name]}]. {k.doc}" for name, k in KEYWORDS.items()})
    return loop


def takes_sizes(init: F) -> F:
    """For `Batcher.__init__`."""
    _add_keywords(init, {name: size.default for name, size in SIZES.items()})
    return init


def documents_sizes(batcher: C) -> C:
    _document(batcher, {name: size.doc for name, size in SIZES.items()})
    return batcher


def with_constraint_fields(request: C) -> C:
    """For `Request`, before it becomes a dataclass. It spells out a field that has its own form."""
    own = inspect.get_annotations(request)
    added = [name for name in REQUEST_DEFAULTS if name not in own]
    request.__annotations__ = own | dict.fromkeys(added, Any)
    for name in added:
        setattr(request, name, REQUEST_DEFAULTS[name])
    _document(request, {name: KEYWORDS[name].doc for name in added})
    return request


def _add_keywords(function: Any, defaults: Mapping[str, object]) -> None:
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    added = [inspect.Parameter(name, rest.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
    settings = [rest] if rest.name == "sampling" else []
    function.__signature__ = signature.replace(parameters=[*own, *added, *settings])


def _document(owner: Any, docs: Mapping[str, str]) -> None:
    def entries(place: re.Match[str]) -> str:
        wrapper = textwrap.TextWrapper(100, place[1], subsequent_indent=place[1] + "    ")
        lines = (wrapper.fill(f"{name}: {doc}") for name, doc in docs.items())
        return "".join(f"{line}\n" for line in lines)

    owner.__doc__ = owner.__doc__ and _PLACE.sub(entries, owner.__doc__)
