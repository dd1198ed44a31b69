"""Times the same work through each interface that users call, on a small input and a large one.

python -m benchmarks.interfaces AUDIO_BUNDLE...
"""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import qlstm
from benchmarks.interfaces import audio, readings
from benchmarks.interfaces.ways import Setting, Way, command
from benchmarks.server import running_server

RUNS = 3


def milliseconds(run: Callable[[], object], seconds: float) -> float:
    """The middle of three runs, each of which repeats a short call."""
    means = []
    for _ in range(RUNS):
        started, calls = time.perf_counter(), 0
        while (took := time.perf_counter() - started) < seconds or not calls:
            run()
            calls += 1
        means.append(took / calls)
    return statistics.median(means) * 1e3


def time_ways(ways: Iterator[Way], only: str, seconds: float) -> dict[str, float]:
    times, expected = {}, None
    for way in ways:
        if re.search(only, way.name):
            result = way.run()  # This also builds the kernels.
            if way.read:
                found = np.ravel(way.read(result))
                expected = found if expected is None else expected
                np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=way.name)
            times[way.name] = milliseconds(way.run, seconds)
    return times


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="*", type=Path, help="denoisers, detectors or recognisers")
    parser.add_argument("--work", default="", help="a pattern that picks the tables")
    parser.add_argument("--ways", default="", help="a pattern that picks their rows")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large inputs")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least that a run takes")
    arguments = parser.parse_args(argv)
    works: list[tuple[str, Callable[[Setting, Any], Iterator[Way]], str, int, int]] = [
        ("A sequence", readings.sequences, "steps", 1, 90_007),
        ("A fleet", readings.fleets, "sessions", 7, 7_993),
        ("A conversion", readings.conversions, "rows", 503, 90_007),
    ]
    works += [(each.stem, partial(audio.recordings, name=each.stem), "s", 2, 113) for each in arguments.bundles]
    with tempfile.TemporaryDirectory() as scratch, asyncio.Runner() as runner:
        (models := Path(scratch, "models")).mkdir()
        for bundle in arguments.bundles:
            (models / bundle.name).symlink_to(bundle.resolve())
        readings.write_onnx(source := Path(scratch, f"{readings.NAME}.onnx"))
        command("convert", source, "-o", models / f"{readings.NAME}.safetensors")
        with running_server(models) as (url, _), qlstm.Client(url) as client:
            setting = Setting(Path(scratch), url, client, qlstm.AsyncClient(url), runner.get_loop())
            for title, ways, unit, small, large in works:
                if re.search(arguments.work, title):
                    sizes = small, max(small, int(large * arguments.scale))
                    columns = [time_ways(ways(setting, size), arguments.ways, arguments.seconds) for size in sizes]
                    print(f"\n| {title} |", *(f"{size:,} {unit}, ms |" for size in sizes), end="\n|---|--:|--:|\n")
                    for name in columns[0]:
                        print(f"| {name} |", *(f"{times[name]:,.2f} |" for times in columns), flush=True)
            runner.run(setting.async_client.close())


if __name__ == "__main__":
    main()
