"""Tells a request, and the metrics, how much of its input was clipped to the model's calibrated range."""

from qlstm.api.service import Service
from qlstm.model import Array
from qlstm.model.clipping import count_clipped, input_bounds
from qlstm.sessions.batching.jobs import Outcome, Status
from qlstm.sessions.catalog.versions import ServedModel


async def clipped_field(service: Service, served: ServedModel, values: Array) -> dict[str, int]:
    """For the reply to whole steps that have applied. `values` are as they were sent."""
    if not _may_clip(served, values):
        return {}
    counts = await service.codec.convert(lambda rows: count_clipped(served.model, rows), values[None])
    return {"clipped": counts.item()} if _note(service, served, counts) else {}


async def clipped_rows(service: Service, served: ServedModel, values: Array, outcome: Outcome) -> Array | None:
    """The count of each row of steps [B,T,I] or chunks [B,N], or None if all are 0. A refused row's is 0."""
    if not _may_clip(served, values):
        return None
    starts = outcome.buffered - values.shape[1] if values.ndim == 2 else 0
    starts %= served.model.input.size
    counts = await service.codec.convert(lambda rows: count_clipped(served.model, rows, starts), values)
    counts[outcome.status > Status.REPEATED] = 0
    return counts if _note(service, served, counts) else None


def _may_clip(served: ServedModel, values: Array) -> bool:
    return served.model.is_real(values) and input_bounds(served.model) is not None


def _note(service: Service, served: ServedModel, counts: Array) -> int:
    total = int(counts.sum())
    service.sessions.metrics.clipped.labels(served.name).inc(total)
    return total
