"""A small causal transformer."""

import torch
from torch import Tensor, nn

from batchloom.models.base import check_sizes
from batchloom.models.language import LanguageModel

_ROTARY_BASE = 1e4  # the usual base of rotary embeddings: frequencies fall from 1 to about its inverse
_FEED_FORWARD_RATIO = 4  # the usual width of the feed-forward layer, as a multiple of `width`


class Transformer(LanguageModel):
    """A small causal transformer, `model=transformer`, for the batches of `LanguageModelDataModule`.

    Its position embeddings are rotary, so `seq_len` may change between runs. If batches have `position_ids`, attention
    stays within a document.

    Args:
        vocab_size: One more than the largest id.
        width: Features of each token.
        layers: Blocks of attention and a feed-forward network.
        heads: Attention heads. `width` must be a multiple of twice this number.
        dropout: The probability of dropout after attention and after the feed-forward network.
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay.
        sample_length: Tokens to generate and print after training.

    Example:
        >>> import torch
        >>> from batchloom.models.transformer import Transformer
        >>> model = Transformer(vocab_size=50, width=16, layers=1, heads=2)
        >>> model(torch.tensor([[1, 2, 3]])).shape
        torch.Size([1, 3, 50])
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
        check_sizes(width=width, layers=layers, heads=heads)
        if width % (2 * heads):
            raise ValueError(f"width={width} must be a multiple of twice heads={heads}.")
        self.save_hyperparameters()

        self.embed = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embed.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(_TransformerBlock(width, heads, dropout) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))
        self._pairs_per_head = width // heads // 2  # rotary embeddings rotate a head's features two at a time

    def forward(self, inputs: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """The logits of the token after each of `inputs`. `position_ids` count from 0 in each document."""
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        angles = self._rotary_angles(positions)
        attention_mask = None if position_ids is None else _document_mask(positions, position_ids)

        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x, angles, attention_mask)
        return self.head(x)

    def _rotary_angles(self, positions: Tensor) -> Tensor:
        """The angle for each position and each pair of a head's features."""
        pairs = torch.arange(self._pairs_per_head, device=positions.device)
        frequencies = _ROTARY_BASE ** (-pairs / self._pairs_per_head)
        return positions[:, None] * frequencies

    def _logits(self, batch: dict[str, Tensor], split: str, dataloader_idx: int) -> Tensor:
        return self(batch["inputs"], batch.get("position_ids"))

    def _next_logits(self, tokens: Tensor, state: int | None) -> tuple[Tensor, int]:
        # The state is the length of the context, which stays that of the prompt.
        context_length = len(tokens) if state is None else state
        logits = self(tokens[None, -context_length:])
        return logits[0, -1], context_length


class _TransformerBlock(nn.Module):
    """Causal self-attention and a feed-forward network, each with a norm before it and a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))  # to queries, keys and values
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, _FEED_FORWARD_RATIO * width),
            nn.GELU(),
            nn.Linear(_FEED_FORWARD_RATIO * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, angles: Tensor, attention_mask: Tensor | None) -> Tensor:
        projected = self.project(x).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)  # each (rows, heads, tokens, features)
        attended = nn.functional.scaled_dot_product_attention(
            _rotate(queries, angles),
            _rotate(keys, angles),
            values,
            attn_mask=attention_mask,
            is_causal=attention_mask is None,
        )
        joined_heads = attended.transpose(1, 2).flatten(2)

        x = x + self.merge(joined_heads)
        return x + self.feed_forward(x)


def _document_mask(positions: Tensor, position_ids: Tensor) -> Tensor:
    """Which keys each query may attend to: those from the start of its document up to itself.

    The shape is (rows, 1, queries, keys), since all heads share it.
    """
    distance = positions[:, None] - positions
    is_causal = distance >= 0
    in_same_document = distance <= position_ids[:, :, None]
    return (is_causal & in_same_document)[:, None]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Apply rotary position embeddings. A feature in the first half is paired with its like in the second."""
    first, second = x.chunk(2, dim=-1)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
