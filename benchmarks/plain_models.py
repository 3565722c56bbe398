"""The deep coders as one would write them for PyTorch and Opacus: padded batches, stock layers.

They are the peers of `steps.py`, and the reference in the tests. Each returns all tasks' logits.
`arrange` puts its weights, or anything shaped like them, in the order of Epsilo's coder.
"""

import math

import torch
from torch import nn
from torch.nn.functional import elu, pad, scaled_dot_product_attention

from epsilo.models.layers import standardise
from epsilo.models.transformer import GAINS
from epsilo.study.encoders import make_encoder

PADDING = -1


class CNN(nn.Module):
    def __init__(self, coder):
        super().__init__()
        settings, (words, width) = coder.settings, coder.lexicon.weight.shape
        self.embedding = nn.Embedding(words, width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, settings.filters, size) for size in settings.widths
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.heads = nn.Linear(coder.heads.in_features, coder.heads.out_features)

    def forward(self, tokens):
        tokens = pad(tokens, (0, max(0, 8 - tokens.shape[1])), value=PADDING)
        embedded, pooled = self.embedding(tokens.clamp(min=0)).transpose(1, 2), []
        for convolution in self.convolutions:
            touches_padding = tokens[:, None, convolution.kernel_size[0] - 1 :] == PADDING
            windows = convolution(embedded).masked_fill(touches_padding, 0)
            pooled.append(windows.max(dim=2).values.relu())
        return self.heads(self.dropout(standardise(torch.cat(pooled, dim=1))))

    def arrange(self, of):
        filters = [of(c.weight).permute(2, 0, 1) for c in self.convolutions]
        others = [*(c.bias for c in self.convolutions), *self.heads.parameters()]
        return [*filters, *map(of, others), of(self.embedding.weight)]


class Block(nn.Module):
    def __init__(self, inputs, settings):
        super().__init__()
        self.target = nn.Embedding(settings.heads, settings.head_width)  # Opacus knows this layer
        self.projection = nn.Linear(inputs, 3 * settings.heads * settings.head_width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, items, real, members):  # [records, items, inputs] and [records, items]
        records, (heads, width) = len(items), self.target.weight.shape
        projected = self.dropout(elu(self.projection(items))).view(-1, members, 3, heads, width)
        real = real.view(-1, 1, 1, members)
        real = real | ~real.any(dim=3, keepdim=True)  # a line of padding is masked later
        attended = scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), attn_mask=real)
        target = self.target(torch.arange(heads, device=items.device).repeat(records, 1))
        target = target.repeat_interleave(len(attended) // records, dim=0)[:, :, None]
        pooled = scaled_dot_product_attention(target, attended, attended, attn_mask=real)
        return pooled.reshape(records, -1, heads * width)


class HiSAN(nn.Module):
    def __init__(self, coder):
        super().__init__()
        settings, (words, width) = coder.settings, coder.lexicon.weight.shape
        self.line = settings.line
        self.heads = nn.Linear(coder.heads.in_features, coder.heads.out_features)
        self.embedding = nn.Embedding(words, width)
        self.words, self.lines = Block(width, settings), Block(coder.heads.in_features, settings)

    def forward(self, tokens):
        tokens = pad(tokens, (0, -tokens.shape[1] % self.line), value=PADDING)
        embedded = self.embedding(tokens.clamp(min=0)) * math.sqrt(self.embedding.embedding_dim)
        lines = self.words(embedded, real := tokens != PADDING, self.line)
        report = self.lines(lines, real[:, :: self.line].contiguous(), lines.shape[1])
        return self.heads(report[:, 0])

    def arrange(self, of):
        return [of(parameter) for parameter in self.parameters()]


class Transformer(nn.Module):
    """For reports of one chunk, whose tokens include the tokenizer's markers."""

    def __init__(self, coder):
        super().__init__()
        self.heads = nn.Linear(coder.heads.in_features, coder.heads.out_features)
        self.gain = GAINS[coder.settings.train]
        self.encoder = make_encoder(coder.encoder.config.to_json_string())
        self.encoder.load_state_dict(coder.encoder.state_dict(), strict=False)
        self.encoder.requires_grad_(coder.settings.train == "all")
        for layer in self.encoder.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0  # as in Epsilo, and it lets attention take its fused kernel
        if coder.settings.train == "lora":
            from peft import LoraConfig, inject_adapter_in_model

            rank = coder.settings.rank
            lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=["query", "value"])
            inject_adapter_in_model(lora, self.encoder)

    def forward(self, tokens):
        real = tokens != PADDING
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        states = self.encoder(tokens.clamp(min=0), real, position_ids=places).last_hidden_state
        return self.heads(self.gain * standardise((states * real[..., None]).sum(dim=1)))

    def arrange(self, of):
        return [of(parameter) for parameter in self.parameters() if parameter.requires_grad]


def make_plain(coder):
    return {"mtcnn": CNN, "hisan": HiSAN, "transformer": Transformer}[coder.settings.kind](coder)


def pad_tokens(coder, corpus, records):
    """Return [records, longest]: the tokens that `coder` would read."""
    if coder.settings.kind == "transformer":
        texts = [coder.cut(corpus.subwords[record])[0][0].cpu() for record in records]
    else:
        texts = [torch.from_numpy(coder.lexicon.look_up(corpus, record)) for record in records]
    return nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=PADDING)
