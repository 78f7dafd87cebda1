"""Photographs, as people have them, to checkpoints and to Keras models."""

import json
import struct
import zlib

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

import attn_export
import attn_runtime
from attn_export.data.dataset import open_data
from attn_export.data.samples import samples_of
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError, folders
from attn_runtime.tasks import images, labels
from tests.checkpoints import recorded
from tests.conftest import assert_refused, cli, runtime_cli
from tests.preprocessors import PICTURE_SIZES, PROCESSORS, picture, write_processor


def prepared(model, item):
    return images.prepare(model.task.preprocessor, model.signature.inputs[0], item, "the image")


@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_those_of_transformers(tmp_path, name):
    original = open_source(write_processor(tmp_path, name), Options(), None)
    pixels = np.concatenate([prepared(original, picture(*size)) for size in PICTURE_SIZES])
    np.testing.assert_allclose(pixels, recorded("images.npz", name)["pixel_values"], atol=2e-6)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index in range(30):
        path = folder / ("cats", "dogs/young")[index % 2] / f"{index}.{('JPG', 'jpeg', 'Png')[index % 3]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(40 + index, 50, index).save(path)
    (folder / "cats/._0.JPG").write_text("what macOS leaves on a USB stick")
    (folder / "notes.txt").write_text("no image")
    return folder


@pytest.fixture(scope="module")
def result(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    source = write_processor(folder, "stretched")
    return attn_export.export(source, precision="int8", calibration=photos, out=folder / "bundle")


@pytest.fixture(scope="module")
def model(result):
    return attn_runtime.load(result.bundle)


def test_a_folder_of_photographs(result, model, photos):
    assert (result.calibration_samples, result.samples_origin) == (24, "user")
    assert attn_export.check_data(result.bundle, photos / "cats").parity.samples == 15
    files = list(filter(images.is_image, folders.files_under(photos)))
    answers = model.classify(files)
    assert answers == model.classify(map(Image.open, files)) == model.classify(map(str, files))
    logits = model.run(np.concatenate([prepared(model, file) for file in files]))["logits"]
    assert answers == labels.best(model.task, logits)
    printed = json.loads(runtime_cli("run", result.bundle, "--image", photos, "--json").stdout)
    assert [(one["label"], one["score"]) for one in printed] == answers


def test_rotated_grey_and_transparent_images(model, tmp_path):
    def from_file(image, **settings):
        image.save(tmp_path / "a.png", **settings)
        return prepared(model, tmp_path / "a.png")

    upright, sideways = picture(40, 30), Image.Exif()
    sideways[0x0112] = 6
    turned = from_file(upright.transpose(Image.Transpose.ROTATE_90), exif=sideways)
    np.testing.assert_array_equal(turned, prepared(model, upright))
    grey = upright.convert("L")
    for image in (grey, grey.convert("LA"), Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)):
        np.testing.assert_array_equal(from_file(image), prepared(model, grey.convert("RGB")))
    np.testing.assert_array_equal(from_file(upright.convert("RGBA")), prepared(model, upright))
    upright.putalpha(0)
    np.testing.assert_allclose(from_file(upright), 1, atol=1e-6)  # white


def test_a_large_jpeg_is_decoded_small_to_nearly_the_same_pixels(model, tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 8
    picture(800, 640).save(tmp_path / "a.jpg", exif=sideways, quality=95)
    with Image.open(tmp_path / "a.jpg") as whole:
        difference = prepared(model, tmp_path / "a.jpg") - prepared(model, whole)
        assert whole.size == (800, 640)
    assert 0 < np.abs(difference).max() < 3 / 127


def test_raw_pixels_are_prepared(model, result, tmp_path):
    small, large = picture(24, 24), picture(50, 30)
    raw = np.asarray(small)[None]
    planes = raw.transpose(0, 3, 1, 2)
    forms = [(small, one) for one in (raw, planes, planes.astype(np.int64))]
    original = open_source(write_processor(tmp_path, "stretched"), Options(), None)
    for image, given in [*forms, (large, np.asarray(large)[None])]:
        expected = prepared(model, image)
        np.testing.assert_array_equal(model.run(given)["logits"], model.run(expected)["logits"])
        (sample,) = samples_of(open_data(given), original, [])
        np.testing.assert_array_equal(sample["pixel_values"], expected)


def test_the_scale_of_an_array_follows_from_its_type_alone(deploy):
    network = keras_model()
    model, bright = deploy(network, pixel_range=(0, 1)), np.asarray(picture(16, 12))[None]

    def first_row(*rows):
        return next(iter(model.run(np.concatenate(rows)).values()))[:1]

    for dark in (bright // 20, (bright // 200).astype(np.int64), bright / np.float32(200)):
        expected = network(dark / (1 if dark.dtype.kind == "f" else 255))
        for beside in ((), (bright.astype(dark.dtype) / (255 if dark.dtype.kind == "f" else 1),)):
            rows = (dark, *(one.astype(dark.dtype) for one in beside))
            np.testing.assert_allclose(first_row(*rows), expected, atol=1e-4)
    for rows in ([bright / 20.0], [bright / 20.0, bright * 1.0], [bright.astype(int) * 2]):
        with pytest.raises(AttnError, match="uint8"):
            first_row(*rows)


def test_every_format_that_pillow_reads_and_the_others_by_name(model, result, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    names = {"a.jpg": "JPEG", "b.jfif": "JPEG", "c.tiff": "TIFF", "d.gif": "GIF", "e.ppm": "PPM", "f": "PNG"}
    for name, format in names.items():
        picture(40, 30).save(folder / name, format)
    (folder / "g.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0heic" + bytes(100))
    process = runtime_cli("run", result.bundle, "--image", folder, "--json")
    assert [one["image"] for one in json.loads(process.stdout)] == [str(folder / name) for name in names]
    assert "g.heic" in process.stderr
    assert "g.heic" in open_data(folder).notes[0]
    (folder / "b.jfif").write_bytes(b"")
    process = runtime_cli("run", result.bundle, "--image", folder, "--json")
    assert_refused(process, "cannot read", "b.jfif")
    assert len(json.loads(process.stdout)) == len(names) - 1
    with pytest.raises(AttnError, match="got one picture"):
        model.classify(np.asarray(picture(40, 30)))
    with pytest.raises(AttnError, match="32-bit pixels"):
        model.classify([Image.fromarray(np.full((9, 9), 200, np.int32))])


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_every_orientation_and_damaged_exif(model, tmp_path, suffix):
    stored, file = picture(40, 30), tmp_path / f"a.{suffix}"
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored.save(file, exif=exif, lossless=True)
        with Image.open(file) as opened:
            upright = np.asarray(ImageOps.exif_transpose(opened))
        np.testing.assert_array_equal(prepared(model, file), prepared(model, upright))
    if suffix != "tiff":  # whose EXIF is its own structure
        for damaged in (b"Exif\0\0no TIFF header", exif.tobytes()[:12], exif.tobytes()[:19]):
            stored.save(file, exif=damaged, lossless=True)
            np.testing.assert_array_equal(prepared(model, file), prepared(model, stored))


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_images_that_cannot_be_used(model, photos, tmp_path):
    for content, message in (
        (b"no image", "cannot read .*a.jpg"),
        ((photos / "cats/0.JPG").read_bytes()[:700], "cannot read .*a.jpg.*truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "cannot identify"),
        (png_header(10_000, 10_000), "10000 x 10000; expected 1 to 80,000,000 pixels"),
        (png_header(90_000, 90_000), "over 80,000,000 pixels"),
    ):
        (tmp_path / "a.jpg").write_bytes(content)
        with pytest.raises(AttnError, match=message):
            model.classify([tmp_path / "a.jpg"])
    for given, message in (
        (["a cat"], "No such file"),
        ([np.ones((9, 9, 3))], "uint8"),
        (photos, "list of images"),
    ):
        with pytest.raises(AttnError, match=message):
            model.classify(given)
    cropping = open_source(write_processor(tmp_path, "cropped"), Options(), None)
    with pytest.raises(AttnError, match="too long and thin"):
        prepared(cropping, Image.new("L", (1, 90_000)))


def keras_model(*first, shape=(12, 16, 3), units=3, activation=None):
    keras.utils.set_random_seed(0)
    last = [keras.layers.Flatten(), keras.layers.Dense(units, activation)]
    return keras.Sequential([keras.Input(shape), *first, *last])


def test_a_keras_classifier_of_photographs(deploy, photos):
    network = keras_model(keras.layers.RandomFlip(), keras.layers.Rescaling(1 / 255))
    model = deploy(network, labels=["ant", "bee", "cow"], calibration=photos, format="onnx")
    image = picture(16, 12)
    chances = keras.ops.softmax(network(np.asarray(image, np.float32)[None], training=False)).numpy()[0]
    ((label, score),) = model.classify([image])
    assert (label, score) == (("ant", "bee", "cow")[chances.argmax()], pytest.approx(chances.max(), abs=1e-5))


def test_the_scale_of_a_keras_models_pixels_is_never_guessed():
    network, image = keras_model(shape=(12, 16, 1)), picture(16, 12).convert("L")
    with pytest.raises(AttnError, match="--pixel-range"):
        prepared(open_source(network, Options(), None), image)
    pixels = prepared(open_source(network, Options(pixel_range=(-1, 1)), None), image)
    np.testing.assert_allclose(pixels[0, ..., 0], np.asarray(image) / 127.5 - 1, atol=1e-6)
    with pytest.raises(AttnError, match="--pixel-range is for"):
        open_source(keras_model(shape=(12, 16)), Options(pixel_range=(0, 1)), None)


@pytest.mark.parametrize(
    ("units", "activation", "output", "expected"),
    [
        (2, "softmax", [0.2, 0.8], ("yes", 0.8)),
        (2, None, [np.log(3), 0], ("no", 0.75)),
        (1, "sigmoid", [0.1], ("no", 0.9)),
        (1, None, [np.log(3)], ("yes", 0.75)),
    ],
)
def test_labels_for_each_kind_of_last_layer(units, activation, output, expected):
    network = keras_model(shape=(4,), units=units, activation=activation)
    task = open_source(network, Options(labels=["no", "yes"]), None).task
    assert labels.best(task, np.array([output])) == [(expected[0], pytest.approx(expected[1]))]
    with pytest.raises(AttnError, match="--labels has 3 names"):
        open_source(network, Options(labels=["a", "b", "c"]), None)


@pytest.mark.slow
def test_labels_and_the_pixel_range_as_flags(tmp_path):
    keras_model().save(tmp_path / "a.keras")
    (tmp_path / "names.txt").write_text("tabby, striped\r\nbee\r\ncow\r\n")
    flags = ("--labels", tmp_path / "names.txt", "--pixel-range", "-1,1", "--out", tmp_path / "bundle")
    process = cli("tflite", tmp_path / "a.keras", *flags)
    assert "pip install ai-edge-litert pillow" in process.stdout, process.stderr
    task = attn_runtime.load(tmp_path / "bundle").task
    assert (task.labels, task.preprocessor.low) == (("tabby, striped", "bee", "cow"), (-1, -1, -1))
    assert_refused(cli("tflite", tmp_path / "a.keras", "--labels", "a,,b"), "none of them empty")
