"""The blockwise recipe, written out plainly in float64. It shares no code with us."""

import torch

from tests.support import oracle

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {E4M3: 448.0, E5M2: 57344.0}


def quantise(block, fmt, square=False):
    """FP8 values, and the factors that restore them: one for each row, or one if `square`."""
    block = block.double()
    amax = block.abs().max().reshape(1, 1) if square else block.abs().amax(1, keepdim=True)
    scale = 2 ** torch.log2(LARGEST[fmt] / amax).floor().clamp(max=127)
    scale[(amax == 0) | ~amax.isfinite()] = 1
    scaled = (block * scale).clamp(-LARGEST[fmt], LARGEST[fmt])
    scaled[block.isinf()] = torch.nan
    return scaled.to(fmt), (1 / scale).float()


def _restored(block, fmt, square=False):
    data, factors = quantise(block, fmt, square)
    return data.double() * factors


def by_rows(matrix, fmt, halves=1):
    """The matrix after a trip through FP8 in blocks of 1 by 128."""
    strips = [strip for half in matrix.chunk(halves, 1) for strip in half.split(128, 1)]
    return torch.cat([_restored(strip, fmt) for strip in strips], 1)


def by_squares(weight, halves=1):
    bands = [band for half in weight.chunk(halves) for band in half.split(128)]
    return torch.cat(
        [torch.cat([_restored(b, E4M3, True) for b in band.split(128, 1)], 1) for band in bands]
    )


def step(x, counts, probs, dy, weights, recipe, activation, clamp, offset, softcaps=None):
    """As `oracle.step`. h, a and dh pass through the dtype of x before they are quantised."""
    gradients = E5M2 if recipe.endswith("hybrid") else E4M3
    halves, dtype = 2 if activation in oracle.GATED else 1, x.dtype
    x, probs, dy = (rows.detach().double() for rows in (x, probs, dy))
    out = {"y": x, "x": x, "probs": probs, **weights}
    out = {name: torch.zeros_like(like, dtype=torch.float64) for name, like in out.items()}

    def stored(values):
        return values.detach().to(dtype).double()

    for e, count in enumerate(counts):
        rows = slice(sum(counts[:e]), sum(counts[:e]) + count)
        if not count:
            continue
        x_e, dy_e, p = x[rows], dy[rows], probs[rows, None].clone().requires_grad_()
        w1, w2 = by_squares(weights["w1"][e], halves), by_squares(weights["w2"][e])
        b1, b2 = (weights[name][e].double() if name in weights else 0 for name in ("b1", "b2"))
        h = stored(by_rows(x_e, E4M3) @ w1.T + b1).requires_grad_()
        a = oracle.activate(h, activation, clamp, offset, softcaps) * p
        out["y"][rows] = by_rows(stored(a), E4M3) @ w2.T + p.detach() * b2

        dh, dp = torch.autograd.grad(a, (h, p), by_rows(dy_e, gradients) @ w2)
        dh = stored(dh)
        out["probs"][rows] = dp[:, 0] + (dy_e * b2).sum(1)
        out["x"][rows] = by_rows(dh, gradients, halves) @ w1
        out["w1"][e] = by_rows(dh.T, gradients) @ by_rows(x_e.T, E4M3).T
        out["w2"][e] = by_rows(dy_e.T, gradients) @ by_rows(stored(a).T, E4M3).T
        if "b1" in weights:
            out["b1"][e], out["b2"][e] = dh.sum(0), (p.detach() * dy_e).sum(0)
    return out
