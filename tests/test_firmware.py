import json
import re
import shutil

import keras
import numpy as np
import pytest
from keras import layers

import attn_export
from attn_export.firmware import micro
from attn_export.formats.reader import read_model
from attn_runtime import AttnError
from tests.conftest import assert_refused, cli, run
from tests.integer_models import block, built
from tests.reference import normal

pytestmark = pytest.mark.slow
DUMP = """
#include <stdio.h>
#include "model.h"
int main(void) {
  fwrite(model_data, 1, MODEL_DATA_BYTES, fopen("model", "wb"));
  fwrite(model_test_input_0, sizeof(model_input_0_t), MODEL_INPUT_0_COUNT, fopen("input", "wb"));
  fwrite(model_test_output_0, sizeof(model_output_0_t), MODEL_OUTPUT_0_COUNT, fopen("output", "wb"));
  printf("%d %d %.9g", (int)((uintptr_t)model_data % 16), MODEL_ARENA_BYTES, MODEL_INPUT_0_SCALE);
}
"""
FIRMWARE = """
#include "model.h"
MODEL_ALIGNED static uint8_t arena[MODEL_ARENA_BYTES];
static const float lowest[] = MODEL_INPUT_0_LOWEST;
const void *const parts[] = {arena, lowest, model_data, model_test_input_0, model_test_output_0};
const void *part(int index) { return parts[index]; }
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    keras.utils.set_random_seed(0)
    model, x = built(normal(40, 6, 5), lambda x: layers.Dense(3, name="out")(block(layers.Dense(16)(x))))
    model = type(model)(model.input, {"*/ broken": model.output})
    return attn_export.export(
        model, precision="integer-only", calibration=x, out=tmp_path_factory.mktemp("m") / "b"
    )


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported.bundle, tmp_path / "bundle")


def test_the_header_holds_a_model_that_gives_its_answer_in_its_arena(folder):
    from tflite_micro import runtime

    assert cli("header", folder).stdout.strip() == str(folder / "model.h")
    (folder / "dump.c").write_text(DUMP)
    assert run("gcc", "-Wall", "-Werror", "dump.c", cwd=folder).returncode == 0
    offset, arena, scale = run(folder / "a.out", cwd=folder).stdout.split()
    assert (offset, (folder / "model").read_bytes()) == ("0", (folder / "model.tflite").read_bytes())
    interpreter = runtime.Interpreter.from_file(str(folder / "model"), arena_size=int(arena))
    given = interpreter.get_input_details(0)
    assert np.float32(scale) == given["quantization_parameters"]["scales"][0]
    interpreter.set_input(np.fromfile(folder / "input", given["dtype"]).reshape(given["shape"]), 0)
    interpreter.invoke()
    assert interpreter.get_output(0).tobytes() == (folder / "output").read_bytes()
    file = read_model((folder / "model").read_bytes(), "")
    assert re.findall(r"\.Add\w+\(\); /\* (\w+)", (folder / "model.h").read_text()) == file.kinds()
    assert int(arena) <= micro.estimated_arena(file) < 2 * int(arena)


@pytest.mark.parametrize(("core", "language"), [("cortex-m0plus", "c"), ("cortex-m55", "c++")])
def test_the_header_compiles_for_cortex_m(folder, core, language):
    attn_export.write_header(folder)
    (folder / "firmware.c").write_text(FIRMWARE)
    flags = (f"-mcpu={core}", "-mthumb", "-ffreestanding", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
    process = run("arm-none-eabi-gcc", *flags, "-x", language, "-c", "firmware.c", cwd=folder)
    assert process.returncode == 0, process.stderr
    symbols = run("arm-none-eabi-nm", "firmware.o", cwd=folder).stdout
    address, section = re.search(r"(\w+) (\w) \w*model_data", symbols).groups()
    assert (int(address, 16) % 16, section) == (0, "r")  # aligned, and in flash


def test_the_header_replaces_only_its_own_kind(folder, tmp_path):
    (tmp_path / "mine.h").write_text("int mine;")
    with pytest.raises(AttnError, match="was not written by attn-export"):
        attn_export.write_header(folder, out=tmp_path / "mine.h")
    with pytest.raises(AttnError, match="--name is 'a b'"):
        attn_export.write_header(folder, name="a b")
    for _ in range(2):
        written = attn_export.write_header(folder, out=tmp_path / "wake.h", name="wake")
    assert "WAKE_ARENA_BYTES" in written.read_text()


def test_check_and_inspect_answer_for_micro(exported):
    checked = json.loads(cli("check", exported.bundle, "--runtime", "tflite-micro", "--json").stdout)
    assert (checked["passed"], checked["runtime"]) == (True, "tflite-micro")
    printed = cli("inspect", exported.bundle).stdout
    assert re.search(r"TFLite Micro +suits it: flash [\d.]+ kB, arena [\d.]+ kB \(measured", printed)
    assert re.search(r"\(100%\) on the NPU, in [\d,]+ cycles by Vela's estimate", printed)


@pytest.mark.parametrize("format", ["tflite"], indirect=True)
def test_other_files_do_not_suit_micro(bundle):
    assert_refused(cli("header", bundle), "--integer-only")
    assert_refused(cli("check", bundle, "--runtime", "tflite-micro"), "would not load, on tflite-micro")
    assert "of float values and int8 weights" in attn_export.inspect(bundle).firmware.obstacles[0]
