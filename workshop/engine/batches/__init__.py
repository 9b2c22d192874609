"""A table through an agent, with a run for each row. docs/batches.md describes it."""

from workshop.engine.batches.batch import Batch
from workshop.engine.batches.opening import open_batch, resumed

__all__ = ["Batch", "open_batch", "resumed"]
