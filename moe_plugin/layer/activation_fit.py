"""Finds which of our activations some other code computes, from its outputs at fixed points."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.backends.torch.activations import activate

_SMALL = 2**-20  # A value below any clamp or cap.
_FAR = 1e6  # A value beyond any.


def points() -> Tensor:
    """Pairs of a gate and an up. The first four reveal the offset, the clamp and the caps."""
    sizes = torch.logspace(-2, 3, 31, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    ones = torch.ones_like(values)
    gate = torch.cat(
        [values.new_tensor([_SMALL, _SMALL, _FAR, _FAR]), values, ones, values, values]
    )
    up = torch.cat([values.new_tensor([0, _FAR, _SMALL, _FAR]), ones, values, values, -values])
    return torch.stack([gate, up], dim=1)


POINTS = points()


def fit_activation(outputs: Tensor, gated: bool) -> dict[str, Any] | None:
    """Return the layer's arguments that give these float64 outputs at `POINTS`, if any do."""
    for name, (_, is_gated) in ACTIVATIONS.items():
        if is_gated != gated:
            continue
        for options in _candidates(name, outputs) if gated else [{}]:
            ours = activate(POINTS[:, : 1 + gated], Activation.named(name, **options))
            if torch.allclose(outputs, ours.flatten(), rtol=1e-6, atol=1e-6):
                return {"activation": name, **options}
    return None


def _candidates(name: str, outputs: Tensor) -> Iterator[dict[str, Any]]:
    """The options that the first outputs imply, were they this gated activation's."""
    if name == "situ_glu":
        caps = (outputs[2] / _SMALL).item(), (outputs[3] / outputs[2] * _SMALL).item()
        for digits in (6, 17):  # Most modules compute in fp32, and have short numbers as caps.
            gate, up = (float(f"{cap:.{digits}g}") for cap in caps)
            if 0 < gate < _FAR / 2 and up > 0:
                softcaps = gate, up if up < _FAR / 2 else None
                yield {"clamp": None, "linear_offset": 0.0, "softcaps": softcaps}
        return
    at_small_gate = activate(POINTS.new_tensor([[_SMALL, 1]]), Activation.named(name)).item()
    offset, far = (outputs[:2] / at_small_gate).tolist()
    if 0 < (clamp := round(far - offset, 6)) < 2 * _FAR:
        yield {"clamp": clamp if clamp < _FAR / 2 else None, "linear_offset": round(offset, 6)}
