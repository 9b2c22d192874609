"""Runs an agent on each row of a table, with a run for each. docs/batches.md describes it."""

from workshop.engine.batches.batch import Batch
from workshop.engine.batches.opening import open_batch, resumed

__all__ = ["Batch", "open_batch", "resumed"]
