"""From TensorFlow's regular expressions (RE2) to Python's, as far as they can mean the same."""

import re
import string

_SPACE = r"\t\n\f\r "  # Python's \s has the vertical tab too
_PERL = {"d": "0-9", "s": _SPACE, "w": "0-9A-Za-z_"}
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": re.escape(string.punctuation),
    "space": _SPACE + r"\v",
    "upper": "A-Z",
    "word": _PERL["w"],
    "xdigit": "0-9A-Fa-f",
}
_ESCAPE = r"\\(?:x\{[0-9A-Fa-f]+\}|x[0-9A-Fa-f]{2}|0[0-7]{0,2}|[1-7][0-7]{1,2}|.)"
# In a class: a named set, or a character with the end of its range. Any other hyphen is a character.
_MEMBER = rf"\[:(\^?)(\w+):\]|\\([dDsSwW])|({_ESCAPE}|.)(?:-(?!\])({_ESCAPE}|.))?"
_CLASS = rf"\[\^?+(?>{_MEMBER})(?:(?!\])(?>{_MEMBER}))*\]"
_COUNT = r"(?:0|[1-9][0-9]*)"
_PIECE = rf"{_CLASS}|{_ESCAPE}|\(\?.?|\{{{_COUNT}(?:,{_COUNT}?)?\}}|."
_OUTSIDE_A_CLASS = {"$": r"\Z", r"\z": r"\Z", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]", "{": r"\{"}


class Untranslatable(Exception):
    """Holds the part that Python has no equal of."""


def _escape(piece: str, letters: str) -> str:
    if piece[1] == "x" and piece[2:]:
        return rf"\U{int(piece[2:].strip('{}'), 16):08x}"
    if piece[1] == "0" or piece[2:]:
        return rf"\U{int(piece[1:], 8):08x}"
    if piece[1].isalnum() and piece[1] not in letters:
        raise Untranslatable(piece)
    return piece


def _all_but(members: str) -> str:
    others = re.sub(f"[{members}]", "", "".join(map(chr, range(128))))
    return "".join(rf"\x{ord(one):02x}" for one in others) + r"\x80-\U0010ffff"


def _member(match: re.Match[str]) -> str:
    negation, name, letter, *ends = match.groups()
    if letter:
        return _all_but(_PERL[letter.lower()]) if letter.isupper() else _PERL[letter]
    if name:
        if name not in _POSIX:
            raise Untranslatable(match[0])
        return _all_but(_POSIX[name]) if negation else _POSIX[name]
    return "-".join(_escape(end, "afnrtv") if end[1:] else re.escape(end) for end in ends if end)


def _piece(match: re.Match[str]) -> str:
    piece = match[0]
    if piece in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[piece]
    if piece.startswith("["):
        opening = "[^" if piece.startswith("[^") else "["
        return opening + re.sub(_MEMBER, _member, piece[len(opening) : -1], flags=re.DOTALL) + "]"
    if piece.startswith("(?") and piece != "(?:":  # flags; case folding differs outside ASCII
        raise Untranslatable(piece)
    return _escape(piece, "AbdDwWafnrtv") if piece.startswith("\\") else piece


def pattern_for_python(pattern: str) -> str:
    """To be compiled with re.ASCII."""
    return re.sub(_PIECE, _piece, pattern, flags=re.DOTALL)


def rewrite_for_python(rewrite: str) -> str:
    return re.sub(r"\\(.)", lambda one: rf"\g<{one[1]}>" if one[1].isdigit() else one[0], rewrite)
