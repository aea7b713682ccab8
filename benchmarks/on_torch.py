"""The workloads in PyTorch, with its fused layers where it has them."""

import math

import torch
import torch.nn.functional as F

from workloads import CLIP_NORM, HEADS, ODE_DT, OWN_GRADIENTS, RATE, Entry


def cross_entropy(logits, y):
    return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def linear(x, w, b):
    return F.linear(x, w.T, b)


def stack(p, x, activation):
    for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
        x = activation(linear(x, w, b))
    return linear(x, p[-2], p[-1])


def ops(a, b):
    c = torch.tanh(a @ b * 0.5 + a) - b
    d = torch.cat([torch.exp(-c * c), c.T])
    return torch.where(d > 0.0, d, d / 3.0)[1:].reshape(-1).sum()


def mlp(p, x, y):
    return cross_entropy(stack(p, x, F.relu), y)


def cnn(p, x, y):
    x = x.permute(0, 3, 1, 2)  # channels-last in memory
    for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
        x = F.max_pool2d(F.relu(F.conv2d(x, w.permute(3, 2, 0, 1), b, padding=1)), 2)
    return cross_entropy(linear(x.permute(0, 2, 3, 1).flatten(1), p[-2], p[-1]), y)


def lstm(p, xs, y):
    w, b, u, *head = p
    zero = torch.zeros(1, xs.shape[1], u.shape[0])
    weights = [w.T.contiguous(), u.T.contiguous(), b, torch.zeros_like(b)]
    _, h, _ = torch.lstm(xs, (zero, zero), weights, True, 1, 0.0, True, False, False)
    return cross_entropy(linear(h[0], *head), y)


def transformer(p, tokens, y):
    x = F.embedding(tokens, p[0])
    batch, steps, width = x.shape
    for at in range(1, len(p) - 2, 8):
        w_in, b_in, w_out, b_out, *feed = p[at : at + 8]
        qkv = linear(F.layer_norm(x, [width]), w_in, b_in).reshape(batch, steps, 3, HEADS, -1)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + linear(mixed.transpose(1, 2).reshape(x.shape), w_out, b_out)
        x = x + stack(feed, F.layer_norm(x, [width]), F.gelu)
    return cross_entropy(linear(x, p[-2], p[-1]), y)


def pinn(p, x):
    x = x.detach().requires_grad_()
    u = stack(p, x, torch.tanh)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    return (curvature + u - torch.sin(math.pi * x)).square().mean()


def ode(p, x, steps):
    v = torch.zeros_like(x)
    for _ in range(steps):
        v = v - ODE_DT * (p[0] * torch.sin(x) + p[1] * v)
        x = x + ODE_DT * v
    return x.square().mean()


def pricing(spot, strike, years, sigma):
    def cdf(z):
        return 0.5 + 0.5 * torch.erf(z * 0.5**0.5)

    def value(spot, sigma):
        spread = sigma * torch.sqrt(years)
        d = (torch.log(spot / strike) + 0.03 * years) / spread + 0.5 * spread
        return spot * cdf(d) - strike * torch.exp(-0.03 * years) * cdf(d - spread)

    price, pull_back = torch.func.vjp(value, spot, sigma)
    delta, vega = pull_back(torch.ones_like(price))
    return price + delta + vega


def hvp(p, x, y, *direction):
    (_, loss), (products, _) = torch.func.jvp(
        lambda p: torch.func.grad_and_value(mlp)(p, x, y), (p,), (list(direction),)
    )
    return loss, products


def per_example(p, x, y):
    def clipped(x, y):
        grads, loss = torch.func.grad_and_value(mlp)(p, x[None], y[None])
        length = torch.sqrt(sum(g.square().sum() for g in grads))
        scale = CLIP_NORM / length.clamp(min=CLIP_NORM)
        return loss, [g * scale for g in grads]

    losses, grads = torch.func.vmap(clipped)(x, y)
    return losses.mean(), [g.mean(0) for g in grads]


NOT_COMPILED = {"pinn": "no double backward", "ode": "unrolls every step", "lstm": "already one fused kernel"}


def tensor(array):
    return torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else None)


def build(mode, model, params, input_sets):
    function = globals()[model]
    if mode == "compile":
        if model in NOT_COMPILED:
            raise NotImplementedError(NOT_COMPILED[model])
        function = torch.compile(function)
    sets = [[tensor(a) for a in inputs] for inputs in input_sets]
    if not params:
        return Entry(lambda i: function(*sets[i]).numpy())

    p = [tensor(a).requires_grad_() for a in params]
    optimizer = torch.optim.SGD(p, lr=RATE, momentum=0.9, fused=True)

    def reset():
        optimizer.state.clear()
        for w, a in zip(p, params, strict=True):
            w.data.copy_(tensor(a))

    def step(i):
        optimizer.zero_grad()
        if model in OWN_GRADIENTS:
            loss, grads = function([w.detach() for w in p], *sets[i])
            for w, g in zip(p, grads, strict=True):
                w.grad = g.contiguous()  # the fused update reads it in the parameter's layout
        else:
            loss = function(p, *sets[i])
            loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return Entry(step, reset, lambda: [optimizer.state[w]["momentum_buffer"].numpy() for w in p])
