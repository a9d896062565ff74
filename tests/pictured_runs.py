"""Runs whose first picture is tested. Each comes with the modules of its main path."""

import math

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tracelab

WIDTHS = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
LAYERS = WIDTHS | {"num_hidden_layers": 4}
WORDS = {"vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BOTH_SIDES = {"d_model": 128, "encoder_layers": 4, "decoder_layers": 4} | {
    f"{side}_{size}": number
    for side in ("encoder", "decoder")
    for size, number in (("ffn_dim", 128), ("attention_heads", 2))
}
RUNS = {}


def pictured(*main_path):
    def register(make):
        RUNS[make.__name__] = make, main_path
        return make

    return register


def text(length=7, **more):
    ids = torch.randint(3, 1000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | more


def labels(length=7):
    return torch.randint(3, 1000, (1, length))


def forward(model, **inputs):
    model.eval()
    return tracelab.trace(lambda: model(**inputs))


def generate(model, inputs, **options):
    model.eval()
    return tracelab.trace(lambda: model.generate(**inputs, max_new_tokens=5, **options))


def small_gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=128, n_head=2, n_layer=6, **WORDS))


def small_t5():
    sizes = {"d_model": 128, "d_kv": 64, "d_ff": 128, "num_heads": 2, "num_layers": 6}
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes, **WORDS))


@pictured("transformer.wte", "transformer.ln_f", "lm_head")
def gpt2():
    return forward(small_gpt2(), **text(labels=labels()))


@pictured("model.embed_tokens", "model.layers.0", "lm_head")
def llama():
    return forward(hf.LlamaForCausalLM(hf.LlamaConfig(**LAYERS, **WORDS)), **text())


@pictured("model.embed_tokens", "model.layers.0", "lm_head")
def mixtral():
    config = hf.MixtralConfig(num_key_value_heads=2, num_local_experts=3, **LAYERS, **WORDS)
    return forward(hf.MixtralForCausalLM(config), **text(output_hidden_states=True))


@pictured("bert.embeddings", "bert.encoder", "classifier")
def bert():
    model = hf.BertForSequenceClassification(hf.BertConfig(**LAYERS, **WORDS))
    return forward(model, **text(labels=torch.tensor([1])))


@pictured("encoder", "decoder", "lm_head")
def t5():
    return forward(small_t5(), **text(11, labels=labels(6)))


@pictured("model.encoder", "model.decoder", "lm_head")
def bart():
    model = hf.BartForConditionalGeneration(hf.BartConfig(**BOTH_SIDES, **WORDS))
    return forward(model, **text(labels=labels(6)))


@pictured("vit.embeddings", "classifier")
def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **LAYERS))
    return forward(model, pixel_values=torch.randn(1, 3, 32, 32))


@pictured("resnet.embedder", "resnet.encoder", "classifier")
def resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[2] * 4)
    return forward(hf.ResNetForImageClassification(config), pixel_values=torch.randn(1, 3, 64, 64))


@pictured("vision_model", "text_model")
def clip():
    config = hf.CLIPConfig(text_config=LAYERS | WORDS, vision_config=LAYERS | {"image_size": 64})
    return forward(hf.CLIPModel(config), **text(pixel_values=torch.randn(1, 3, 64, 64)))


@pictured("encoder", "decoder")
def torch_transformer():
    model = nn.Transformer(128, 2, 4, 4, 128, batch_first=True)
    return tracelab.trace(model, (torch.randn(2, 9, 128), torch.randn(2, 7, 128)))


class UNet(nn.Module):
    def __init__(self, widths=(3, 8, 16, 32)):
        super().__init__()

        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())

        self.down = nn.ModuleList(map(block, widths, widths[1:]))
        self.middle = block(32, 32)
        self.up = nn.ModuleList([block(64, 16), block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x := down(x))
            x = F.max_pool2d(x, 2)
        x = self.middle(x)
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


@pictured("down.0", "middle", "up.0", "head")
def unet():
    return tracelab.trace(UNet(), torch.randn(2, 3, 16, 16))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(1000, 16), nn.LSTM(16, 32, 2, batch_first=True)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(32, 5)

    def forward(self, ids):
        states, last = self.lstm(self.embedding(ids))
        return self.head(self.dropout(states)), last


@pictured("embedding", "lstm", "head")
def lstm():
    return tracelab.trace(Tagger(), labels())


@pictured("transformer", "lm_head")
def gpt2_generates():
    return generate(small_gpt2(), text())


@pictured("transformer", "lm_head")
def gpt2_searches_beams():
    return generate(small_gpt2(), text(), num_beams=2)


@pictured("encoder", "decoder", "lm_head")
def t5_generates():
    return generate(small_t5(), text(11))


@pictured("0", "2")
def loop_with_validation():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(48, 8), torch.randint(3, (48,)))
    loader = torch.utils.data.DataLoader(data, 16)
    with tracelab.record() as t:
        for _ in range(2):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                sum((model(x).argmax(1) == y).sum().item() for x, y in loader)
    return t


@pictured("transformer.h.3.mlp.c_fc")
def nan_deep_in_a_model():
    model = small_gpt2()
    model.transformer.h[3].mlp.c_fc.weight.data[0, 0] = math.nan
    return forward(model, **text())


@pictured()
def nan_deep_in_a_decoder():
    model = small_t5()
    model.decoder.block[4].layer[1].EncDecAttention.v.weight.data[0, 0] = math.nan
    return generate(model, text(11))


@pictured("0", "35")
def many_unlike_layers():
    kinds = [nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Softsign, nn.Mish, nn.SELU, nn.CELU]
    layers = [layer for kind in kinds * 2 for layer in (nn.Linear(8, 8), kind())]
    return tracelab.trace(nn.Sequential(*layers), torch.randn(2, 8), backward=False)


@pictured()
def attention_by_hand():
    x, target = torch.randn(3, 2), torch.tensor([1.0, 0.0])
    Wq, Wk, Wv = (torch.randn(2, 2, requires_grad=True) for _ in range(3))
    future = torch.ones(3, 3).triu(1).bool()
    with tracelab.record() as t:
        q = x @ Wq
        k = x @ Wk
        v = x @ Wv
        scores = q @ k.T / math.sqrt(2)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        out = weights @ v
        loss = ((out[-1] - target) ** 2).sum()
        loss.backward()
    return t
