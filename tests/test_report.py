import dataclasses
import json
import os
import re
import shutil

import keras
import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.commands.report import speed
from attn_runtime import AttnError
from tests import user_code
from tests.conftest import run

HOSTILE = '<script>document.title="$x^$"<script>'


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0.01)


@pytest.fixture
def hostile_report(export):
    model = keras.Sequential([keras.Input((6, 64)), user_code.TransformerBlock(), keras.layers.Dense(128)])
    bundle = export(model, precision="int8").bundle
    manifest = attn_runtime.load(bundle).bundle.manifest
    manifest.variants[0].site_snr[HOSTILE] = 1.0
    manifest = dataclasses.replace(manifest, source=dataclasses.replace(manifest.source, description=HOSTILE))
    (bundle / "manifest.json").write_text(manifest.to_json())
    return attn_export.write_report(bundle)


def test_the_page_is_whole_and_opens_with_the_verdict(bundle, tmp_path):
    measured = dataclasses.asdict(attn_runtime.bench(bundle, seconds=0.01))
    (tmp_path / "pi.json").write_text(
        json.dumps(measured | {"board": "Raspberry Pi 4 (emulated)", "emulated": True}), "utf-8-sig"
    )
    page = attn_export.write_report(bundle, benches=[tmp_path / "pi.json"]).read_text("utf-8")
    assert re.search(r"<body>\s*<header[^>]*>\s*<h1>PASS: int8", page)
    assert [source[:22] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/png;base64,"
    ] * 3
    for phrase in (
        "the model file&#39;s own output",
        "float32, for comparison",
        "Raspberry Pi 4",
        "its time means nothing",
        "--calibration",
    ):
        assert phrase in page
    assert attn_runtime.check(bundle).passed

    released = {key: measured[key] for key in measured.keys() - {"waits", "tokens_per_second", "untimed"}}
    (tmp_path / "pi.json").write_text(json.dumps(released))
    assert speed.timed_elsewhere(attn_runtime.load(bundle).bundle, tmp_path / "pi.json").latencies

    for content, message in (
        (json.dumps(measured | {"model_sha256": "0"}), "another model file"),
        ("[]", "not the output of"),
    ):
        (tmp_path / "pi.json").write_text(content)
        with pytest.raises(AttnError, match=message):
            attn_export.write_report(bundle, benches=[tmp_path / "pi.json"])


def test_names_stay_text(hostile_report):
    page = hostile_report.read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "Float was not timed" in page


@pytest.mark.browser
def test_it_renders_in_chromium(hostile_report, tmp_path):
    from matplotlib.image import imread

    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    flags += [
        f"--user-data-dir={tmp_path}/profile",
        "--window-size=1100,1200",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    browser = [shutil.which("chromium") or "chromium", *flags]
    assert "<title>PASS: " in run(*browser, "--dump-dom", hostile_report.as_uri()).stdout
    run(*browser, f"--screenshot={tmp_path}/page.png", hostile_report.as_uri())
    pixels = imread(tmp_path / "page.png")[..., :3]
    assert (
        np.abs(pixels[:150] - np.array([0xF0, 0xFF, 0xF4]) / 255).max(-1) < 0.01
    ).mean() > 0.3  # the green verdict
    assert (np.ptp(pixels[300:], axis=-1) > 0.2).mean() > 0.1  # the maps
