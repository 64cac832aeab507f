"""The bidirectional text encoder."""

from torch import Tensor, nn

from .blocks import TokenStack
from .checkpoint import Architecture
from .config import EncoderConfig
from .mixing import Mixer


class Encoder(TokenStack, Architecture):
    """Token ids [batch, length] to hidden states, a pooled embedding or class scores."""

    _kind = "encoder"
    _config_type = EncoderConfig
    config: EncoderConfig

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config, causal=False, causal_taps=config.encoder_taps == "causal")
        self.config = config
        self.head = nn.Linear(config.width, len(config.labels)) if config.output == "scores" else None

    def forward(self, tokens: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        return self._run(tokens, Mixer(tokens, padding_mask, observer=self._observer))

    def _run(self, tokens: Tensor, mixer: Mixer) -> Tensor:
        hidden = self.norm(self._hidden(self._checked(tokens, mixer), mixer))
        if self.config.output == "hidden":
            return mixer.unpack(hidden)
        if self.config.pooling == "first":
            pooled = hidden[:, 0]
        elif mixer.real is None:
            pooled = hidden.mean(1)
        else:
            weights = mixer.real[..., None].to(hidden.dtype)
            pooled = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        return pooled if self.head is None else self.head(pooled)
