"""Gives MkDocs the files outside docs/ that the manual links to, and points the links at them."""

import ast
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# From where a link leads in the repository, to where it leads in the site.
LINKS = {
    r"\]\((?:\.\./|docs/)": "](",
    r"\]\(examples\)": "](examples/index.md)",
    r"\]\((examples/\w+)\.py\)": r"](\1.md)",
    r"\]\(LICENSE\)": "](LICENSE.md)",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {path.name: path.read_text("utf-8") for path in ROOT.glob("*.md")}
    pages["LICENSE.md"] = _listing("Licence", "text", (ROOT / "LICENSE").read_text("utf-8"))
    index = ["# Examples\n", "| In `examples/` | Shows |", "| --- | --- |"]
    for path in sorted(ROOT.glob("examples/*.py")):
        source = path.read_text("utf-8")
        summary = ast.get_docstring(ast.parse(source)).partition("\n")[0]
        index.append(f"| [`{path.name}`]({path.stem}.md) | {summary} |")
        pages[f"examples/{path.stem}.md"] = _listing(f"examples/{path.name}", "python", source)
    pages["examples/index.md"] = "\n".join(index)
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for pattern, replacement in LINKS.items():
        markdown = re.sub(pattern, replacement, markdown)
    return markdown


def _listing(title: str, language: str, text: str) -> str:
    """A file as a page, which a search ranks below the guides."""
    return f"---\nsearch: {{ boost: 0.1 }}\n---\n# {title}\n\n````{language}\n{text}````\n"
