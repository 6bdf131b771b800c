"""Layers as values, from which every family is assembled, and from which you can assemble your own."""

from scanfold.layers.attention import Attention
from scanfold.layers.block import Block
from scanfold.layers.gated_delta import GatedDelta
from scanfold.layers.layer import Layer, Mixer
from scanfold.layers.linear import Linear
from scanfold.layers.mlp import MLP
from scanfold.layers.model import Model
from scanfold.layers.norm import Norm
from scanfold.layers.rope import Rope
from scanfold.layers.short_conv import ShortConv

__all__ = ["MLP", "Attention", "Block", "GatedDelta", "Layer", "Linear", "Mixer", "Model", "Norm", "Rope", "ShortConv"]
