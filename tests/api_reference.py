"""Writes docs/api.md from the docstrings. Run it with `make docs`."""

import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path

import jaxdecode
import jaxdecode.paddle

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `make docs`. -->

Every name here is an attribute of `jaxdecode`. [Semantics](semantics.md) has the rules that they
share.

| Term | Means |
| --- | --- |
| `...` | Any number of leading batch axes |
| V, B, D | The sizes of the vocabulary, the batch and a hidden state |
| Row | One entry of the batch, such as the logits of one request |
| Per row | A scalar for all rows, or an array that broadcasts to the batch axes |
| Static | A Python value that is compiled in. Each new value compiles again |
| Filters | Top-k, top-p and min-p |
| Logprob | The natural logarithm of a token's probability |
| Bad logits | A row that holds NaN or +inf, or has no finite value |
"""


def public():
    """Every public name and its object."""
    for module in (jaxdecode, jaxdecode.rules, jaxdecode.paddle):
        prefix = module.__name__.removeprefix("jaxdecode").lstrip(".")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                yield f"{prefix}.{name}".lstrip("."), value


def methods(cls):
    members = ((n, m.__func__ if type(m) is staticmethod else m) for n, m in vars(cls).items())
    return [
        (n, m) for n, m in members if inspect.isfunction(m) and not n.startswith(("_", "tree_"))
    ]


def signature(name, value):
    """How it is called, or for a result type its fields, without annotations."""
    if isinstance(value, enum.EnumType):
        return f"{name}({', '.join(f'{member.name}={member.value}' for member in value)})"
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()
    ]
    if dataclasses.is_dataclass(value):
        parameters = [p for p in parameters if not p.name.startswith("_")]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def markdown(docstring):
    text, *sections = re.split(r"^(\w+):\n(?=  )", docstring, flags=re.MULTILINE)
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title in ("Args", "Attributes"):
            parts.append(re.sub(r"^(\S[^:\n]*): ", r"- `\1`: ", body, flags=re.MULTILINE))
        elif title == "Raises":
            parts.append("**Raises:**\n\n" + re.sub(r"^(?=\S)", "- ", body, flags=re.MULTILINE))
        else:
            parts.append(f"**{title}:** {body}")
    return "\n\n".join(parts)


def heading(name):
    """`Score` would get the anchor of `score`."""
    clashes = name[0].isupper() and name.lower() in jaxdecode.__all__
    return f"`{name}` (class)" if clashes else f"`{name}`"


def link(name):
    anchor = re.sub(r"[^\w ]", "", heading(name)).lower().replace(" ", "-")
    return f"[`{name.rpartition('.')[2]}`](#{anchor})"


def linked(text):
    """Makes a link of the name in "as in `sample`"."""
    pattern = rf"([Aa]s\s+(?:in|for)\s+)`({'|'.join(jaxdecode.__all__)})`"
    return re.sub(pattern, lambda match: match[1] + link(match[2]), text)


def contents():
    groups = {}
    for name, _ in public():
        module = name.rpartition(".")[0]
        kind = f"In `{module}`" if module else "Classes" if name[0].isupper() else "Functions"
        groups.setdefault(kind, []).append(link(name))
    return [
        textwrap.fill(f"**{kind}:** {', '.join(links)}", 100, break_on_hyphens=False) + "\n"
        for kind, links in groups.items()
    ]


def entry(level, name, value):
    call = textwrap.fill(signature(name, value), 96, subsequent_indent="    ")
    text = linked(markdown(inspect.getdoc(value)))
    return f"{'#' * level} {heading(name)}\n\n```text\n{call}\n```\n\n{text}\n"


def page():
    parts = [INTRODUCTION, *contents()]
    for name, value in public():
        parts.append(entry(2, name, value))
        if inspect.isclass(value):
            parts += [
                f"### `{name}.{n}`\n\nA property. {inspect.getdoc(member)}\n"
                for n, member in vars(value).items()
                if isinstance(member, property) and not n.startswith("_")
            ]
            # A ready-made rule's method would only repeat the docstring that it inherits.
            parts += [entry(3, f"{name}.{n}", m) for n, m in methods(value) if m.__doc__]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
