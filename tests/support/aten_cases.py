"""Uses of PyTorch's operators. Each takes a tensor [rows, 2, 5, 6] whose values tie, and land on bounds."""

import torch
from onnx_resume._backends.torch import flattened
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

at = torch.tensor
aten = torch.ops.aten


def ramp(*shape):
    return torch.linspace(-1, 1, int(torch.Size(shape).numel())).sin().reshape(shape)


def along_rows(h, *places):
    return at(places).expand(*h.shape[:-1], -1)


def changed(h, change):
    h = h.clone()
    change(h)
    return h


def unit(h):
    return h.sigmoid()


def classes(h, count=6):
    return (h.abs() * 2).long() % count


def other(h):
    return h.flip(-1)


def recurrent(kind, h, *, packed=False, **settings):
    layer, x = RECURRENT[kind, tuple(settings)], h[:, 0]
    weights = {name: weight * (1 + h.mean()) for name, weight in layer.named_parameters()}
    if packed:
        x = rnn.pack_padded_sequence(x, classes(h[:, 1, 0, 0], 5) + 1, batch_first=True, enforce_sorted=False)
    output, state = torch.func.functional_call(layer, weights, (x,))
    return rnn.pad_packed_sequence(output, True, 0.5, 5) if packed else output, state


def cell(kind, h):
    """Three steps from no state, and one on a single sample."""
    weights, state = {name: weight * (1 + h.mean()) for name, weight in CELLS[kind].named_parameters()}, None
    for step in range(3):
        state = torch.func.functional_call(CELLS[kind], weights, (h[:, 0, step], state))
    return state, torch.func.functional_call(CELLS[kind], weights, (h[0, 0, 0],))


CELLS = {nn.GRUCell: nn.GRUCell(6, 3), nn.LSTMCell: nn.LSTMCell(6, 3, bias=False)}
RECURRENT = {
    (nn.LSTM, ()): nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True, dropout=0.3),
    (nn.GRU, ()): nn.GRU(6, 3, bias=False),
    (nn.RNN, ()): nn.RNN(6, 3),
    (nn.RNN, ("relu",)): nn.RNN(6, 3, nonlinearity="relu", batch_first=True),
}


def ctc(h, **settings):
    """Letters repeat, and a row may have none, or more than its frames can spell."""
    letters, lengths = classes(h[:, 1, 0, :3], 2) + 1, classes(h[:, 1, 1, 0], 4)
    frames = classes(h[:, 1, 2, 0], 3) + 3
    return F.ctc_loss(h[:, 0].transpose(0, 1), letters, frames, lengths, zero_infinity=True, **settings)


def bags(h, **settings):
    return F.embedding_bag(at([0, 3, 3, 1, 4, 2]), h.sum(0)[0] + ramp(5, 6) / 9, at([0, 2, 2, 6]), **settings)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient, None


class Spike(torch.autograd.Function):
    """Two inputs and two outputs, of which one has no gradient."""

    @staticmethod
    def forward(x, threshold):
        return (x > threshold).float(), x > 0

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.save_for_backward(inputs[0] - inputs[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient, _):
        slope = gradient / (1 + context.saved_tensors[0].abs()) ** 2
        return slope, -slope.sum()


reverse = Reversal.apply


def hooked(h):
    h = h.tanh()
    h.register_hook(lambda gradient: gradient * ramp(6))
    return h


def without_gradient(function):
    return torch.no_grad()(function)


CASES = {
    "arithmetic": [
        lambda h: [
            function(h / 9) for function in (torch.acos, torch.asin, torch.atanh, torch.tan, torch.sinh, torch.cosh)
        ],
        lambda h: [function(h) for function in (torch.abs, torch.asinh, torch.atan, torch.cos, torch.sin, torch.erf)],
        lambda h: [
            function(h) for function in (torch.exp, torch.exp2, torch.erfc, torch.neg, torch.square, torch.tanh)
        ],
        lambda h: [function(h * h + 2) for function in (torch.acosh, torch.log, torch.log2, torch.log10, torch.rsqrt)],
        lambda h: [
            h * function(h) for function in (torch.floor, torch.ceil, torch.trunc, torch.round, torch.sign, torch.sgn)
        ],
        lambda h: [1e6 * torch.log1p(1e-6 * h), 1e6 * torch.expm1(1e-6 * h), (h * h + 1).sqrt().reciprocal()],
        lambda h: [
            torch.add(h, other(h), alpha=-2),
            torch.sub(h, 1, alpha=3),
            2 - h,
            h / (other(h) + 0.25),
            h**3,
            2**h,
        ],
        lambda h: [h % -0.7, h.fmod(0.7), h + h.detach() // 0.7, h + torch.div(h, 0.7, rounding_mode="trunc")],
        lambda h: [(2 * h).long() // -3, (2 * h).long() % 3, (2 * h).long().fmod(3), h * (2 * h).long().relu()],
        lambda h: [torch.addcmul(h, h, other(h), value=2), torch.addcdiv(h, h, unit(h)), torch.lerp(h, other(h), 0.3)],
        lambda h: [torch.logit(unit(h), 0.2), torch.logaddexp(40 * h, other(h)), torch.xlogy(h, unit(other(h)))],
        lambda h: [torch.atan2(h + 0.1, other(h)), torch.atan2(h.relu(), other(h) + 0.25), h.round(decimals=-1)],
    ],
    "ties and bounds": [
        lambda h: [torch.maximum(h, other(h)), torch.minimum(h, at(0.0)), torch.max(h, other(h))],
        lambda h: [h.clamp(-1, 1), h.clamp(min=0), h.clamp_max(0.5), h.clip(max=1), h.clamp_min(-1)],
        lambda h: [h.clamp(min=other(h)), h.clamp(other(h) - 1, other(h) + 1), h.clamp_max(other(h))],
        lambda h: [h.max(-1), h.min(1, keepdim=True), h.amax((1, 3)), h.amin(2), h.max(), h.min()],
        lambda h: [h.relu(), F.relu6(3 * h), F.hardtanh(h), F.leaky_relu(h, 0.3), F.threshold(h, 0.5, 2)],
        lambda h: [F.hardsigmoid(3 * h), F.hardswish(3 * h), F.prelu(h, h.mean((0, 2, 3))), F.softshrink(h)],
        lambda h: [h.norm(dim=1), F.normalize(h.relu(), dim=1), h.norm(1), h.norm(3, 1), h.norm(torch.inf, 2)],
        lambda h: [h.relu().std(1), h[..., :3].prod(-1), h.cumprod(-1), h.cummax(-1).values],
        lambda h: [torch.cdist(h[:, 0], h[:, 0]), torch.cdist(h[:, 0], h[:, 1], p=1)],
    ],
    "activations": [
        lambda h: [F.elu(h, 0.7), F.selu(h), F.celu(h, 0.7), F.gelu(h), F.gelu(h, approximate="tanh"), F.glu(h)],
        lambda h: [F.silu(h), F.mish(h), F.softplus(h, 2, 1), F.softplus(50 * h), F.logsigmoid(100 * h), F.softsign(h)],
        lambda h: [h.softmax(1), (50 * h).log_softmax(-1), (20 * h).logsumexp((1, 2))],
    ],
    "logic": [
        lambda h: [h * (h == 0), h * (h != other(h)), h * (h < 1), h * (h <= 1), h * (h > other(h)), h * (h >= 0.5)],
        lambda h: [h * ((h > 0) & (h < 1) | ~(h > -1) ^ (h == 0)), h * torch.logical_and(h, other(h)), classes(h) & 3],
        lambda h: [torch.where(h > 0, h, 2.0), h.masked_fill(h < 0, -1), h * (h > 0).any(1, True), h * (h > -2).all()],
        lambda h: [h * (1 / h.detach()).isinf(), h * h.detach().log().isnan(), h * h.isfinite(), h.nan_to_num()],
        lambda h: [h.argmax(-1), h.argmin(), h.count_nonzero(1), h * (h > 0).cumsum(2), F.one_hot(classes(h), 6)],
    ],
    "statistics": [
        lambda h: [h.sum(), h.sum((1, 3), True), h.mean(0), h.var((1, 3), correction=2), h.var(unbiased=False)],
        lambda h: [torch.var_mean(h, 2), torch.std_mean(h, 3, keepdim=True), h.cumsum(1), h.diff(2, prepend=h)],
        lambda h: [
            h.sort(stable=True),
            (h + ramp(6) / 9).topk(2, largest=False),
            h.argsort(stable=True, descending=True),
        ],
        lambda h: [h.sum() * h.detach().histc(4, -2, 2), classes(h).flatten().bincount(minlength=7)],
        lambda h: [h * torch.bucketize(h, at([-1, 0.0, 1])), torch.searchsorted(at([-1, 0.0, 1]), h, right=True)],
    ],
    "creation": [
        lambda h: [
            h + torch.ones_like(h),
            h + h.new_full((len(h), 1, 1, 1), 2),
            h + torch.zeros(6),
            h * torch.eye(5, 6),
        ],
        lambda h: [h.T * torch.arange(len(h)), h.T * torch.arange(0.5, len(h), 1), h * torch.linspace(-1, 2, 6)],
        lambda h: [
            h / len(h) ** 0.5,
            h[: (len(h) + 1) // 2],
            h * (h.numel() % 7),
            h * max(len(h), 4),
            h * -(-len(h) // 2),
        ],
        lambda h: [
            h.double().float(),
            h * h.int(),
            h.type_as(h.long()),
            h * h.detach(),
            h * h.data,
            h / h.max().item(),
        ],
    ],
    "layout": [
        lambda h: [
            h.view(-1, 60),
            h.reshape(len(h), -1),
            h.flatten(1, 2),
            h.unflatten(3, (2, -1)),
            h[:, :1].squeeze(1),
        ],
        lambda h: [h.permute(0, 3, 1, 2), h.mT, h[0, 0].t(), h.movedim(1, 3), h[:, :1].expand(-1, 3, 5, 6), h[:, None]],
        lambda h: [
            h.split(4, 3),
            h.split([1, 4], 2),
            h.chunk(4, -1),
            h.unbind(1),
            h.tensor_split(4, 3),
            h.narrow(2, -3, 2),
        ],
        lambda h: [h[1:, 1, ::2, -4:-1], h.diagonal(1, 2, 3), h.diagonal(-2, 3, 2), h.unfold(-1, 3, 2), h.flip(0, 2)],
        lambda h: [torch.cat([h, classes(h)], 1), torch.stack([h, -h], -1), h.roll((-2, 8), (0, 3)), h.roll(3)],
        lambda h: [h.repeat(1, 2, 1, 1), h.tile(2), h.repeat_interleave(2, -2), h.repeat_interleave(at([0, 3]), 1)],
        lambda h: [h.tril(), h.triu(2), F.pixel_unshuffle(h[:, :, :4], 2), F.pixel_shuffle(h.repeat(1, 2, 1, 1), 2)],
        lambda h: [F.pad(h, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        lambda h: [
            F.pad(h, (-1, 2, 1, -2), value=0.5),
            F.unfold(h, 2),
            torch.diag_embed(h),
            h.diagonal_scatter(h[..., 0], 0, 2, 3),
        ],
        lambda h: [h.slice_scatter(h[..., :2], 3, 3, 5), h.select_scatter(-h[:, 0], 1, 1)],
    ],
    "indexing": [
        lambda h: [
            h[:, :, at([-1, 0, -2]), at([-1, 2, -3])],
            h[:, at([[1], [0]]), :, at([5, 5])],
            h[:, :, at([4, -5])],
        ],
        lambda h: [h[h > 0], h[:, ramp(2, 5) > 0], h.masked_select(h[:, :1] > 0), h.masked_scatter(h > 0, other(h))],
        lambda h: [h.index_select(2, at([0, 0, 3])), h.gather(3, along_rows(h, 5, 5, 1))],
        lambda h: [h.index_add(2, at([0, 0, 3, 3, 3]), h.tanh(), alpha=2), h.index_fill(3, at([1, -1]), 2)],
        lambda h: [h.index_copy(3, at([5, 0]), h[..., 2:4]), h.mT.index_put((at([0, 0]),), h.mT[:2], accumulate=True)],
        lambda h: [
            h.scatter(3, along_rows(h, 4, 0), h[..., :2]),
            h.scatter(3, along_rows(h, 1), 2.0),
            h.scatter_add(3, classes(h), h),
        ],
        lambda h: [h.scatter_reduce(3, classes(h), 2 * h, way) for way in ("sum", "amax", "amin", "mean")],
        lambda h: [
            h.scatter_reduce(3, classes(h), h + 0.1, way, include_self=False) for way in ("prod", "amax", "mean")
        ],
        lambda h: [F.embedding(classes(h, 5), h.sum(0)[0], padding_idx=1), (h > 1).nonzero(), torch.where(h > 1)],
        lambda h: [
            bags(h),
            bags(h, mode="max", padding_idx=3),
            bags(h, mode="sum", per_sample_weights=h[0, 1, 0], include_last_offset=True),
        ],
    ],
    "changes in place": [
        lambda h: [changed(h, lambda c: c.__setitem__(c < 0, 0.25)), changed(h, lambda c: c[:, 0].mul_(3))],
        lambda h: [changed(h, lambda c: c[..., :2].copy_(h[..., 4:])), changed(h, lambda c: c.view(-1, 60).add_(1))],
        lambda h: [
            changed(h, lambda c: c.diagonal(0, 2, 3).fill_(0)),
            changed(h, lambda c: c.mT.unsqueeze(0)[..., 1].zero_()),
        ],
        lambda h: [changed(h, lambda c: c.data.clamp_(-0.3, 0.3)), changed(h, without_gradient(lambda c: c.mul_(2)))],
        lambda h: [(c := h.clone())[:, 0], c.relu_(), h * h.sigmoid().detach_(), h * without_gradient(torch.tanh)(h)],
        lambda h: [
            changed(h, lambda c: c.__setitem__((slice(None), at([1, 0]), 2), h[:, :, 0])),
            h.clone().transpose_(1, 2),
        ],
    ],
    "written derivatives": [
        lambda h: [reverse(h, 0.5).tanh(), Spike.apply(h, h.mean()), hooked(h)],
        lambda h: [torch.utils.checkpoint.checkpoint(torch.tanh, h, use_reentrant=False)],
    ],
    "products": [
        lambda h: [
            F.linear(h, h[0, 0], h[0, 1, :, 0]),
            F.linear(h[:, 0, 0], h[0, 0]),
            h @ h.mT,
            h[0, 0].T @ h[0, 1, :, 0],
        ],
        lambda h: [torch.baddbmm(h[:, 0, :, :5], h[:, 0], h[:, 1].mT, beta=0.5, alpha=2), h[:, 0].bmm(h[:, 1].mT)],
        lambda h: [torch.einsum("bcij,bckj->bik", h, h), h[0, 0, 0].outer(h[:, 0, 0, 0]), h[0, 0, 0].dot(h[0, 1, 0])],
        lambda h: [F.bilinear(h, h[..., :5], h[0].mT, h[0, :, 0, 0]), F.cosine_similarity(h + 0.1, other(h) + 0.1)],
        lambda h: [F.scaled_dot_product_attention(h[:, :, :3], h, h, is_causal=True, scale=0.2)],
        lambda h: [F.scaled_dot_product_attention(h, h[:, :1], h[:, 1:], h[..., :5] > 1, enable_gqa=True)],
        lambda h: [F.scaled_dot_product_attention(h, h, h, h[..., :5].masked_fill(h[..., :5] < 0, -torch.inf))],
    ],
    "normalization": [
        lambda h: [
            F.layer_norm(h, (6,), h[0, 0, 0], h[0, 0, 1]),
            F.layer_norm(h + 100, (5, 6)),
            F.rms_norm(h, (6,), h[0, 0, 0]),
        ],
        lambda h: [F.group_norm(h.transpose(1, 3), 3, h[0, 0, 0], eps=0.1), F.instance_norm(h, bias=h[0, :, 0, 0])],
        lambda h: [F.batch_norm(h, None, None, h[0, :, 0, 0], training=True), F.batch_norm(h, ramp(2), ramp(2) + 2)],
        lambda h: [torch._weight_norm(h[0] + 0.1, h[1, :, :1, :1]), F.local_response_norm(h, 2)],
    ],
    "windows": [
        lambda h: [
            F.conv2d(h, h[:2, :, :2, :2], h[0, :, 0, 0], padding="same", dilation=(1, 3)),
            F.conv1d(h[0, 0], h[1, :, :, :2], stride=2),
        ],
        lambda h: [
            F.conv_transpose2d(h, h[0, :, None, :3, :3], None, 2, 1, 1, 2),
            F.conv3d(h[:, None], h[:1, None, :, :2, :2]),
        ],
        lambda h: [
            F.max_pool2d(h, 3, 2, 1),
            F.max_pool2d(h, 2, 1, dilation=2),
            F.max_pool2d(h, 2, 2, 1, ceil_mode=True),
        ],
        lambda h: [
            F.max_unpool2d(*F.max_pool2d(h, 2, return_indices=True), 2),
            F.max_pool1d(h[:, 0].permute(1, 2, 0), len(h)),
        ],
        lambda h: [
            F.avg_pool2d(h, 3, 2, 1, True),
            F.avg_pool2d(h, 3, 2, 1, True, False),
            F.avg_pool2d(h, 2, divisor_override=3),
        ],
        lambda h: [
            pool(h, size) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for size in (1, (3, 4), (7, 6))
        ],
    ],
    "resampling": [
        lambda h: [F.interpolate(h, scale_factor=factor) for factor in (2, 1.7, 0.6)],
        lambda h: [
            F.interpolate(h, (7, 4), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        ],
        lambda h: [F.interpolate(h, scale_factor=1.5, mode="bilinear", align_corners=way) for way in (False, True)],
        lambda h: [F.interpolate(h, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
        lambda h: [
            F.interpolate(h[:, 0], 9, mode="linear"),
            F.grid_sample(h, h.movedim(1, 3) / 2.3 + 0.01, padding_mode="border", align_corners=False),
        ],
        lambda h: [F.affine_grid(h[:, 0, :2, :3], (len(h), 1, 3, 4), align_corners=False)],
    ],
    "losses": [
        lambda h: [
            loss(h, other(h).detach())
            for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss)
        ],
        lambda h: [
            F.l1_loss(h, other(h), weight=ramp(6).expand_as(h) + 2),
            F.kl_div(h, ramp(6).relu(), reduction="batchmean"),
        ],
        lambda h: [
            F.binary_cross_entropy(unit(h), unit(other(h)), reduction="none"),
            F.binary_cross_entropy((h > 0).float(), unit(h).detach()),
        ],
        lambda h: [F.binary_cross_entropy_with_logits(20 * h, (other(h) > 0).float(), ramp(6), pos_weight=ramp(6) + 2)],
        lambda h: [
            F.cross_entropy(h.mT[:, 0], classes(h[:, 1, :, 0]), ramp(6) + 2, ignore_index=1, label_smoothing=0.2)
        ],
        lambda h: [
            F.cross_entropy(h, h.softmax(1), ramp(2) + 2, label_smoothing=0.1),
            F.nll_loss(h, classes(h[:, 0], 2), reduction="sum"),
        ],
        lambda h: [
            F.triplet_margin_loss(h[:, 0, 0], h[:, 0, 1], h[:, 1, 0]),
            F.gaussian_nll_loss(h, other(h), unit(h)),
        ],
        lambda h: [ctc(h), ctc(h.log_softmax(-1), reduction="none")],
    ],
    "sequences": [
        lambda h: [recurrent(nn.LSTM, h), recurrent(nn.GRU, h), recurrent(nn.RNN, h)],
        lambda h: [recurrent(nn.LSTM, h, packed=True), recurrent(nn.RNN, h, packed=True, relu=True)],
        lambda h: [cell(nn.GRUCell, h), cell(nn.LSTMCell, h)],
    ],
    "random": [
        lambda h: [F.dropout(h, 0.3), F.dropout2d(h, 0.4), F.alpha_dropout(h, 0.2, True), F.dropout(h, 0.5, False)],
        lambda h: [F.scaled_dot_product_attention(h, h, h, dropout_p=0.2)],
        lambda h: [h * torch.rand_like(h), h + torch.randn(len(h), 1, 1, 6), h * torch.randint(1, 5, (6,))],
        lambda h: [
            h * torch.bernoulli(unit(h).detach()),
            h * h.new_empty(len(h), 1, 1, 1).bernoulli_(0.7),
            h[torch.randperm(len(h))],
        ],
        lambda h: [h * torch.empty_like(h).uniform_(1, 2), h + torch.normal(h.detach(), 0.5), F.gumbel_softmax(h)],
    ],
}


class Case(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(2, 5, 6))

    def forward(self, x):
        return flattened(self.function(x * self.weight))


def halves(rows):
    return torch.randint(-4, 5, (rows, 2, 5, 6), generator=torch.Generator().manual_seed(rows)) / 2


def total_of(outputs):
    return sum((each.flatten() * torch.arange(each.numel()).cos()).sum() for each in flattened(outputs))
