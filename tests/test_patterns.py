"""A standardiser's regular expression means in Python what it means in TensorFlow."""

import random
import re

import pytest
import tensorflow as tf

from attn_export.sources.keras.text.regex import pattern_for_python

CHARACTERS = "".join(map(chr, range(128))) + "\x80\xa0\xe9\u0663\u732b\U0001f600"
MEMBERS = [
    *"-----]][^:.,/09AZaz_&&~|\t\n é猫",
    *(rf"\{one}" for one in "dDsSwW-][^\\.ntv0_"),
    *(r"\x2d", r"\x{e9}", r"\055", r"\101", "[:", ":]", "a-f", "+--"),
    *(f"[:{one}:]" for one in ("alpha", "digit", "punct", "space", "upper", "^alnum", "^space")),
]
NAMES = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit"


def in_tensorflow(pattern, text):
    return tf.strings.regex_replace(text, pattern, "").numpy().decode()


def in_python(pattern, text):
    return re.sub(pattern_for_python(pattern), "", text, flags=re.ASCII)


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            r"[^\w-.]",
            r"[\s-a]",
            r"[\d-\w]",
            "[[:digit:]-a]",
            "[a-c-e]",
            "[]-a]",
            "[+-[:digit:]]",
            r"[^\S\n]",
        ),
        *("a{02}", "a{,2}", "a{2,}", "a{1,2}b", r"\141"),
    ],
)
def test_corners(pattern):
    text = f"{CHARACTERS} aaab a{{02}} a{{,2}} 0] :]"
    assert in_python(pattern, text) == in_tensorflow(pattern, text)


def test_named_classes():
    for pattern in (f"[[:{sign}{name}:]]" for name in NAMES.split() for sign in ("", "^")):
        assert in_python(pattern, CHARACTERS) == in_tensorflow(pattern, CHARACTERS), pattern


def test_random_classes():
    chance, compared = random.Random(0), 0
    for _ in range(1500):
        pattern = f"[{chance.choice(['', '^'])}{''.join(chance.choices(MEMBERS, k=chance.randint(1, 5)))}]"
        try:
            expected = in_tensorflow(pattern, CHARACTERS)
        except tf.errors.InvalidArgumentError:  # no model can hold it
            continue
        assert in_python(pattern, CHARACTERS) == expected, pattern
        compared += 1
    assert compared > 1000
