"""Split a script into tokens, and parse how its commands nest with tree-sitter-bash.

tree-sitter is given a skeleton, with a dummy word for each simple command. On whole scripts its grammar misreads words
that launch scripts are full of, and reports no error: it cuts `$a/$b-$c` in two, takes a backslash and a space for a
blank, and reads `${a:-$((1+2))}` as a command.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import tree_sitter
import tree_sitter_bash

from rlrun.importer.shell.source import Place, too_large, unreadable
from rlrun.importer.shell.words import WORD_END, Redirect, Substitution, Text, Token, Word, WordReader

LEAVES = ("simple", "test", "arithmetic", "header", "counter", "patterns", "name", "redirects")
"""The kinds of token that hold words. A header is what follows `for` or `case`, and a counter is `for ((...))`."""

MAX_TOKENS = 20_000
_SKELETON_TEXT = {
    **dict.fromkeys(LEAVES, "w"),
    "redirects": "> w",
    ";&": ";;",
    ";;&": ";;",
    "|&": "|",
    "patterns": "'w'",
}
_BLANKS = re.compile(r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?")
_DELIMITED = r"(?=[\s;&|<>()]|\\\n|\Z)"
_KEYWORD = re.compile(rf"(?:if|then|elif|else|fi|for|while|until|do|done|case|esac|[{{}}!]|\[\[){_DELIMITED}")
_CONTROL = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;|]|&(?!>)")
_FUNCTION = re.compile(r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]+)[ \t]*\([ \t]*\)")
_REDIRECT = re.compile(r"\d{0,3}(?:<<<|<<-?|<[&>]?|>[>&|]?)(?!\()|&>>?")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_END = re.compile(rf"\]\]{_DELIMITED}")
_IN = re.compile(rf"in{_DELIMITED}")
_ESAC = re.compile(rf"esac{_DELIMITED}")
_SUBSCRIPTED = re.compile(r"\w{0,80}\[[^][\n]{1,80}\]\+?=")
_TIME = re.compile(r"time[ \t]+(?=[({])")
_CLOSERS = ("fi", "done", "esac", "}", ")", "test", "arithmetic")


class Lexer(WordReader):
    """A reader that splits a script into keywords, operators and simple commands."""

    def __init__(self, text: str, start: Place) -> None:
        super().__init__(text, start)
        self._documents: list[Redirect] = []
        """The here-documents that start on the next line."""

    def tokens(self, opened: Place | None = None) -> tuple[Token, ...]:
        tokens: list[Token] = []
        depth = 0
        while self.take(_BLANKS) and self.at < len(self.text):
            place = self.place
            if self._newline():
                tokens.append(Token("\n", place))
            elif control := self.take(_CONTROL):
                tokens.append(Token(control[0], place))
                if control[0] in (";;", ";&", ";;&"):
                    tokens += self._patterns()
            elif self.sees("((") and (expression := self.arithmetic()):
                tokens.append(Token("arithmetic", place, [expression]))
            elif self.sees("(", ")"):
                bracket, self.at = self.text[self.at], self.at + 1
                depth += 1 if bracket == "(" else -1
                if depth < 0 and opened:
                    return tuple(tokens)
                tokens.append(Token(bracket, place))
            elif keyword := self.take(_KEYWORD):
                tokens += self._after(keyword[0], place)
            elif function := self.take(_FUNCTION):
                name = Word((Text(function[1] or function[2], False),), place)
                tokens += [Token("name", place, [name]), Token("(", place), Token(")", place)]
            elif not self.take(_TIME):
                command = self._simple()
                follows_block = tokens and tokens[-1].kind in _CLOSERS and not command.words
                tokens.append(replace(command, kind="redirects") if follows_block else command)
        if opened:
            raise self.unclosed("$(", opened)
        return tuple(tokens)

    def _after(self, keyword: str, place: Place) -> list[Token]:
        self.take(_BLANKS)
        if keyword == "[[":
            return [self._test(place)]
        if keyword == "for":
            if self.sees("((") and (expression := self.arithmetic()):
                header = Token("counter", place, [expression])
            else:
                header = Token("header", place, self._simple().words)
            self.take(_BLANKS)
            self.at += self.sees(";")
            return [Token(keyword, place), header, Token(";", place)]
        if keyword == "case":
            subject = self.word()
            self._skip_lines()
            if not self.take(_IN):
                raise unreadable(place, "this `case` has no `in`.")
            return [Token(keyword, place), Token("header", place, [subject]), Token("in", place), *self._patterns()]
        return [Token(keyword, place)]

    def _simple(self) -> Token:
        place, words, redirects = self.place, [], []
        while self.take(_BLANKS) and self.at < len(self.text):
            if operator := self.take(_REDIRECT):
                self.take(_BLANKS)
                redirects.append(Redirect(operator[0], self._argument()))
                if operator[0].lstrip("0123456789") in ("<<", "<<-"):
                    self._documents.append(redirects[-1])
            elif self.text[self.at] in WORD_END and not self.sees("<(", ">("):
                break
            else:
                words.append(self._argument())
        return Token("simple", place, words, redirects)

    def _argument(self) -> Word:
        place = self.place
        if self.sees("<(", ">("):
            self.at += 2
            return Word((Substitution(self.tokens(place), True),), place)
        word = self.word(nesting="[]" if _SUBSCRIPTED.match(self.text, self.at) else "")
        if not (self.sees("(") and re.fullmatch(r"\w+\+?=", word.plain or "")):
            return word
        self.at += 1
        items = []
        while self._skip_lines() and not self.sees(")"):
            items.append(self._some_word("array"))
        self.close(")", "array", place)
        return replace(word, items=tuple(items))

    def _patterns(self) -> list[Token]:
        self._skip_lines()
        place = self.place
        if self.take(_ESAC):
            return [Token("esac", place)]
        self.at += self.sees("(")
        patterns = []
        while self.take(_BLANKS):
            patterns.append(self._some_word("`case`"))
            self.take(_BLANKS)
            if not self.sees("|"):
                break
            self.at += 1
        self.close(")", "pattern", place)
        return [Token("patterns", place, patterns), Token(")", place)]

    def _test(self, place: Place) -> Token:
        words: list[Word] = []
        while self._skip_lines():
            if self.take(_TEST_END):
                return Token("test", place, words)
            if words and words[-1].plain == "=~":
                words.append(self.word(" \t\n;)", nesting="()"))
            elif operator := self.take(_TEST_OPERATOR):
                words.append(Word((Text(operator[0], False),), place))
            else:
                words.append(self._some_word("[["))
        raise self.unclosed("[[", place)

    def _some_word(self, within: str) -> Word:
        before, word = self.at, self.word(nesting="[]" if _SUBSCRIPTED.match(self.text, self.at) else "")
        if self.at == before:
            raise unreadable(self.place, f"bash has no such syntax in a {within}.")
        return word

    def _skip_lines(self) -> bool:
        """Skip blanks, comments and newlines. Return whether any text is left."""
        while self.take(_BLANKS) and self._newline():
            pass
        return self.at < len(self.text)

    def _newline(self) -> bool:
        if not self.sees("\n"):
            return False
        self.at += 1
        documents, self._documents = self._documents, []
        for document in documents:
            document.target = self._document(document)
        return True

    def _document(self, redirect: Redirect) -> Word:
        place, tabs = self.place, r"\t*" if redirect.operator.endswith("-") else ""
        marks = [part for part in redirect.target.parts if isinstance(part, Text)]
        last_line = re.compile(rf"^{tabs}{re.escape(''.join(mark.text for mark in marks))}(?:\n|\Z|(?=\)))", re.M)
        end = last_line.search(self.text, self.at)
        body = re.sub(rf"(?m)^{tabs}", "", self.text[self.at : end.start() if end else None])
        self.at = end.end() if end else len(self.text)
        if any(mark.quoted for mark in marks):
            return Word((Text(body, True),), place)
        return Lexer(body, place).word("", quoted=True, quotes=False)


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
