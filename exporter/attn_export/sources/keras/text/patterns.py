"""From TensorFlow's regular expressions (RE2) to Python's, as far as they can mean the same."""

from __future__ import annotations

import re
import string

_SPACE = r"\t\n\f\r "  # Python's \s has the vertical tab too
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "punct": re.escape(string.punctuation),
    "space": _SPACE + r"\v",
    "upper": "A-Z",
}
_ESCAPE = r"\\(?:x\{\w+\}|x\w\w|.)"
_MEMBER = rf"\[:\^?\w+:\]|{_ESCAPE}|."
_PIECE = rf"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|{_ESCAPE}|\(\?.?|\{{,|."
_OUTSIDE_A_CLASS = {"$": r"\Z", r"\z": r"\Z", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]", "{,": r"\{,"}


class Untranslatable(Exception):
    """Holds the part that Python has no equal of."""


def _escape(piece: str, letters: str) -> str:
    if piece.startswith(r"\x"):
        return rf"\U{int(piece[2:].strip('{}'), 16):08x}"
    if piece[1].isalnum() and piece[1] not in letters:
        raise Untranslatable(piece)
    return piece


def _member(piece: str) -> str:
    if piece.startswith("[:"):
        if piece[2:-2] not in _POSIX:
            raise Untranslatable(piece)
        return _POSIX[piece[2:-2]]
    if piece.startswith("\\"):
        return _SPACE if piece == r"\s" else _escape(piece, "dDwWafnrtv")
    return piece if piece == "-" else re.escape(piece)


def _piece(piece: str) -> str:
    if piece in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[piece]
    if piece.startswith("["):
        opening = "[^" if piece.startswith("[^") else "["
        members = re.findall(_MEMBER, piece[len(opening) : -1], re.DOTALL)
        return opening + "".join(map(_member, members)) + "]"
    if piece.startswith("(?") and piece != "(?:":  # flags; case folding differs outside ASCII
        raise Untranslatable(piece)
    return _escape(piece, "AbdDwWafnrtv") if piece.startswith("\\") else piece


def pattern_for_python(pattern: str) -> str:
    """To be compiled with re.ASCII."""
    return "".join(map(_piece, re.findall(_PIECE, pattern, re.DOTALL)))


def rewrite_for_python(rewrite: str) -> str:
    return re.sub(r"\\(.)", lambda one: rf"\g<{one[1]}>" if one[1].isdigit() else one[0], rewrite)
