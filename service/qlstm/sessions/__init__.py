"""Sessions: their lifecycle, their order, and batching across them. Knows nothing of HTTP.

`Sessions` (service.py) queues jobs for the `Worker`, which owns the `SessionTable`. A job takes its sessions' turn
(turns.py), is checked (advance.py, chunks.py, lifecycle.py, bulk.py), runs on the device (batches.py) and yields
a `Change`. That applies before the answer goes out, and only once the store has synced it (commits.py), unless it is a
stream's step: those follow in checkpoints (checkpoints.py). claims.py brings sessions from the store, and residency.py
parks them. All waiting for the store is done by another thread (store_thread.py).

This file imports nothing, so that the command line can read the limits without loading OpenCL.
"""
