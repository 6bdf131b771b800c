"""The state of a model, with no weights: pages, rings, latents, and convolution and delta-rule memory."""

from scanfold.cache.batch import Batch, Rows, Size
from scanfold.cache.conv import Conv
from scanfold.cache.cursor import RingCursor, grow_ring, import_ring
from scanfold.cache.delta import Delta
from scanfold.cache.latent import LatentCache
from scanfold.cache.paged import Paged
from scanfold.cache.prefix import PrefixCache, resume, store
from scanfold.cache.radix import Match, Radix, allocate, evict, insert, match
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
    "Match",
    "PageTable",
    "Paged",
    "PrefixCache",
    "Radix",
    "Ring",
    "RingCursor",
    "Rows",
    "Size",
    "State",
    "allocate",
    "evict",
    "exclusive_prefix_sum",
    "grow_ring",
    "import_ring",
    "insert",
    "keep_latest",
    "match",
    "paged_append",
    "restore",
    "resume",
    "ring_capacity",
    "snapshot",
    "store",
]
