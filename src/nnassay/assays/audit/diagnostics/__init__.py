"""What is measured of a trained network. One file holds each diagnostic."""

from nnassay.assays.audit.diagnostics._measuring import (
    Fetch,
    accuracy_rows,
    health_rows,
    history_rows,
    layer_rows,
    shuffled,
)

__all__ = ["Fetch", "accuracy_rows", "health_rows", "history_rows", "layer_rows", "shuffled"]
