"""Runs jobs away from the main process: in local processes, or on Ray."""

from nnassay.runs.workers._cluster import current_cluster, on_ray
from nnassay.runs.workers._home import folder_here
from nnassay.runs.workers._pool import Pool, processes

__all__ = ["Pool", "current_cluster", "folder_here", "on_ray", "processes"]
