"""PyTorch layers and architectures, and ways to load them."""

from .attention import MultiDConvHeadAttention
from .config import DecoderConfig, EncoderConfig, EncoderDecoderConfig, VisionConfig
from .decoder import Decoder
from .encoder import Encoder
from .encoder_decoder import EncoderDecoder
from .gridmask import GridMask
from .mapping import map_decoder
from .mixing import State
from .sources import load_model
from .vision import ConvolutionalAttention, VisionTransformer

__all__ = [
    "ConvolutionalAttention",
    "Decoder",
    "DecoderConfig",
    "Encoder",
    "EncoderConfig",
    "EncoderDecoder",
    "EncoderDecoderConfig",
    "GridMask",
    "MultiDConvHeadAttention",
    "State",
    "VisionConfig",
    "VisionTransformer",
    "load_model",
    "map_decoder",
]
