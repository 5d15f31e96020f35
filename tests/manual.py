"""The manual's pages and their fenced blocks."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    page: Path
    line: int  # Of its opening fence, from 1.
    section: str  # The second-level heading above it.
    language: str
    code: str
    output: str | None = None  # The `text` block that directly follows it.

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"

    def run(self, names):
        """Runs it as Python. A traceback then gives the page's own line."""
        exec(compile("\n" * self.line + self.code, self.page, "exec"), names)


def blocks_of(page):
    """They are found by a parser, so that one in a list or without a fence is not missed."""
    tokens, blocks, section = MarkdownIt().parse(page.read_text()), [], ""
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before and before.type == "heading_open" and before.tag == "h2":
            section = token.content
        elif token.info == "text" and before and before.info in ("python", "sh"):
            blocks[-1] = blocks[-1]._replace(output=token.content)
        elif token.type in ("fence", "code_block"):
            blocks.append(Block(page, token.map[0] + 1, section, token.info, token.content))
    return blocks


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def blocks(language, page=None):
    return [b for b in BLOCKS if b.language == language and page in (None, b.page)]
