"""PyTorch layers and architectures, and ways to load them."""

from mdha.models.attention import MultiDConvHeadAttention
from mdha.models.config import DecoderConfig, EncoderConfig, EncoderDecoderConfig, VisionConfig
from mdha.models.decoder import Decoder
from mdha.models.encoder import Encoder
from mdha.models.encoder_decoder import EncoderDecoder
from mdha.models.gridmask import GridMask
from mdha.models.mapping import map_decoder
from mdha.models.mixing import State
from mdha.models.sources import load_model
from mdha.models.vision import ConvolutionalAttention, VisionTransformer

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
