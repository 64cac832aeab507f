"""The causal language model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import TokenStack
from .checkpoint import Architecture
from .config import DecoderConfig
from .mixing import Mixer, State


class LanguageModel(TokenStack, Architecture):
    """A causal stack with a vocabulary head."""

    config: DecoderConfig

    def __init__(self, config: DecoderConfig, cross: bool) -> None:
        super().__init__(config, causal=True, causal_taps=True, cross=cross)
        self.config = config
        self.head = nn.ParameterDict()
        if not config.tie_head:
            self.head["weight"] = torch.randn(config.vocab_size, config.width) * 0.02
        if config.head_bias:
            self.head["bias"] = torch.zeros(config.vocab_size)

    def _logits(self, hidden: Tensor) -> Tensor:
        weight = self.embedding.weight if self.config.tie_head else self.head["weight"]
        return F.linear(self.norm(hidden), weight, self.head["bias"] if self.config.head_bias else None)

    def _run(self, tokens: Tensor, mixer: Mixer) -> Tensor:
        return mixer.unpack(self._logits(self._hidden(self._checked(tokens, mixer), mixer)))


class Decoder(LanguageModel):
    """Token ids [batch, length] to logits [batch, length, vocab]. `padding_mask` is True at padding."""

    _kind = "decoder"
    _config_type = DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config, cross=False)

    def forward(self, tokens: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        return self._run(tokens, Mixer(tokens, padding_mask))

    def step(
        self, tokens: Tensor, state: State | None = None, padding_mask: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Continues from `state` with any number of new tokens."""
        mixer = Mixer(tokens, padding_mask, state)
        return self._run(tokens, mixer), mixer.state()
