"""Pads a vocabulary that tensor parallelism does not divide, with no effect on the results.

`model.vocab_size` is always the true size. Only the embedding and the output layer have the padding
rows, and Megatron drops or zero-fills those when it loads a checkpoint under another layout.
"""

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn


def padded_vocab_size(vocab_size: int, tensor_parallel_size: int) -> int:
    return vocab_size + -vocab_size % tensor_parallel_size


def mask_vocabulary_padding(model: GPTModel, vocab_size: int) -> None:
    """Give the padding tokens a probability of zero, and so their rows a gradient of zero."""
    model.unpadded_vocab_size = vocab_size
    width = model.vocab_size // model.config.tensor_model_parallel_size
    real = max(0, vocab_size - width * parallel_state.get_tensor_model_parallel_rank())

    def mask(_layer: nn.Module, _inputs: object, outputs: tuple[Tensor, Tensor | None]) -> None:
        # Autograd need not see this write, for which it would copy the logits' gradient. The value
        # is finite because a fused softmax may subtract one padding logit from another.
        logits = outputs[0].detach()
        logits[..., real:] = torch.finfo(logits.dtype).min

    if model.post_process and real < width:
        model.output_layer.register_forward_hook(mask)
