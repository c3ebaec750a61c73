"""The routers' auxiliary losses as their papers define them, with a coefficient of 1."""

import torch


def plain_gradient(router, chunks, balancing):
    """Of the balancing loss or else the z-loss, for the first sample of the router's inputs."""
    from megatron.core import tensor_parallel

    weight, loss = router.weight.detach().double().requires_grad_(), 0
    for chunk in chunks:
        x = tensor_parallel.gather_from_sequence_parallel_region(chunk[:, 0].contiguous())
        logits = x.double() @ weight.T
        chosen = logits.topk(router.topk).indices.flatten()
        shares = chosen.bincount(minlength=len(weight)) / len(chosen)
        if balancing:
            loss += len(weight) * (shares * logits.softmax(1).mean(0)).sum()
        else:
            loss += logits.logsumexp(1).square().mean()
    return torch.autograd.grad(loss / len(chunks), weight)[0]
