"""The original Transformer's layout, with MDHA in self-attention."""

from torch import Tensor

from .blocks import TokenStack
from .config import EncoderDecoderConfig
from .decoder import LanguageModel
from .mixing import Mixer


class EncoderDecoder(LanguageModel):
    """Source ids and target ids, each [batch, length], to logits for the next target token."""

    _kind = "encoder_decoder"
    _config_type = EncoderDecoderConfig
    config: EncoderDecoderConfig

    def __init__(self, config: EncoderDecoderConfig) -> None:
        super().__init__(config, cross=True)
        sizes = {"layers": config.encoder_layers, "vocab_size": config.source_vocab_size or config.vocab_size}
        self.encoder = TokenStack(config.model_copy(update=sizes), False, config.encoder_taps == "causal")

    def forward(
        self,
        source: Tensor,
        tokens: Tensor,
        source_padding_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Tensor:
        mixer = Mixer(tokens, padding_mask)
        mixer.memory = self._encode(source, Mixer(source, source_padding_mask))
        return self._run(tokens, mixer)

    def _encode(self, source: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor | None]:
        hidden = self.encoder._hidden(self.encoder._checked(source, mixer), mixer)
        return self.encoder.norm(hidden), mixer.real
