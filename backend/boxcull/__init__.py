"""Exact object-detection post-processing: decode, NMS and gather, on the GPU or in NumPy."""

from boxcull import heads, ops
from boxcull.detections import Detections, Frame
from boxcull.errors import InputError
from boxcull.settings import Settings
from boxcull.stages import postprocess

__all__ = ["Detections", "Frame", "InputError", "Settings", "heads", "ops", "postprocess"]
