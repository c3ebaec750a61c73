"""Whether LoRA on gpt-oss-120b fits one 80 GB GPU: counted from the shapes, and tried on one."""

import weakref

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_plugin.transformers
from moe_plugin.backends.gpu.slabs import BUFFER_BYTES
from moe_plugin.transformers.quantisers import Mxfp4Quantiser

TOKENS, RANK = 4096, 4
# Of an H100's 81,559 MiB, this leaves 2 GiB to the CUDA context and to fragmentation.
ROOM = 81_559 * 2**20 - 2**31


def model_with_adapters(device):
    """transformers' default config is the 120B model's."""
    moe_plugin.transformers.register()
    config = transformers.GptOssConfig()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="moe_plugin", dtype=torch.bfloat16
        )
    (quantiser := Mxfp4Quantiser(transformers.Mxfp4Config())).preprocess_model(model)
    torch.manual_seed(0)
    state = {name: random_like(name, each, device) for name, each in model.state_dict().items()}
    model.requires_grad_(False).load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    quantiser.postprocess_model(model)
    model.gradient_checkpointing_enable()
    lora = peft.LoraConfig(
        r=RANK, target_modules="all-linear", target_parameters=["gate_up_proj", "down_proj"]
    )
    with torch.device(device):
        return peft.get_peft_model(model, lora).train()


def random_like(name, tensor, device):
    if tensor.is_floating_point():
        return torch.empty_like(tensor, device=device).normal_(float("norm" in name), 0.02)
    codes = (118, 121) if name.endswith("_scales") else (0, 256)
    return torch.empty_like(tensor, dtype=torch.uint8, device=device).random_(*codes)


def train(model):
    """Two steps of two micro-batches, so that AdamW's state and the gradients meet a forward."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)
    text = torch.randint(200_000, (1, TOKENS), device=model.device)
    for _ in range(2):
        for _ in range(2):
            loss = model(text, labels=text, attention_mask=masks(model.device)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss


def masks(device):
    """transformers would read the positions to make these, which the meta device cannot."""
    causal = torch.full((1, 1, TOKENS, TOKENS), -1e9, dtype=torch.bfloat16, device=device).triu(1)
    return {"full_attention": causal, "sliding_attention": causal + causal.mT.tril(-128)}


class LiveBytes(TorchDispatchMode):
    """Follows the storage of every tensor that an operation returns."""

    def __init__(self, model):
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet()
        self._add(model.parameters())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self._add(each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result

    def _add(self, tensors):
        for storage in (each.untyped_storage() for each in tensors):
            if storage not in self._known:
                self._known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)

    def _free(self, size):
        self.now -= size


@pytest.mark.exhaustive
def test_counted_from_the_shapes():
    model = model_with_adapters("meta")
    with LiveBytes(model) as live:
        train(model)
    # The experts' operation hides its temporaries: the buffer, and six times a row's width at most.
    hidden = BUFFER_BYTES + 4 * TOKENS * 6 * 2880 * 2
    experts = sum(p.nbytes for p in model.parameters() if p.dtype == torch.uint8)
    print(f"experts {experts / 1e9:.1f} GB, peak {(live.peak + hidden) / 1e9:.1f} GB")
    assert experts == 36 * 128 * 3 * 2880**2 * 17 // 32
    assert experts < live.peak < ROOM - hidden


@pytest.mark.gpu
def test_tried_with_random_weights():
    if torch.cuda.mem_get_info()[0] < ROOM:
        pytest.skip("needs a GPU with 80 GB that nothing else is using")
    assert train(model_with_adapters("cuda")).isfinite()
    print(f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    assert torch.cuda.max_memory_allocated() < ROOM
