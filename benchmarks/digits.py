"""The share of words that the recogniser of digits gets right in new voices: `python -m benchmarks.digits`.

It needs espeak-ng and flite. int8 is calibrated on the voices that the model was trained on.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from qlstm.convert import convert_file
from qlstm.convert.accuracy import convert_precision
from qlstm.convert.quantize.speech import edit_distance
from qlstm.engine import Pipeline, open_device
from qlstm.model import Array
from qlstm.tokens import text_of
from tests.support.spoken_digits import HELD_OUT_VOICES, TRAINING_VOICES, spoken_digits

FOLDER = Path(__file__).parents[1] / "tests/fixtures/digits"
WORDS, STEP = 5, 640


def _in_steps(recordings: list[Array]) -> Array:
    """With silence after each, up to one length."""
    length = (max(map(len, recordings)) // STEP + 1) * STEP
    return np.stack([np.pad(each, (0, length - len(each))).reshape(-1, STEP) for each in recordings])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.digits", description=__doc__)
    parser.add_argument("--words", type=int, default=2000, help="in each voice (default: %(default)s)")
    phrases, exact = parser.parse_args().words // WORDS, convert_file(FOLDER)
    calibration = _in_steps([spoken_digits(voice, 0)[0] for voice in (*TRAINING_VOICES[::9], *TRAINING_VOICES[-4:])])
    models = {"fp32": exact, "int8": convert_precision(exact, "int8", list(calibration))[0]}
    pipelines = [Pipeline(open_device(), model, precompile=False) for model in models.values()]
    print("| Voice | " + " | ".join(models) + " |\n|---|--:|--:|")
    for voice in HELD_OUT_VOICES:
        recordings, spoken = zip(*(spoken_digits(voice, seed, WORDS) for seed in range(phrases)), strict=True)
        shares = []
        for pipeline in pipelines:
            ids = pipeline.infer(_in_steps(list(recordings)))
            heard = [text_of(exact.tokens, each.ravel().tolist()).split() for each in ids]
            shares.append(1 - sum(map(edit_distance, spoken, heard)) / (phrases * WORDS))
        print(f"| {voice} | " + " | ".join(f"{share:.2%}" for share in shares) + " |", flush=True)


if __name__ == "__main__":
    main()
