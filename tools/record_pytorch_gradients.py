"""Export small models with both of PyTorch's exporters, and record PyTorch's own gradients beside each.

    python tools/record_pytorch_gradients.py OUT [NAME...]      # with torch, onnxscript and transformers
    python -m tools.compare_gradients OUT                       # with devplace

The batch of the recording is not that of the export, so dynamic shapes are put to use.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

EXPORTERS = {
    "default": {},
    "unoptimized": {"optimize": False, "opset_version": 23},
    "legacy": {"dynamo": False, "do_constant_folding": False},
}
TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class Unrolled(nn.Module):
    """As a script, its loop and its list become ONNX's."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 4)

    def forward(self, x):
        state, outputs = torch.zeros(x.size(0), 4), []
        for step in range(x.size(1)):
            state = self.cell(torch.cat([x[:, step], state], 1)).tanh()
            outputs.append(state * 2 if step % 2 == 0 else state)
        return torch.stack(outputs, 1)


def packed(self, x):
    lengths = (x[:, :, 0] > -9).sum(1) - (x[:, 0, 0] > 0).long() * 2
    y, _ = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0]


def masked_attention(self, x):
    heads = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    is_seen = (x[:, None, None, :, 0] > 0) & (x[:, None, :, None, 1] > -0.5)
    return F.scaled_dot_product_attention(*heads.unbind(), attn_mask=is_seen)


def experts(self, x):
    shares, chosen = self.router(x).softmax(-1).topk(2)
    every = torch.einsum("bi,eio->beo", x, self.experts)
    return (every.gather(1, chosen[..., None].expand(-1, -1, 3)) * shares[..., None]).sum(1)


def messages(self, x):
    sources, targets = torch.tensor([0, 1, 2, 3, 3]), torch.tensor([1, 0, 0, 2, 0])
    sent, places = self.layer(x)[:, sources], targets[None, :, None].expand(x.size(0), -1, 4)
    return x.scatter_add(1, places, sent) + x.scatter_reduce(1, places, sent, "amax")


def written_in_place(self, x):
    y = self.layer(x).clone()
    y[:, 1:3] = y[:, :2] * 2
    y[:, 0, 1] += x[:, 1, 0]
    return y.roll(1, 1).flip(2).cumsum(1) + y.triu() + y.repeat_interleave(2, 1)[:, 1:5]


def statistics(self, x):
    y = self.layer(x)
    parts = [y.std(1), y.var(1), y.logsumexp(1), y.norm(3, 1), y.prod(1), y.sort(1)[0][:, 1], y.amax(1)]
    return torch.stack([*parts, torch.cdist(y, x).mean(1), F.cosine_similarity(x, y, 1), torch.atan2(x, y)[:, 0]])


def activations(self, x):
    y = self.layer(x)
    functions = (F.celu, F.mish, F.logsigmoid, F.softshrink, F.hardshrink, F.tanhshrink, F.hardtanh, F.softplus)
    return sum(function(y) for function in functions) + F.glu(y.repeat(1, 1, 2)) + y.abs().log1p() + y.remainder(0.7)


def resampled(self, x):
    y = self.conv(F.pad(x, (1, 1, 2, 0), "reflect"))
    y = F.interpolate(y, scale_factor=1.5, mode="bicubic") + F.interpolate(y, scale_factor=1.5)
    return F.pixel_shuffle(F.adaptive_avg_pool2d(F.lp_pool2d(y, 2, 2, 1), 4), 2)


def patches(self, x):
    columns = F.unfold(self.conv(x), 2, stride=2).tanh()
    return F.max_pool2d(F.fold(columns, (6, 6), 2, stride=2), 3, 2, ceil_mode=True)


def warped(self, x):
    grid = F.affine_grid(self.locate(x.mean((2, 3))).view(-1, 2, 3), x.shape, align_corners=True)
    return F.grid_sample(x, grid, "bicubic", "reflection", align_corners=True)


def embedded(model, **keywords):
    return Net(lambda self, x: self.model(inputs_embeds=x, **keywords)[0], model=model)


def seen(model):
    return Net(lambda self, x: self.model(x)[0], model=model)


def recurrent(kind, **options):
    return Net(lambda self, x: self.rnn(x)[0], rnn=kind(4, 3, batch_first=True, **options))


def layer(function):
    return Net(function, layer=nn.Linear(4, 4))


T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 4, "depths": [2], "num_heads": [2], "window_size": 4}
WAVES = {"conv_dim": (4, 4), "conv_stride": (3, 2), "conv_kernel": (4, 3), "num_conv_pos_embeddings": 4}
MODELS = {
    "stacked_lstm": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), (5, 4)),
    "relu_rnn": (lambda: recurrent(nn.RNN, nonlinearity="relu"), (5, 4)),
    "packed_gru": (lambda: Net(packed, rnn=nn.GRU(4, 3, bidirectional=True)), (5, 4)),
    "scripted_loop": (Unrolled, (5, 4)),
    "masked_attention": (lambda: Net(masked_attention, project=nn.Linear(4, 24)), (5, 4)),
    "decoder": (
        lambda: Net(
            lambda self, x: self.layer(x, x.flip(1)), layer=nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
        ),
        (5, 4),
    ),
    "experts": (lambda: Net(experts, router=nn.Linear(4, 5), experts=nn.Parameter(torch.randn(5, 4, 3))), (4,)),
    "messages": (lambda: layer(messages), (4, 4)),
    "written_in_place": (lambda: layer(written_in_place), (4, 4)),
    "statistics": (lambda: layer(statistics), (4, 4)),
    "activations": (lambda: layer(activations), (4, 4)),
    "resampled": (lambda: Net(resampled, conv=nn.Conv2d(2, 4, 3)), (2, 6, 6)),
    "patches": (lambda: Net(patches, conv=nn.ConvTranspose2d(2, 3, 3, 2, 1, 1)), (2, 3, 3)),
    "warped": (lambda: Net(warped, locate=nn.Linear(2, 6)), (2, 4, 5)),
    "spectrogram": (
        lambda: Net(
            lambda self, x: torch.view_as_real(
                torch.stft(self.layer(x), 8, 4, window=torch.hann_window(8), return_complex=True)
            ),
            layer=nn.Linear(20, 20),
        ),
        (20,),
    ),
    "t5": (lambda: embedded(hf.T5EncoderModel(hf.T5Config(**T5))), (5, 16)),
    "deberta": (
        lambda: embedded(
            hf.DebertaV2Model(
                hf.DebertaV2Config(relative_attention=True, pos_att_type=["c2p", "p2c"], vocab_size=9, **TINY)
            )
        ),
        (5, 16),
    ),
    "gemma": (
        lambda: embedded(
            hf.Gemma2Model(hf.Gemma2Config(num_key_value_heads=1, head_dim=8, vocab_size=9, **TINY)), use_cache=False
        ),
        (5, 16),
    ),
    "swin": (lambda: seen(hf.SwinModel(hf.SwinConfig(**SWIN))), (3, 16, 16)),
    "wav2vec2": (
        lambda: seen(hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **WAVES, **TINY))),
        (40,),
    ),
}


def record(name, exporter, folder):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model = make().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    options = dict(EXPORTERS[exporter])
    options["dynamic_axes" if exporter == "legacy" else "dynamic_shapes"] = {"x": {0: "batch"}}
    exported = torch.jit.script(model) if exporter == "legacy" and isinstance(model, Unrolled) else model
    folder.mkdir(parents=True, exist_ok=True)
    example = (torch.randn(2, *shape),)
    torch.onnx.export(
        exported, example, folder / "model.onnx", input_names=["x"], output_names=["y"], verbose=False, **options
    )
    x = torch.randn(3, *shape, requires_grad=True)
    y = model.eval()(x)
    y.backward(seed := torch.randn_like(y))
    arrays = {"x": x, "y": y, "y_grad": seed, "x_grad": x.grad}
    arrays |= {f"{key}_grad": weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    np.savez(folder / "recorded.npz", **{key: array.detach().numpy() for key, array in arrays.items()})


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in sys.argv[2:] or MODELS:
        for exporter in EXPORTERS:
            try:
                record(name, exporter, Path(sys.argv[1]) / f"{name}-{exporter}")
            except Exception as error:
                print(f"PyTorch cannot export {name} ({exporter}): {str(error).strip().splitlines()[0][:100]}")
