"""Parse how a script's commands nest, with tree-sitter-bash.

It is given a skeleton, with a dummy word for each simple command. On whole scripts its grammar misreads words that
launch scripts are full of, and reports no error: it cuts `$a/$b-$c` in two, takes a backslash and a space for a
blank, and reads `${a:-$((1+2))}` as a command.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import tree_sitter
import tree_sitter_bash

from rlrun.importer.shell.lexer import LEAVES
from rlrun.importer.shell.source import Place, too_large
from rlrun.importer.shell.words import Token

MAX_TOKENS = 20_000
_SKELETON_TEXT = {
    **dict.fromkeys(LEAVES, "w"),
    "redirects": "> w",
    ";&": ";;",
    ";;&": ";;",
    "|&": "|",
    "patterns": "'w'",
}


@dataclass(frozen=True)
class Node:
    """A node of the syntax tree."""

    kind: str
    """The grammar's name for it, or `error`."""
    token: Token
    """Its first token."""
    children: Sequence[Node]

    @property
    def place(self) -> Place:
        return self.token.place

    def between(self, after: str, *ends: str) -> list[Node]:
        """Return the children that follow a keyword, up to the first of one of the kinds in `ends`."""
        kinds = [child.kind for child in self.children]
        start = kinds.index(after) + 1
        end = next((at for at in range(start, len(kinds)) if kinds[at] in ends), len(kinds))
        return list(self.children[start:end])


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def parse(tokens: Sequence[Token]) -> list[Node]:
    """Return the statements. Bash runs those before a syntax error, so that becomes a last node, of kind `error`."""
    pairs = zip(tokens, [None, *tokens], strict=False)
    kept = [token for token, last in pairs if token.kind != "\n" or (last and last.kind != "\n")]
    if not kept:
        return []
    if len(kept) > MAX_TOKENS:
        raise too_large(kept[MAX_TOKENS].place, f"the script has over {MAX_TOKENS // 2:,} commands")
    skeleton = [f"{_SKELETON_TEXT.get(token.kind, token.kind)} " for token in kept]
    at_byte = [token for token, text in zip(kept, skeleton, strict=True) for _ in text] + kept[-1:] * 2

    def converted(node: tree_sitter.Node) -> Node:
        return Node(node.type, at_byte[node.start_byte], [converted(child) for child in node.children])

    def statements(root: tree_sitter.Node) -> Iterator[Node]:
        for node in [root] if root.is_error else root.children:
            if node.has_error:
                yield Node("error", at_byte[_find_error(node).start_byte], ())
                return
            yield converted(node)

    return list(statements(_parser().parse(f"{''.join(skeleton)}\n".encode()).root_node))


def _find_error(node: tree_sitter.Node) -> tree_sitter.Node:
    """Find the misplaced node, or else the block that lacks its end."""
    inner = next((child for child in node.children if child.has_error and not child.is_missing), None)
    return node if node.is_error or inner is None else _find_error(inner)
