"""Sessions: their lifecycle, their order, and batching across them. Knows nothing of HTTP.

`Sessions` (service.py) queues jobs for the `Worker`, which owns the `SessionTable`. A job takes its sessions' turn
(turns.py), is checked (advance.py, chunks.py, lifecycle.py, bulk.py), runs in batches (scheduler.py, run.py) and yields
a `Change`, which the worker commits before the answer goes out. The `Keeper` writes it to the store first, unless it is
a stream's: those follow in checkpoints (checkpoints.py). residency.py brings sessions from the store and parks them.

This file imports nothing, so that the command line can read the limits without loading OpenCL.
"""
