"""The state of a model, with no weights: pages, rings, and convolution and delta-rule memory."""

from scanfold.cache.batch import Batch, Rows, Size
from scanfold.cache.conv import Conv
from scanfold.cache.delta import Delta
from scanfold.cache.paged import Paged
from scanfold.cache.ring import Ring, ring_capacity
from scanfold.cache.state import Error, State

__all__ = ["Batch", "Conv", "Delta", "Error", "Paged", "Ring", "Rows", "Size", "State", "ring_capacity"]
