"""The reference: a plain float64 loop under PyTorch's own autograd. It shares no code with us."""

import math

import torch

GATED = ("swiglu", "geglu", "quick_geglu", "tanh_geglu", "post_clamp_swiglu", "situ_glu")


def _gelu(z):
    return 0.5 * z * (1 + torch.erf(z / math.sqrt(2)))


def _tanh_gelu(z):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


FUNCTIONS = {
    "swiglu": lambda z: z * torch.sigmoid(z),
    "geglu": _gelu,
    "quick_geglu": lambda z: z * torch.sigmoid(1.702 * z),
    "gelu": _gelu,
    "squared_relu": lambda z: torch.relu(z) ** 2,
    "tanh_geglu": _tanh_gelu,
    "tanh_gelu": _tanh_gelu,
}
ACTIVATIONS = (*FUNCTIONS, "post_clamp_swiglu", "situ_glu")


def activate(h, activation, clamp, linear_offset, softcaps=None):
    if activation not in GATED:
        return FUNCTIONS[activation](h)
    gate, up = h.chunk(2, dim=-1)
    if activation == "situ_glu":
        beta1, beta2 = softcaps or (4, 25)
        up = beta2 * torch.tanh(up / beta2) if beta2 else up
        return beta1 * torch.tanh(gate / beta1) * torch.sigmoid(gate) * (up + linear_offset)
    if activation == "post_clamp_swiglu":
        limit = clamp or math.inf
        silu = gate * torch.sigmoid(gate)
        return silu.clamp(max=limit) * (up.clamp(-limit, limit) + linear_offset)
    if clamp is not None:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    return FUNCTIONS[activation](gate) * (up + linear_offset)


def experts(x, counts, probs, w1, w2, b1=None, b2=None, interleave=None, **options):
    activation, clamp = options.get("activation", "swiglu"), options.get("clamp")
    outputs, start = [], 0
    for e, count in enumerate(counts):
        rows, p = x[start : start + count], probs[start : start + count, None]
        h = rows @ w1[e].T + (0 if b1 is None else b1[e])
        if interleave:
            blocks = h.split(interleave, dim=1)
            h = torch.cat([*blocks[::2], *blocks[1::2]], dim=1)
        a = activate(h, activation, clamp, options.get("offset", 0), options.get("softcaps"))
        y = (a * p) @ w2[e].T
        outputs.append(y if b2 is None else y + p * b2[e])
        start += count
    return torch.cat([*outputs, x.new_zeros(len(x) - start, x.shape[1])])


def step(x, counts, probs, dy, weights, **options):
    """The output and every gradient, by name. `weights` has w1, w2 and perhaps b1, b2, stacked."""
    leaves = {"x": x, "probs": probs, **weights}
    leaves = {name: value.detach().double().requires_grad_() for name, value in leaves.items()}
    y = experts(counts=counts, **leaves, **options)
    y.backward(dy.double())
    return {"y": y.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}


def routed(x, indices, probs, **others):
    """Each expert in turn, on the tokens that chose it."""
    y = torch.zeros_like(x)
    weights = {name: others.pop(name) for name in ("w1", "w2", "b1", "b2") if name in others}
    for e in range(len(weights["w1"])):
        tokens, slots = (indices == e).nonzero().unbind(1)
        own = {name: weight[e : e + 1] for name, weight in weights.items()}
        rows = experts(x[tokens], [len(tokens)], probs[tokens, slots], **own, **others)
        y = y.index_add(0, tokens, rows)
    return y
