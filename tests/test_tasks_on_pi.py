"""Each task's example on an emulated Pi, with the real ARM wheels, beside this computer's answers."""

import re
import sys

import pytest

from attn_export.boards.guest import guest_python
from tests.checkpoints import checkpoint, sentences
from tests.conftest import ROOT, run
from tests.preprocessors import picture, write_processor

pytestmark = pytest.mark.pi

# The example, the checkpoint, and what follows the file on the command line.
EXAMPLES = [
    ("semantic_search", "bert-mean", ["a good film"]),
    ("rerank", "bert-reranker", ["a good film"]),
    ("entities", "bert-tokens", []),
    ("questions", "bert-spans", ["is it a cat"]),
    ("photographs", "vit", []),
]
_WITH_BUNDLES_RUNTIME = (
    "import runpy, sys; sys.argv.pop(0); sys.path.insert(0, sys.argv[1] + '/check.pyz'); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.mark.parametrize(("example", "name", "words"), EXAMPLES, ids=[one[0] for one in EXAMPLES])
def test_each_example(export, tmp_path, format, example, name, words):
    if name == "vit":
        given, result = tmp_path / "a.jpg", export(write_processor(tmp_path, "stretched"), format=format)
        picture(320, 240).save(given)
    else:
        given, result = tmp_path / "a.txt", export(checkpoint(tmp_path, name), format=format, seq_len=24)
        given.write_text("\n".join(sentences(4, longest=40)))
    command = ["-c", _WITH_BUNDLES_RUNTIME, ROOT / f"examples/{example}.py", result.bundle, given, *words]
    with guest_python("pi5", "bookworm", [result.models[0].runtimes[0], "tokenizers", "pillow"]) as python:
        there, here = run(python, *command), run(sys.executable, *command)
    assert there.returncode == 0, there.stderr
    assert here.stdout
    number = re.compile(r"\d+\.\d+|\d+(?=%)")
    assert number.sub("", there.stdout) == number.sub("", here.stdout)
    scores = [list(map(float, number.findall(one.stdout))) for one in (there, here)]
    assert scores[0] == pytest.approx(scores[1], rel=0.03, abs=0.011)
