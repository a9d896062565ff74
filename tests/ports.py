"""Rewrites of GPT-2, a Llama and a ResNet, as people port them. Each can plant a fault.

A port takes the weights of a transformers model. It has other names, other projections and other
layouts. A line that ends in a comment with a fault's name is a fair place to blame for it.
"""

import inspect
import math

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F


def randomised(model):
    """Fresh models have zero biases and tiny activations, which would hide most faults."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.dim() > 1 and tensor.is_floating_point():
            tensor.data.normal_(
                0, 0.1 if "embed" in name or "wte" in name else tensor[0].numel() ** -0.5
            )
        elif "inv_freq" not in name and tensor.is_floating_point():
            tensor.data.add_(0.3 * torch.rand_like(tensor))
    return model.eval()


def gpt2(**options):
    sizes = {"vocab_size": 97, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 16}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return randomised(hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **ids, **options)))


def llama(**options):
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    return randomised(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **options)))


def resnet():
    sizes = {
        "embedding_size": 8,
        "hidden_sizes": [8, 16, 16],
        "depths": [1, 1, 1],
        "num_labels": 10,
    }
    return randomised(hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, layer_type="basic")))


def fair_lines(fault):
    lines = inspect.getsource(inspect.getmodule(fair_lines)).splitlines()
    return {n for n, line in enumerate(lines, 1) if fault in line.partition("  # ")[2].split(", ")}


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def copied(tensor):
    return nn.Parameter(tensor.detach().clone())


class NanoBlock(nn.Module):
    def __init__(self, block, heads, fault):
        super().__init__()
        self.fault, self.heads = fault, heads
        norms = (block.ln_1.weight, block.ln_1.bias, block.ln_2.weight, block.ln_2.bias)
        self.gain, self.shift, self.gain2, self.shift2 = map(copied, norms)
        fused = block.attn.c_attn
        weights, biases = list(fused.weight.T.chunk(3)), fused.bias.chunk(3)
        weights[1] = weights[1] + 0.01 * (fault == "key weights")
        self.query, self.key, self.value = map(linear, weights, biases)
        out, up, down = block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        self.out = linear(out.weight if fault == "transposed" else out.weight.T, out.bias)
        self.up = linear(
            up.weight.T.flip(0) if fault == "permuted" else up.weight.T,
            up.bias.flip(0) if fault == "permuted" else up.bias,
        )
        self.down = linear(down.weight.T, None if fault == "no bias" else down.bias)

    def forward(self, x):
        fault, (batch, length, width) = self.fault, x.shape
        centred = x - x.mean(-1, keepdim=True)
        variance = x.var(-1, keepdim=True, unbiased=fault == "unbiased")  # unbiased
        spread = torch.sqrt(variance + (1e-3 if fault == "eps" else 1e-5))  # eps
        h = centred / spread * self.gain + self.shift
        q = self.query(h).view(batch, length, self.heads, -1).transpose(1, 2)
        k = self.key(h).view(batch, length, self.heads, -1).transpose(1, 2)  # key weights
        v = self.value(h).view(batch, length, self.heads, -1).transpose(1, 2)
        scores = q @ k.mT
        scores = scores / math.sqrt(width if fault == "scale" else q.size(-1))  # scale
        is_later = torch.ones(length, length, dtype=torch.bool).triu(1 + (fault == "mask"))
        scores = scores.masked_fill(is_later, -1e9)  # mask
        weights = scores.softmax(-2 if fault == "softmax axis" else -1)  # softmax axis
        mixed = weights @ v
        mixed = mixed if fault == "heads" else mixed.transpose(1, 2)
        mixed = mixed.reshape(batch, length, width)  # heads
        x = (h if fault == "residual" else x) + self.out(mixed)  # transposed, residual
        eps = 1e-2 if fault == "norm" else 1e-5
        h = F.layer_norm(x, [width], self.gain2, self.shift2, eps)  # norm
        h = self.up(h)  # permuted
        h = F.gelu(h, approximate="none" if fault == "exact gelu" else "tanh")  # exact gelu
        h = h.detach() if fault == "detach" else h  # detach
        return x + self.down(h)  # no bias


class NanoGPT(nn.Module):
    """Split projections, nn.Linear for Conv1D, a norm and attention by hand, and an untied head."""

    def __init__(self, model, fault=None):
        super().__init__()
        body, heads = model.transformer, model.config.n_head
        self.tokens, self.places = copied(body.wte.weight), copied(body.wpe.weight)
        blocks = (NanoBlock(b, heads, fault if n == 1 else None) for n, b in enumerate(body.h))
        self.layers = nn.Sequential(*blocks)
        self.last = nn.LayerNorm(len(body.ln_f.weight))
        self.last.load_state_dict(body.ln_f.state_dict())
        self.head = linear(model.lm_head.weight)

    def forward(self, tokens):
        x = self.tokens[tokens] + self.places[: tokens.size(1)]
        return self.head(self.last(self.layers(x)))


class FusedLayer(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        self.fault, attention, mlp = fault, layer.self_attn, layer.mlp
        # Meta's layout pairs neighbouring channels, where transformers pairs the two halves.
        q, k = (
            p.weight.view(-1, 2, 4, 32).transpose(1, 2).flatten(0, 2)
            for p in (attention.q_proj, attention.k_proj)
        )
        self.qkv = copied(
            torch.cat([q, k, attention.v_proj.weight * (1.05 if fault == "value weights" else 1)]).T
        )
        self.wo = copied(attention.o_proj.weight.T)
        self.w13, self.w2 = (
            linear(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])),
            linear(mlp.down_proj.weight),
        )
        self.first, self.second = (
            copied(layer.input_layernorm.weight),
            copied(layer.post_attention_layernorm.weight),
        )

    def rotate(self, x):
        speeds = (5e5 if self.fault == "theta" else 1e4) ** (-torch.arange(0, 8, 2) / 8)
        turns = torch.polar(torch.ones(1), torch.arange(len(x))[:, None, None, None] * speeds)
        pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)).contiguous())  # theta
        return torch.view_as_real(pairs * turns).flatten(-2)  # theta

    def forward(self, x):
        fault = self.fault
        h = F.rms_norm(x, [32], self.first, 1e-3 if fault == "rms eps" else 1e-6)  # rms eps
        q, k, v = (h @ self.qkv).unflatten(-1, (8, 8)).split([4, 2, 2], 2)  # value weights
        q, k = self.rotate(q), self.rotate(k)
        k = k.repeat(1, 1, 2, 1) if fault == "groups" else k.repeat_interleave(2, 2)  # groups
        v = v.repeat_interleave(2, 2)
        scores = torch.einsum("qbhd,kbhd->bhqk", q * 8**-0.5, k)  # groups
        if fault != "no mask":
            scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
        weights = scores.softmax(-1)  # no mask
        x = x + torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2) @ self.wo
        gate, up = self.w13(F.rms_norm(x, [32], self.second, 1e-6)).chunk(2, -1)
        gate, up = (up, gate) if fault == "swapped" else (gate, up)
        gate = F.gelu(gate) if fault == "gelu" else F.silu(gate)  # swapped, gelu
        return x + self.w2(gate * up)


class FusedLlama(nn.Module):
    """Fused projections, complex rotations, einsum attention, and positions before samples."""

    def __init__(self, model, fault=None):
        super().__init__()
        body = model.model
        self.table, self.gain = copied(body.embed_tokens.weight), copied(body.norm.weight)
        layers = (FusedLayer(each, fault if n == 1 else None) for n, each in enumerate(body.layers))
        self.layers, self.head = nn.Sequential(*layers), linear(model.lm_head.weight)

    def forward(self, tokens):
        x = self.layers(F.embedding(tokens.T, self.table))
        return self.head(F.rms_norm(x, [32], self.gain, 1e-6)).transpose(0, 1)


class Folded(nn.Module):
    """A convolution with its batch norm folded in. It takes and gives channels last."""

    def __init__(self, layer, fault=None):
        super().__init__()
        conv, norm = layer.convolution, layer.normalization
        scale = (
            norm.weight / (norm.running_var + (0.05 if fault == "folded eps" else norm.eps)).sqrt()
        )
        weight = conv.weight.mT if fault == "kernel" else conv.weight
        self.weight = copied(weight * scale[:, None, None, None])
        self.bias = copied(norm.bias - norm.running_mean * scale)
        self.stride, self.padding = conv.stride, conv.padding

    def forward(self, x):
        x = x.permute(0, 3, 1, 2)
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)  # folded eps, kernel
        return x.permute(0, 2, 3, 1).contiguous()


class FoldedBlock(nn.Module):
    def __init__(self, block, fault):
        super().__init__()
        self.fault, self.one, self.two = (
            fault,
            Folded(block.layer[0], fault),
            Folded(block.layer[1]),
        )
        self.skip = (
            Folded(block.shortcut) if hasattr(block.shortcut, "convolution") else nn.Identity()
        )

    def forward(self, x):
        h = self.one(x)
        h = F.leaky_relu(h) if self.fault == "leaky" else h.clamp(min=0)  # leaky
        h = self.two(h)
        h = h.relu() if self.fault == "early relu" else h  # early relu
        return (h + self.skip(x)).relu()


class FoldedResNet(nn.Module):
    def __init__(self, model, fault=None):
        super().__init__()
        blocks = [stage.layers[0] for stage in model.resnet.encoder.stages]
        self.stem = Folded(model.resnet.embedder.embedder)
        self.layers = nn.Sequential(
            *(FoldedBlock(b, fault if n == 1 else None) for n, b in enumerate(blocks))
        )
        self.head = linear(model.classifier[1].weight, model.classifier[1].bias)

    def forward(self, images):
        x = self.stem(images.permute(0, 2, 3, 1)).relu()
        x = F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
        return self.head(self.layers(x).mean((1, 2)))
