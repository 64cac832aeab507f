"""How an image file becomes a vision model's input."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class ImageSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    size: int
    channels: int
    mean: list[float]
    std: list[float]
    resample: Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
