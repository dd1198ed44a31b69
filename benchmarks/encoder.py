"""Time one step of a full-size recogniser's encoder: `python -m benchmarks.encoder BUNDLE... [--peer]`.

Each contender takes feature frames in pinned memory, gathers its state from scattered rows of a pool, and gives the
encoder's output in pinned memory. The peer is PyTorch in fp16 in a CUDA graph.
Each time is the middle of three medians.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.shapes import POOL_ROWS
from benchmarks.timing import measure
from qlstm import reference
from qlstm.convert.quantize.speech import search_layers
from qlstm.engine import FRESH_ROW, Pipeline, open_device
from qlstm.model import Array, Context, Model, Port, read_bundle
from qlstm.model.draft import Draft
from qlstm.model.wiring import FIRST_LAYER, labels_of

FRAMES, MELS, VOICES, CHECKED_STEPS = 9, 80, 3, 4
TOLERANCE = 0.2  # of the output's root mean square. In int8, a float that rounds to another code moves all after it.


def encoder_of(recogniser: Model) -> Model:
    """The layers between its latest feature frames and its search."""
    draft, layers = Draft.of(recogniser), list(enumerate(recogniser.layers, FIRST_LAYER))
    frames = max((layer.input.size % MELS == 0, n) for n, layer in layers if isinstance(layer, Context))[1]
    searching = {FIRST_LAYER + index for index in search_layers(recogniser)}
    read = {source for index in searching for source in recogniser.wiring.reads[index - FIRST_LAYER].sources}
    last = max(read - searching, key=lambda source: recogniser.signals[source].size)
    draft.inputs = {}
    draft.substitute(labels_of(frames, FRAMES * MELS), draft.add_input(Port("x", (FRAMES, MELS))))
    draft.outputs = {"encoder_out": labels_of(last, recogniser.signals[last].size)}
    return draft.model()


def _features(sessions: int, steps: int) -> Array:
    voices = np.random.default_rng(0).normal(-6, 2, (VOICES, steps, FRAMES * MELS)).astype(np.float32)
    return voices[np.arange(sessions) % VOICES]


def engine_step(pipeline: Pipeline, sessions: int, expected: Array) -> Callable[[], float]:
    rows = np.random.default_rng(0).permutation(pipeline.pool.allocate(pipeline.pool.free))
    pipeline.pool.release(rows)  # Only this runs on the pool.
    source, target, spare = np.full(sessions, FRESH_ROW), *rows[: 2 * sessions].reshape(2, -1)
    features, output = _features(sessions, CHECKED_STEPS).astype(np.float16), np.empty(0)

    def step(turn: int = 0) -> float:
        nonlocal source, target, spare, output
        batch = pipeline.batch(sessions, 1, True, True)
        batch.source[:], batch.target[:], batch.input[:, 0] = source, target, features[:, turn]
        start = time.perf_counter()
        batch.launch()
        batch.wait()
        batch.release()
        source, target, spare, output = target, spare, target, batch.output[:, 0]
        return time.perf_counter() - start

    for turn in range(CHECKED_STEPS):
        step(turn)
    errors = np.sqrt(np.square(output - expected[np.arange(sessions) % VOICES]).mean(axis=1))
    assert errors.max() <= TOLERANCE * np.sqrt(np.square(expected).mean()), errors.max()
    return step


def torch_step(sessions: int, compiled: bool) -> Callable[[], float]:
    import torch  # The peer is no dependency of the project.

    from benchmarks import cuda, transducer

    cuda.describe()
    sizes = transducer.Sizes()
    with torch.device(cuda.DEVICE), torch.no_grad():
        encoder = transducer.Encoder(sizes).half().eval().requires_grad_(False)
        hidden, cell = encoder.initial_state(POOL_ROWS)
    for layer in encoder.layers:
        layer.lstm.flatten_parameters()
        layer.lstm = transducer.SpelledOutLstm(layer.lstm) if compiled else layer.lstm
    features = _features(sessions, 1).astype(np.float16).reshape(sessions, FRAMES, MELS)
    rows = np.random.default_rng(0).permutation(POOL_ROWS)[:sessions]
    staging = cuda.Staging(rows, features, (sessions, 1, sizes.joiner))

    def run(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        output, hidden[:, rows], cell[:, rows] = encoder(x, hidden[:, rows], cell[:, rows])
        return output

    best = torch.compile(run, dynamic=False) if compiled else run

    @torch.no_grad()
    def enqueue() -> None:
        staging.upload()
        staging.download(best(staging.inputs, staging.rows))

    return partial(staging.call, cuda.capture(enqueue), features)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoder", description=__doc__)
    parser.add_argument("bundles", nargs="*", type=Path, help="recognisers from `qlstm convert`")
    parser.add_argument("--sessions", nargs="+", type=int, default=[1, 256, 4096])
    parser.add_argument("--peer", action="store_true", help="time PyTorch too, with cuDNN and with torch.compile")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each median (default: %(default)s)")
    args = parser.parse_args()
    contenders: dict[str, Callable[[int], Callable[[], float]]] = {}
    for path in args.bundles:
        model = encoder_of(read_bundle(path).model)
        expected = reference.run(model, _features(VOICES, CHECKED_STEPS).astype(np.float16))[:, -1]
        pipeline = Pipeline(open_device(), model, POOL_ROWS, max_work=max(args.sessions), precompile=False)
        contenders[path.stem] = partial(engine_step, pipeline, expected=expected)
    if args.peer:
        contenders["PyTorch with cuDNN"] = partial(torch_step, compiled=False)
        contenders["PyTorch, compiled"] = partial(torch_step, compiled=True)
    print("| Sessions | " + " | ".join(contenders) + " |\n" + "|--:" * (1 + len(contenders)) + "|")
    for sessions in args.sessions:
        steps = [make(sessions) for make in contenders.values()]
        times = [median(measure(step, args.seconds).median_us for _ in range(3)) for step in steps]
        print(f"| {sessions:,} | " + " | ".join(f"{each:,.0f}" for each in times) + " |", flush=True)


if __name__ == "__main__":
    main()
