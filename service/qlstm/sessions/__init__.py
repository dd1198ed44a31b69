"""Sessions: their lifecycle, their order, and batching across them. Knows nothing of HTTP.

The API sees only interface.py, which `LocalSessions` (service.py) implements. Rows go through the queue's limits
(batching/intake.py) to the thread that owns the device and the `SessionTable`. There they take their sessions' turn
(turns.py), are checked (stepping.py), run on the device (batches.py) and yield a `Change`. That applies before the
answer goes out, and only once the store has synced it (durability/commits.py), unless it is a stream's step: those
follow in checkpoints. Other operations (lifecycle.py, opening.py) go the same way, but need no batch.

This file imports nothing, so that the command line can read the limits without loading OpenCL.
"""
