"""The `attn-export` command. Each command imports what it needs, so that `--help` is quick."""

import json
import os
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from attn_export.boards.systems import BOARDS, SYSTEMS
from attn_export.options import Options
from attn_runtime import __version__
from attn_runtime.commands import display
from attn_runtime.console import captured, command_line
from attn_runtime.errors import FAILED, PASSED, AttnError
from attn_runtime.interpreters import runtimes

app = typer.Typer(
    help="Export Keras attention to TFLite and ONNX, and prove that the file still matches.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Board = Enum("Board", {name: name for name in BOARDS})  # type: ignore[misc]
System = Enum("System", {name: name for name in SYSTEMS})  # type: ignore[misc]
Runtime = Enum("Runtime", {name: name for name in runtimes.MODULES})  # type: ignore[misc]

BundlePath = Annotated[Path, Argument(help="The bundle's folder.", show_default=False)]
Seconds = Annotated[float, Option(help="Time spent measuring.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
RuntimeName = Annotated[Runtime | None, Option(help="The interpreter to use.")]
Threads = Annotated[int | None, Option(help="Default: the cores, up to 4.")]
VariantName = Annotated[str | None, Option(help="The model file to use, if the bundle has several.")]
OriginalSource = Annotated[str | None, Option(help="The original, if it has moved or is Python code.")]
Verbose = Annotated[bool, Option("--verbose", help="Show the libraries' logs.")]
CustomObjects = Annotated[
    Path | None, Option(metavar="FILE.py", help="Your own classes for a saved Keras model. Runs the file.")
]
Column = Annotated[
    list[str] | None, Option(metavar="NAME", help="The data's column of texts. Give it twice for pairs.")
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The data's column of labels. Default: label, labels or y.")
]
Validation = Annotated[
    Path | None,
    Option(help="Labelled data to score on: .npz with y, a table with labels, or a folder for each class."),
]

_SOURCE_HELP = (
    "A .keras, .h5, .weights.h5, .npz or .safetensors file, file.py:name, or a Hugging Face id or "
    "folder. Default: an untrained example layer."
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"attn-export {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _numbers(kind: type, flag: str, text: str | None, expected: str) -> list[Any] | None:
    try:
        return None if text is None else [kind(word) for word in text.split(",")]
    except ValueError:
        raise AttnError(f"{flag} is {text!r}; expected {expected}.") from None


def _labels(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if "," in text and not os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on a long name)
        return [name.strip() for name in text.split(",")]
    from attn_runtime.commands.run import texts_in

    if not os.path.exists(text):  # noqa: PTH110
        raise AttnError(f"--labels is {text!r}; expected names with commas between, or a file of one a line.")
    return texts_in(Path(text))


def _value(choice: Enum | None) -> Any:
    return choice and choice.value


@app.command("onnx", help="Export a verified ONNX bundle.")
@app.command("tflite", help="Export a verified TFLite bundle.")
def _export(
    context: typer.Context,
    source: Annotated[str | None, Argument(help=_SOURCE_HELP, show_default=False)] = None,
    int8: Annotated[bool, Option("--int8", help="int8 projections: the one to use on a Pi.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="16-bit weights, float arithmetic.")] = False,
    int4: Annotated[bool, Option("--int4", help="4-bit weights: smallest, least accurate.")] = False,
    integer_only: Annotated[
        bool, Option("--integer-only", help="No float at all: for microcontrollers and NPUs.")
    ] = False,
    activations: Annotated[
        int | None,
        Option(metavar="8|16", help="With --integer-only, one width for all tensors. Default: mixed."),
    ] = None,
    out: Annotated[Path | None, Option(help="The bundle's folder. Default: under models/.")] = None,
    calibration: Annotated[
        Path | None,
        Option(
            help="Typical inputs: .npy, .npz, text, CSV, JSON Lines, or a folder of arrays, images or audio."
        ),
    ] = None,
    column: Column = None,
    validation: Validation = None,
    label_column: LabelColumn = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="PERCENT", help="The most points of accuracy to lose, or percent of error to add."),
    ] = None,
    heads: Annotated[int | None, Option(help="Attention heads. Needed for files of weights.")] = None,
    d_model: Annotated[int | None, Option(help="The example layer's width. Default: 512.")] = None,
    batch: Annotated[int | None, Option(help="Rows per call. Default: 2 for a layer, 1 for a model.")] = None,
    seq_len: Annotated[
        str | None, Option(metavar="N[,N...]", help="One static graph for each length.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the example's weights and all sampling.")] = 0,
    layer: Annotated[
        str | None, Option(metavar="NAME_OR_INDEX", help="Export this attention layer alone.")
    ] = None,
    padding_mask: Annotated[bool, Option("--padding-mask", help="Add a mask input; 1 keeps.")] = False,
    causal: Annotated[bool, Option("--causal", help="No token sees later ones.")] = False,
    stream: Annotated[
        bool | None,
        Option(help="Add graphs that take new positions against a cache. Default: for hub decoders only."),
    ] = None,
    attention_weights: Annotated[bool, Option(help="A single layer also returns its attention maps.")] = True,
    min_snr: Annotated[
        float | None, Option(metavar="DB", help="The parity threshold. Default for int8: 25.")
    ] = None,
    target: Annotated[Board | None, Option(help="Use the int8 recipe that suits this board.")] = None,
    variants: Annotated[
        bool, Option("--variants", help="Add other files for `attn-runtime tune` to try.")
    ] = False,
    keep_samples: Annotated[
        bool, Option("--keep-samples", help="Store a few of your samples in the bundle, not made-up ones.")
    ] = False,
    custom_objects: CustomObjects = None,
    standard_attention: Annotated[
        bool, Option("--standard-attention", help="The file's SelfAttention class is the documented layer.")
    ] = False,
    labels: Annotated[
        str | None, Option(metavar="A,B,...|FILE", help="A classifier's class names, in order.")
    ] = None,
    pixel_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="What black and white are to a Keras image model.")
    ] = None,
    timing: Annotated[bool, Option(help="Time the file beside float32, for the summary.")] = True,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    # Most flags are keywords of `export` as they stand.
    keywords = {name: value for name, value in locals().items() if name in Options.__annotations__}
    flags = {"int8": int8, "fp16": fp16, "int4": int4, "integer-only": integer_only}
    precisions = [name for name, given in flags.items() if given] or ["float32"]
    if len(precisions) > 1:
        raise AttnError(f"got --{' and --'.join(precisions)}; expected one precision. Export once for each.")
    keywords |= {
        "format": context.info_name,
        "precision": precisions[0],
        "seq_len": _numbers(int, "--seq-len", seq_len, "whole numbers, such as 128 or 16,32,64"),
        "pixel_range": _numbers(float, "--pixel-range", pixel_range, "two numbers, such as 0,1 or -1,1"),
        "target": _value(target),
        "labels": _labels(labels),
    }
    from attn_export.api import export
    from attn_export.bundle.result import ParityError, result_text

    try:
        with captured(1, 2, verbose=verbose):
            result = export(source, column=column, progress=True, **keywords)
    except ParityError as error:
        display.show(error.result, result_text, as_json)
        raise
    display.show(result, result_text, as_json)


@app.command()
def check(
    bundle: BundlePath,
    emulate: Annotated[Board | None, Option(help="Run under qemu, with the real ARM wheels.")] = None,
    system: Annotated[System | None, Option("--os", help="The emulated system. Default: bookworm.")] = None,
    data: Annotated[
        Path | None,
        Option(help="Compare with the original on these new samples, and score both if they have labels."),
    ] = None,
    column: Column = None,
    label_column: LabelColumn = None,
    source: OriginalSource = None,
    custom_objects: CustomObjects = None,
    runtime: RuntimeName = None,
    threads: Threads = None,
    variant: VariantName = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check a bundle against its original, here or on an emulated Pi."""
    if emulate and (data or threads):
        raise AttnError("--emulate takes neither --data nor --threads. Run that check on its own.")
    if system and not emulate:
        raise AttnError("--os needs --emulate.")
    if (source or custom_objects or column or label_column) and not data:
        raise AttnError("--source, --custom-objects, --column and --label-column need --data.")
    if emulate:
        from attn_export.boards.guest import check_emulated

        with captured(1, 2, verbose=verbose):
            results = check_emulated(
                bundle, emulate.value, _value(system) or "bookworm", _value(runtime), variant
            )
        passed = all(result.passed for result in results)
        report = {"passed": passed, "emulated": list(map(asdict, results))}
        print(json.dumps(report, indent=1) if as_json else "\n".join(map(display.check_text, results)))
    else:
        import attn_runtime
        from attn_export.commands.recheck import check_data, data_check_text

        loading = {"runtime": _value(runtime), "threads": threads, "variant": variant}
        reading = {
            "column": column,
            "label_column": label_column,
            "source": source,
            "custom_objects": custom_objects,
        }
        with captured(1, 2, verbose=verbose):
            result = (
                check_data(bundle, data, progress=True, **reading, **loading)  # type: ignore[arg-type]
                if data
                else attn_runtime.check(bundle, **loading)
            )
        display.show(result, data_check_text if data else display.check_text, as_json)
        passed = result.passed
    raise typer.Exit(PASSED if passed else FAILED)


@app.command()
def bench(
    bundle: BundlePath,
    seconds: Seconds = 2.0,
    runtime: RuntimeName = None,
    threads: Threads = None,
    variant: VariantName = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure a bundle's latency and memory on this computer."""
    from attn_runtime.commands import benchmark

    with captured(1, 2, verbose=verbose):
        result = benchmark.bench(
            bundle, runtime=_value(runtime), threads=threads, variant=variant, seconds=seconds
        )
    display.show(result, display.bench_text, as_json)


@app.command()
def inspect(
    path: Annotated[
        Path, Argument(help="A bundle, or a .tflite or .onnx file from any tool.", show_default=False)
    ],
    variant: VariantName = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List a model's operators, its known traps, and the Pi systems and microcontrollers that it suits."""
    from attn_export.commands import inspection

    with captured(1, 2, verbose=verbose):
        found = inspection.inspect(path, variant=variant)
    display.show(found, inspection.inspection_text, as_json)


@app.command()
def report(
    bundle: BundlePath,
    bench: Annotated[
        list[Path] | None, Option(help="A device's `bench --json` output; may be repeated.")
    ] = None,
    validation: Validation = None,
    column: Column = None,
    label_column: LabelColumn = None,
    source: OriginalSource = None,
    custom_objects: CustomObjects = None,
    verbose: Verbose = False,
) -> None:
    """Write report.html into a bundle: the verdict, the score, attention maps, error and speed."""
    from attn_export.commands.report.page import write_report

    with captured(1, 2, verbose=verbose):
        page = write_report(
            bundle,
            benches=bench or (),
            validation=validation,
            column=column,
            label_column=label_column,
            source=source,
            custom_objects=custom_objects,
        )
    print(page)


@app.command()
def header(
    bundle: BundlePath,
    out: Annotated[Path | None, Option(metavar="FILE.h", help="Default: model.h in the bundle.")] = None,
    name: Annotated[str, Option(help="What the header's names start with.")] = "model",
    verbose: Verbose = False,
) -> None:
    """Write an integer-only bundle as one C header, for TFLite Micro."""
    from attn_export.commands.header import write_header

    with captured(1, 2, verbose=verbose):
        written = write_header(bundle, out=out, name=name)
    print(written)


@app.command()
def deploy(
    bundle: BundlePath,
    host: Annotated[
        str, Argument(metavar="USER@HOST", help="The board, as you would name it to ssh.", show_default=False)
    ],
    folder: Annotated[str, Option("--dir", help="Where bundles go on the board.")] = "attn-bundles",
    python: Annotated[str, Option(help="The board's Python.")] = "python3",
    runtime: RuntimeName = None,
    seconds: Seconds = 2.0,
    replace: Annotated[
        bool, Option("--replace", help="Replace a bundle of the same name from another source.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy a bundle to a board over ssh, and set it up, check it and time it there."""
    from attn_export.commands import deployment

    result = deployment.deploy(
        bundle,
        host,
        folder=folder,
        python=python,
        runtime=_value(runtime),
        seconds=seconds,
        replace=replace,
        progress=True,
    )
    display.show(result, deployment.deployment_text, as_json)
    raise typer.Exit(PASSED if result.passed else FAILED)


def main() -> None:
    with command_line():
        app(prog_name="attn-export")
