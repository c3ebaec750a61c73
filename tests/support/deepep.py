"""Stands in for DeepEP's two collectives, under Megatron's real manager. For ranks."""

import torch
from torch import distributed


def _exchanged(rows, handle, group, back=False):
    from megatron.core.tensor_parallel import all_to_all

    _, sent, received, _ = handle
    return all_to_all(group, rows, *((sent, received) if back else (received, sent)))


def _dispatch(x, indices, probs, num_experts, group, **_):
    """A token goes once to each rank that has any of its experts."""
    local = num_experts // group.size()
    owners = torch.where(indices < 0, -1, indices // local)
    wanted = torch.stack([(owners == rank).any(1) for rank in range(group.size())])
    sent, received = wanted.sum(1), torch.empty(group.size(), dtype=torch.int64)
    distributed.all_to_all_single(received, sent, group=group)
    handle = (tokens := wanted.nonzero()[:, 1]), sent.tolist(), received.tolist(), len(x)
    x, indices, probs = (_exchanged(each[tokens], handle, group) for each in (x, indices, probs))
    is_here = (indices >= 0) & (indices // local == group.rank())
    indices = torch.where(is_here, indices % local, -1)
    return x, indices, probs * is_here, indices[is_here].bincount(minlength=local), handle


def _combine(x, group, handle, **_):
    tokens, *_, length = handle
    rows = _exchanged(x, handle, group, back=True)
    return rows.new_zeros(length, rows.shape[1]).index_add(0, tokens, rows), None


def stand_in():
    from megatron.core.transformer.moe import token_dispatcher

    token_dispatcher.fused_dispatch, token_dispatcher.fused_combine = _dispatch, _combine
    token_dispatcher.set_deepep_num_sms = lambda _: None
