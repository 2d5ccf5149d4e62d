"""Pairs of computations whose relation is known by construction, in any of three dtypes.

`PAIRS[name]` is a builder and its truth. `built(name, dtype, seed)` gives (reference, candidate,
inputs).
"""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SAME, OTHER_MATHS, LESS_ACCURATE = "same", "other maths", "less accurate"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PAIRS = {}


def pair(truth):
    def register(builder):
        PAIRS[builder.__name__] = builder, truth
        return builder

    return register


def built(name, dtype, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return PAIRS[name][0](dtype)


def noise(dtype, *shape, scale=1.0):
    return (scale * torch.randn(shape)).to(dtype)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.fused = False

    def forward(self, h):
        q, k, v = self.qkv(self.norm1(h)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(h.shape[1], h.shape[1], dtype=torch.bool).triu(1)
            scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
            mixed = scores.softmax(-1) @ v
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        return h + self.mlp(self.norm2(h))


class Transformer(nn.Module):
    def __init__(self, depth=2, width=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, width), nn.Linear(width, 40)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, ids):
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h)
        return self.head(h)


def transformers(dtype, depth=2):
    model = Transformer(depth).to(dtype).eval()
    return model, copy.deepcopy(model), (torch.randint(40, (3, 10)),)


class LowRank(nn.Module):
    def __init__(self, base, scale=2.0):
        super().__init__()
        self.base, self.scale = base, scale
        dtype = base.weight.dtype
        self.down = nn.Parameter(noise(dtype, 4, base.in_features, scale=0.2))
        self.up = nn.Parameter(noise(dtype, base.out_features, 4, scale=0.1))

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.down.T @ self.up.T)

    def merged(self, scale=None):
        layer = copy.deepcopy(self.base)
        update = (scale or self.scale) * self.up.float() @ self.down.float()
        layer.weight.data = (layer.weight.float() + update).to(layer.weight.dtype).detach()
        return layer


def adapted(dtype, scale=None, depth=2):
    model, merged, inputs = transformers(dtype, depth)
    for block, other in zip(model.blocks, merged.blocks, strict=True):
        block.qkv = LowRank(block.qkv)
        other.qkv = block.qkv.merged(scale)
    return model, merged, inputs


def rms_norm(x, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def in_numpy(x, eps):
    a = x.float().numpy()
    return torch.from_numpy(a / np.sqrt((a * a).mean(-1, keepdims=True) + np.float32(eps))).to(x)


@torch.library.custom_op("match_pairs::swish", mutates_args=())
def swish_kernel(x: torch.Tensor, slope: float) -> torch.Tensor:
    return (x.float() * (slope * x.float()).sigmoid()).to(x.dtype)


def gradients_of(dtype, loss_of_logits, pieces):
    net = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 5)).to(dtype)

    def gradients(x, y, pieces, loss):
        with torch.enable_grad():
            for a, b in zip(x.split(pieces), y.split(pieces), strict=True):
                loss(net(a).float(), b, len(y)).backward()
        return {name: each.grad for name, each in net.named_parameters()}

    def whole(x, y):
        net.zero_grad()
        return gradients(x, y, len(y), lambda z, b, _: F.cross_entropy(z, b))

    def accumulated(x, y):
        net.zero_grad()
        return gradients(x, y, pieces, loss_of_logits)

    return whole, accumulated, (noise(dtype, 100, 12), torch.randint(5, (100,)))


def recurrence(dtype, lag):
    def loop(x, gate):
        states = [x[:, 0]]
        for t in range(1, x.shape[1]):
            states.append(gate[:, t].sigmoid() * states[-1] + x[:, t])
        return torch.stack(states, 1)

    def scan(x, gate):
        logs = F.logsigmoid(gate.float()).roll(lag, 1).cumsum(1)
        decay = (logs[:, :, None] - logs[:, None]).masked_fill(
            torch.ones(12, 12, dtype=torch.bool).triu(1), -math.inf
        )
        return (decay.exp() @ x.float()[..., None])[..., 0].to(x.dtype)

    return loop, scan, (noise(dtype, 16, 12), noise(dtype, 16, 12) + 2)


def routed(dtype, renormalised):
    gate, experts = noise(dtype, 16, 6, scale=0.3), noise(dtype, 6, 16, 16, scale=0.3)

    def by_token(x):
        weights, chosen = (x.float() @ gate.float()).softmax(-1).topk(2)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        return (weights[..., None] * (x[:, None, None] @ experts[chosen])[:, :, 0]).sum(1)

    def by_expert(x):
        shares = (x @ gate).softmax(-1)
        kept = torch.zeros_like(shares).scatter(1, shares.topk(2).indices, 1) * shares
        kept = kept / kept.sum(-1, keepdim=True) if renormalised else kept
        return sum(kept[:, [e]] * (x @ experts[e]) for e in range(6))

    return by_token, by_expert, (noise(dtype, 300, 16),)


def joined(dtype, activation):
    first, second = (nn.Linear(16, 32).to(dtype) for _ in range(2))
    both = nn.Linear(16, 64).to(dtype)
    both.weight.data = torch.cat([first.weight, second.weight]).detach()
    both.bias.data = torch.cat([first.bias, second.bias]).detach()

    def fused(x):
        gate, up = both(x).chunk(2, -1)
        return activation(gate) * up

    return lambda x: F.gelu(first(x)) * second(x), fused, (noise(dtype, 20, 16),)


def folded_norm(dtype, eps):
    net = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 8)).eval()
    net[0].running_var.uniform_(0.5, 2), net[0].running_mean.normal_()
    net.to(dtype)
    wide, layer = copy.deepcopy(net).double(), copy.deepcopy(net[1])
    weight = wide[1].weight * (wide[0].running_var + eps).rsqrt()
    layer.weight.data = weight.to(dtype).detach()
    layer.bias.data = (wide[1].bias - weight @ wide[0].running_mean).to(dtype).detach()
    return net, layer, (noise(dtype, 24, 16),)


@pair(SAME)
def fused_attention(dtype):
    model, other, inputs = transformers(dtype)
    for block in other.blocks:
        block.fused = True
    return model, other, inputs


@pair(SAME)
def rows_one_by_one(dtype):
    model, _, inputs = transformers(dtype)
    return model, lambda ids: torch.cat([model(row) for row in ids.split(1)]), inputs


@pair(SAME)
def low_rank_merged(dtype):
    return adapted(dtype)


@pair(SAME)
def norm_folded(dtype):
    return folded_norm(dtype, 1e-5)


@pair(SAME)
def projections_joined(dtype):
    return joined(dtype, F.gelu)


@pair(SAME)
def convolution_as_product(dtype):
    conv = nn.Conv2d(3, 6, 3, padding=1).to(dtype)

    def unfolded(x):
        columns = conv.weight.flatten(1) @ F.unfold(x, 3, padding=1)
        return (columns + conv.bias[:, None]).unflatten(-1, (8, 8))

    return conv, unfolded, (noise(dtype, 2, 3, 8, 8),)


@pair(SAME)
def convolution_by_fft(dtype):
    def by_fft(x, w):
        spectrum = torch.fft.rfft(x.float(), 64) * torch.fft.rfft(w.float().flip(0), 64)
        return torch.fft.irfft(spectrum, 64)[:, 4:40].to(x.dtype)

    return (
        lambda x, w: F.conv1d(x[:, None], w[None, None])[:, 0],
        by_fft,
        (noise(dtype, 4, 40), noise(dtype, 5)),
    )


@pair(SAME)
def products_regrouped(dtype):
    inputs = tuple(noise(dtype, 24, 24, scale=0.3) for _ in range(3))
    return lambda a, b, c: (a @ b) @ c, lambda a, b, c: a @ (b @ c), inputs


@pair(SAME)
def recurrence_as_scan(dtype):
    return recurrence(dtype, 0)


@pair(SAME)
def gradients_accumulated(dtype):
    return gradients_of(dtype, lambda z, y, n: F.cross_entropy(z, y, reduction="sum") / n, 32)


@pair(SAME)
def experts_routed(dtype):
    return routed(dtype, renormalised=True)


@pair(SAME)
def dot_product_in_halves(dtype):
    def halves(a, b):
        return a[:200] @ b[:200] + a[200:] @ b[200:]

    return torch.dot, halves, (noise(dtype, 400), noise(dtype, 400))


@pair(SAME)
def loss_of_a_fused_model(dtype):
    model, other, inputs = fused_attention(dtype)

    def loss_of(net):
        return lambda ids: F.cross_entropy(net(ids)[:, :-1].float().mT, ids[:, 1:]).item()

    return loss_of(model), loss_of(other), inputs


@pair(SAME)
def stored_positions(dtype):
    def table():
        return (torch.arange(60.0)[:, None] * 0.7 ** torch.arange(16.0)).sin()

    stored = table().to(dtype)
    return lambda x: x + stored, lambda x: x + table().to(x.dtype), (noise(dtype, 60, 16),)


@pair(SAME)
def norm_in_numpy(dtype):
    return rms_norm, lambda x: in_numpy(x, 1e-6), (noise(dtype, 16, 48),)


@pair(SAME)
def through_lists(dtype):
    def by_hand(x, w):
        return torch.tensor([[math.exp(each) for each in row] for row in (x @ w).tolist()]).to(x)

    return lambda x, w: (x @ w).exp(), by_hand, (noise(dtype, 8, 8), noise(dtype, 8, 8, scale=0.5))


@pair(SAME)
def custom_kernel(dtype):
    return lambda x: F.silu(3 * x), lambda x: swish_kernel(3 * x, 1.0), (noise(dtype, 16, 32),)


@pair(SAME)
def sign_bit_cleared(dtype):
    def by_bits(x):
        return ((x * 1.7).float().view(torch.int32) & 0x7FFFFFFF).view(torch.float32).to(x).sqrt()

    return lambda x: (x * 1.7).abs().sqrt(), by_bits, (noise(dtype, 16, 32),)


@pair(SAME)
def lstm_by_its_cell(dtype):
    lstm, cell = nn.LSTM(8, 16), nn.LSTMCell(8, 16)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in lstm.state_dict().items()})
    lstm.to(dtype), cell.to(dtype)

    def stepwise(x):
        state, outputs = None, []
        for row in x:
            state = cell(row, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    def whole(x):
        with torch.backends.mkldnn.flags(enabled=dtype is torch.float32, allow_tf32=None):
            return lstm(x)[0]

    return whole, stepwise, (noise(dtype, 6, 4, 8),)


@pair(SAME)
def same_dropout(dtype):
    return lambda x: F.dropout(x * 3, 0.2), lambda x: F.dropout(x, 0.2) * 3, (noise(dtype, 9, 30),)


@pair(OTHER_MATHS)
def epsilon_in_one_block(dtype):
    model, other, inputs = transformers(dtype)
    other.blocks[1].norm2.eps = 1e-3
    return model, other, inputs


@pair(OTHER_MATHS)
def one_weight_changed(dtype):
    model, other, inputs = transformers(dtype)
    other.blocks[0].mlp[2].weight.data[3, 5] += 1
    return model, other, inputs


@pair(OTHER_MATHS)
def weight_not_transposed(dtype):
    model, other, inputs = transformers(dtype)
    other.blocks[1].out.weight.data = other.blocks[1].out.weight.data.T
    return model, other, inputs


@pair(OTHER_MATHS)
def merged_at_half_scale(dtype):
    return adapted(dtype, scale=1.0)


@pair(OTHER_MATHS)
def merged_with_other_gelu(dtype):
    model, merged, inputs = adapted(dtype)
    merged.blocks[1].mlp[1].approximate = "tanh"
    return model, merged, inputs


@pair(OTHER_MATHS)
def folded_with_other_epsilon(dtype):
    return folded_norm(dtype, 1e-3)


@pair(OTHER_MATHS)
def joined_with_quick_gelu(dtype):
    return joined(dtype, lambda x: x * (1.702 * x).sigmoid())


@pair(OTHER_MATHS)
def epsilon_outside_the_root(dtype):
    def outside(x):
        h = x.float()
        return (h / (h.square().mean(-1, keepdim=True).sqrt() + 1e-6)).to(x.dtype)

    return rms_norm, outside, (noise(dtype, 16, 48, scale=0.1),)


@pair(OTHER_MATHS)
def scan_one_step_late(dtype):
    return recurrence(dtype, 1)


@pair(OTHER_MATHS)
def last_batch_overweighted(dtype):
    return gradients_of(dtype, lambda z, y, n: F.cross_entropy(z, y) / 2, 51)


@pair(OTHER_MATHS)
def experts_not_renormalised(dtype):
    return routed(dtype, renormalised=False)


@pair(OTHER_MATHS)
def padding_counted_in_pooling(dtype):
    return (
        lambda x: F.avg_pool1d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.avg_pool1d(x, 3, 1, 1),
        (noise(dtype, 2, 500),),
    )


@pair(OTHER_MATHS)
def labels_smoothed(dtype):
    return (
        lambda z, y: F.cross_entropy(z.float(), y),
        lambda z, y: F.cross_entropy(z.float(), y, label_smoothing=0.01),
        (noise(dtype, 50, 10), torch.randint(10, (50,))),
    )


@pair(OTHER_MATHS)
def heads_joined_in_another_order(dtype):
    x = noise(dtype, 6, 4, 8)
    return lambda x: (2 * x).flatten(1), lambda x: (2 * x).mT.flatten(1), (x,)


@pair(OTHER_MATHS)
def numpy_with_other_epsilon(dtype):
    return rms_norm, lambda x: in_numpy(x, 1e-4), (noise(dtype, 16, 48),)


@pair(OTHER_MATHS)
def custom_kernel_slightly_off(dtype):
    return F.silu, lambda x: swish_kernel(x, 1.002), (noise(dtype, 16, 32),)


@pair(LESS_ACCURATE)
def running_sum(dtype):
    return lambda x: x.sum(0), lambda x: sum(x.unbind()), (noise(dtype, 600, 32).abs(),)


@pair(LESS_ACCURATE)
def distances_by_expansion(dtype):
    def expanded(x, y):
        return x.square().sum(1)[:, None] - 2 * x @ y.T + y.square().sum(1)

    inputs = noise(dtype, 12, 8) + 12, noise(dtype, 12, 8) + 12
    return lambda x, y: (x[:, None] - y).square().sum(-1), expanded, inputs


@pair(LESS_ACCURATE)
def softplus_that_overflows(dtype):
    return F.softplus, lambda x: x.exp().log1p(), (noise(dtype, 20, 20, scale=50),)


@pair(LESS_ACCURATE)
def exp_minus_one(dtype):
    return torch.expm1, lambda x: x.exp() - 1, (noise(dtype, 20, 20, scale=0.01),)


@pair(LESS_ACCURATE)
def scalar_variance_in_one_pass(dtype):
    def one_pass(x):
        return x.square().mean() - x.mean().square()

    return lambda x: x.var(correction=0), one_pass, (noise(dtype, 500) + 20,)
