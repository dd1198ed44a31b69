"""`qlstm devices`: the OpenCL devices, whether each works, and which one is the default."""

from __future__ import annotations

import argparse
from textwrap import indent


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    subparsers.add_parser("devices", help="list the OpenCL devices and try each one").set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.engine import list_devices, open_device, probe_device

    for info in list_devices():
        print(
            f"{info.index}  {info.kind:<5}  {info.name} ({info.platform}), "
            f"{info.compute_units} compute units, {info.memory_bytes / 2**30:.1f} GiB"
        )
        if problem := probe_device(info):
            print(indent(f"unusable: {problem}", "   "))
    # With no usable device this raises the error that names the fix.
    default = open_device()
    print(f"\nThe default is device {default.info.index}, with the {default.kernels} kernels; --device picks another.")
