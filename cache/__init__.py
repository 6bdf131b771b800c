"""The state of a model, with no weights: pages, rings, latents, and convolution and delta-rule memory."""

from scanfold.cache.batch import Batch, Rows, Size
from scanfold.cache.conv import Conv
from scanfold.cache.cursor import RingCursor, grow_ring, import_ring
from scanfold.cache.delta import Delta
from scanfold.cache.latent import LatentCache
from scanfold.cache.paged import Paged
from scanfold.cache.ragged import PageTable, exclusive_prefix_sum, paged_append
from scanfold.cache.ring import Ring, keep_latest, ring_capacity
from scanfold.cache.slots import restore, snapshot
from scanfold.cache.state import Error, State

__all__ = [
    "Batch",
    "Conv",
    "Delta",
    "Error",
    "LatentCache",
    "PageTable",
    "Paged",
    "Ring",
    "RingCursor",
    "Rows",
    "Size",
    "State",
    "exclusive_prefix_sum",
    "grow_ring",
    "import_ring",
    "keep_latest",
    "paged_append",
    "restore",
    "ring_capacity",
    "snapshot",
]
