"""Measure the ranges of a recipe's LSTMs on the first half of a recording, and write them to this folder."""

import argparse
import json
from pathlib import Path

from qlstm.convert.quantize import calibrate
from qlstm.convert.recipe import Recipe
from qlstm.files import read_streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the recipe, such as silero-vad")
    parser.add_argument("recording", type=Path, help="its second half is left for testing")
    arguments = parser.parse_args()

    recipe = Recipe.named(arguments.name)
    if not recipe.ranges_file:
        parser.error(f"{arguments.name} is served in float, and has no ranges")
    model = recipe.float_model(recipe.download())
    halves = [stream[: len(stream) // 2] for stream in read_streams(arguments.recording, model)]
    ranges = calibrate(model, halves, progress=True)
    lstms = [found for kind, found in zip(ranges.kinds, ranges.layers, strict=True) if kind == "lstm"]
    path = Path(__file__).with_name(recipe.ranges_file)
    path.write_text(json.dumps(lstms, indent=1) + "\n", encoding="utf-8")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
