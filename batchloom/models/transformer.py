"""A small causal transformer."""

import torch
from torch import Tensor, nn

from batchloom.errors import check_integer
from batchloom.models.language import LanguageModel


class Transformer(LanguageModel):
    """Its positions are rotary, so `seq_len` may change. With `position_ids`, attention stays within a document.

    Args:
        vocab_size: One more than the largest id.
        width: Features of each token.
        layers: Blocks of attention and a feed-forward network.
        heads: Attention heads. Each takes an even share of `width`.
        dropout: On each block's two outputs.
        lr: The peak learning rate.
        weight_decay: For AdamW.
        sample_length: Tokens to generate and print after training.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int = 96,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        lr: float = 0.005,
        weight_decay: float = 0.1,
        sample_length: int = 400,
    ) -> None:
        super().__init__()
        for name, size in {"width": width, "layers": layers, "heads": heads}.items():
            check_integer(name, size)
        if width % (2 * heads):
            raise ValueError(f"width={width} must be a multiple of twice heads={heads}.")
        self.save_hyperparameters()
        self.embed = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embed.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))
        self._pairs = width // heads // 2

    def forward(self, inputs: Tensor, position_ids: Tensor | None = None) -> Tensor:
        steps, visible = torch.arange(inputs.shape[1], device=inputs.device), None
        if position_ids is not None:
            back = steps[:, None] - steps
            visible = ((back >= 0) & (back <= position_ids[:, :, None]))[:, None]
        angles = steps[:, None] * 1e4 ** (-torch.arange(self._pairs, device=inputs.device) / self._pairs)
        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x, angles, visible)
        return self.head(x)

    def _logits(self, batch: dict[str, Tensor], stream: str) -> Tensor:
        return self(batch["inputs"], batch.get("position_ids"))

    def _next_logits(self, tokens: Tensor, state: int | None) -> tuple[Tensor, int]:
        context = state or len(tokens)  # as long as the prompt
        return self(tokens[None, -context:])[0, -1], context


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, angles: Tensor, visible: Tensor | None) -> Tensor:
        queries, keys, values = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            _rotated(queries, angles), _rotated(keys, angles), values, visible, is_causal=visible is None
        )
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (left, right), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)
