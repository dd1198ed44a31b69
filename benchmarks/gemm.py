"""Time `qlstm.Gemm` beside `torch._int_mm`, from a NumPy array to a new one: `python -m benchmarks.gemm`.

Both scale their sums to int8. PyTorch runs with pageable and with pinned memory, there in a CUDA graph, and the quicker
counts. Each time is the middle of three medians.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

from benchmarks.cuda import DEVICE, capture
from benchmarks.timing import measure
from qlstm import Gemm, reference
from qlstm.model import Array, FloatStage, GemmSpec

SHAPES = ("1x1024x1024", "256x1024x1024", "1000x2000x2000", "4096x1024x2048", "4096x1280x8192", "4096x4096x4096")
_FEWEST_ROWS = 32  # `torch._int_mm` takes no 16 rows or fewer.

Call = Callable[[Array], Array]


def _torch_calls(b: Array, rows: int, scale: float) -> dict[str, Call]:
    weights = torch.from_numpy(b.T.copy()).to(DEVICE).T
    operands = torch.zeros(max(rows, _FEWEST_ROWS), len(b), dtype=torch.int8, device=DEVICE)
    pinned_in = torch.zeros(rows, len(b), dtype=torch.int8, pin_memory=True)
    pinned_out = torch.zeros(rows, b.shape[1], dtype=torch.int8, pin_memory=True)

    def product(source: torch.Tensor) -> torch.Tensor:
        operands[:rows].copy_(source, non_blocking=True)
        return (torch._int_mm(operands, weights)[:rows] * scale).round_().clamp_(-128, 127).to(torch.int8)

    def pinned(a: Array) -> Array:
        pinned_in.copy_(torch.from_numpy(a))
        replay()
        torch.cuda.synchronize()
        return torch.empty(pinned_out.shape, dtype=torch.int8).copy_(pinned_out).numpy()

    replay = capture(lambda: pinned_out.copy_(product(pinned_in), non_blocking=True))
    return {"pageable": lambda a: product(torch.from_numpy(a)).cpu().numpy(), "pinned, in a graph": pinned}


def _seconds(call: Call, a: Array) -> float:
    start = time.perf_counter()
    call(a)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm", description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="MxKxN")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each median (default: %(default)s)")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    print("| M x K x N | µs | PyTorch's µs | Over PyTorch | Its way |\n|---|--:|--:|--:|---|")
    for shape in args.shapes:
        rows, depth, columns = map(int, shape.split("x"))
        a, b = (rng.integers(-127, 128, size, np.int8) for size in ((rows, depth), (depth, columns)))
        scale = float(np.float32(depth**-0.5 / 128))
        spec = GemmSpec(b, stage=FloatStage(multiplier=scale))
        calls, checked = {"qlstm": Gemm(spec), **_torch_calls(b, rows, scale)}, np.unique([0, rows // 2, rows - 1])
        times = {}
        for name, call in calls.items():
            # PyTorch rounds ties to even.
            np.testing.assert_allclose(call(a)[checked], reference.gemm(spec, a[checked]), atol=name != "qlstm")
            times[name] = median(measure(partial(_seconds, call, a), args.seconds).median_us for _ in range(3))
        ours, best = times.pop("qlstm"), min(times, key=times.__getitem__)
        print(f"| {rows:,} x {depth:,} x {columns:,} | {ours:,.0f} | {times[best]:,.0f} |", end="")
        print(f" {times[best] / ours:.2f}x | {best} |", flush=True)


if __name__ == "__main__":
    main()
