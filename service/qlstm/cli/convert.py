"""`qlstm convert`: a model's file or a recogniser's folder to a bundle, which `qlstm serve` loads."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.cli.input_files import add_input_options, read_calibration
from qlstm.cli.inspect import audio_step, summary
from qlstm.errors import InvalidInput, InvalidModel

if TYPE_CHECKING:
    from qlstm.model import Model

DEFAULT_MIN_SNR = 20.0


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("convert", help="turn a model's file, or a recogniser's folder, into a bundle")
    source = "an .onnx, .keras, .h5 or .tflite file, or the folder of an LSTM transducer from sherpa-onnx"
    parser.add_argument("source", type=Path, metavar="SOURCE", help=source)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="NAME.safetensors",
        help="the bundle to write or replace; NAME is the name that the model is served under",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("int8", "int8-weights", "fp16", "fp32"),
        help="int8 needs --calibrate, and int8-weights gains from it (default: the source's own)",
    )
    parser.add_argument(
        "--calibrate",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="recordings, .npy or .csv files of typical input, to guide the rounding and to measure the error",
    )
    add_input_options(parser)
    parser.add_argument(
        "--no-channel-scales",
        dest="channel_scales",
        action="store_false",
        help="add no float layers that even out inputs or outputs, so that an int8 model can take and give codes",
    )
    parser.add_argument(
        "--min-snr",
        type=float,
        default=DEFAULT_MIN_SNR,
        metavar="DB",
        help="the SNR that every output must reach, if need be with some layers kept finer (default: %(default)g)",
    )
    parser.add_argument(
        "--sample-rate",
        type=int,
        metavar="HZ",
        help="mark the input as audio samples at this rate, so that the model takes recordings and int16 PCM",
    )
    scale = "the model wants samples from -N to N (default: 32768 if its input is int16, or else 1)"
    parser.add_argument("--audio-scale", type=float, metavar="N", help=scale)
    group = parser.add_argument_group("how to read the file")
    for flag, parse, form, text in (
        ("--set", _assignment(float), "NAME=VALUE", "make an input a constant"),
        ("--shape", _assignment(_size), "NAME=A,B,...", "fix the sizes that an input leaves open"),
        ("--state", _state, "INPUT=OUTPUT", "an input that is this output of the step before; none: there is no more"),
        ("--fresh", _assignment(float), "NAME=VALUE", "what a state input starts from (default: 0)"),
    ):
        group.add_argument(flag, type=parse, action="append", default=[], metavar=form, help=f"{text}; repeatable")
    hop = "a step brings N new values; the rest of the input is the values before them"
    group.add_argument("--hop", type=_size, metavar="N", help=hop)
    window = "answer from the latest N steps alone, or with none, carry state on (default: as the file was trained)"
    group.add_argument("--window", type=_window, metavar="N|none", help=window)
    parser.set_defaults(run=run)


def _size(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from 1")
    return int(text)


def _window(text: str) -> int | str:
    return "none" if text.lower() == "none" else _size(text)


def _assignment(parse: Callable[[str], float]) -> Callable[[str], tuple[str, list[float]]]:
    def assignment(text: str) -> tuple[str, list[float]]:
        name, _, values = text.rpartition("=")
        with suppress(ValueError):
            if name:
                return name, [parse(value) for value in values.split(",")]
        raise argparse.ArgumentTypeError(f"found {text!r}; expected an input's name, = and numbers with commas")

    return assignment


def _state(text: str) -> tuple[str, str] | None:
    input, _, output = text.partition("=")
    if not (input and output) and text.lower() != "none":
        raise argparse.ArgumentTypeError(f"found {text!r}; expected INPUT=OUTPUT, or none")
    return (input, output) if output else None


def run(arguments: argparse.Namespace) -> None:
    from qlstm.convert import Options, convert_with_notes
    from qlstm.convert.audio_scale import with_audio_scale
    from qlstm.model.bundle import SUFFIX, write_bundle

    if arguments.output.suffix != SUFFIX:
        raise InvalidInput(f"the output is {str(arguments.output)!r}; expected a file named NAME{SUFFIX}")
    if arguments.calibrate and not arguments.precision:
        raise InvalidInput("found --calibrate without --precision; expected --precision int8, int8-weights or fp16")
    if not arguments.calibrate and (arguments.columns, arguments.channel, arguments.by) != (None, None, None):
        raise InvalidInput(
            "found --by, --columns or --channel without --calibrate; expected the files that they pick from"
        )
    if arguments.audio_scale is not None and arguments.sample_rate is None:
        raise InvalidInput("found --audio-scale without --sample-rate; expected both, for a model that takes audio")
    if arguments.sample_rate is not None and arguments.source.is_dir():
        raise InvalidInput("found --sample-rate for a recogniser; expected none, since it takes 16,000 Hz")
    if math.isnan(arguments.min_snr):
        raise InvalidInput("--min-snr is nan; expected a number of dB")
    options = Options(
        constants=dict(arguments.set),
        shapes=dict(arguments.shape),
        states=dict(filter(None, arguments.state)),
        fresh=dict(arguments.fresh),
        other_inputs_are_ports=None in arguments.state,
        hop=arguments.hop,
        window=arguments.window,
    )
    model, notes = convert_with_notes(arguments.source, options)
    for note in notes:
        print(f"{note}\n")
    if arguments.sample_rate is not None:
        model, note = with_audio_scale(model.with_audio(arguments.sample_rate), arguments.source, arguments.audio_scale)
        print(f"{note}\n")
    if arguments.precision:
        model = _change_precision(model, arguments)
    bundle = write_bundle(model, arguments.output)
    print(f"{summary(bundle)}\n\n{_step(model, arguments.hop)}\nWrote {arguments.output}")


def _step(model: Model, hop: int | None) -> str:
    if not model.sample_rate:
        size = model.input.size
        return f"A step takes {size:,} {'value' if size == 1 else 'values'}."
    step = f"A step takes {audio_step(model, model.sample_rate)}."
    return (
        step
        if hop or model.tokens
        else f"{step} If the model should move on by another number of samples, set it with --hop."
    )


def _change_precision(source: Model, arguments: argparse.Namespace) -> Model:
    from qlstm.convert.accuracy import convert_precision
    from qlstm.convert.quantize import check_source

    precision = arguments.precision
    check_source(source, precision)
    streams, columns = read_calibration(source, arguments)
    model, report = convert_precision(
        source,
        precision,
        streams,
        progress=bool(streams),
        channel_scales=arguments.channel_scales,
        min_snr=arguments.min_snr,
    )
    model = model.with_columns(columns)
    if report is None:
        print(f"{precision} holds the source exactly, so there is no error to measure.\n")
        return model
    print(f"{report}\n", flush=True)
    if report.snr < arguments.min_snr:
        raise InvalidModel(
            f"the SNR of {report.errors.outputs[0].name} in {precision} is {report.snr:.1f} dB; expected at least "
            f"{arguments.min_snr:g} dB, so no bundle was written. Keeping some layers finer does not reach that. "
            "Leave out --precision, or accept the error with a lower --min-snr"
        )
    return model
