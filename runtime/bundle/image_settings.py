"""How an image file becomes a vision model's input."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class ImageSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    size: int
    """The height, and the width too unless that is given."""
    width: int | None = None
    resize: int | tuple[int, int] | None = None
    """What the image is resized to before its centre is cut out: the shorter side, or the height and the width."""
    bgr: bool = False
    channels: int
    mean: list[float]
    std: list[float]
    resample: Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.width or self.size
