"""With `delay_wgrad`, any order of calls gives the undelayed update or an error that names it."""

import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import optimizer as optimizers

from tests.support.cases import DEVICE, give_main_grads, make_batch, make_layer

pytestmark = pytest.mark.smoke


def loss(layer, seed=0):
    return make_batch(layer, [5, 0, 9, 3], seed=seed).forward(layer).square().sum()


def penalty(layer):
    return sum(parameter.square().sum() for parameter in layer.parameters())


def update(layer):
    for parameter in layer.parameters():
        if (gradient := getattr(parameter, "main_grad", parameter.grad)) is not None:
            parameter.data.sub_(0.01 * gradient)


def clipping_first(layer):
    loss(layer).backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
    layer.backward_dw()
    update(layer)


def unscaling_first(layer):
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.01), torch.amp.GradScaler(DEVICE.type)
    scaler.scale(loss(layer)).backward()
    scaler.unscale_(optimizer)
    layer.backward_dw()
    scaler.step(optimizer)


def never_calling_backward_dw(layer):
    optimizer = torch.optim.Adam(layer.parameters(), 0.01, fused=True)
    for step in range(2):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: [loss(layer, seed).backward() for seed in (step, 9)])


def reading_without_an_operation(layer):
    for read in (copy.deepcopy, lambda gradient: torch.tensor(gradient.tolist(), device=DEVICE)):
        loss(layer).backward()
        for parameter in layer.parameters():
            parameter.grad = read(parameter.grad)
    update(layer)


def writing_without_an_operation(layer):
    def through_data(gradient):
        gradient.data = gradient.data.clamp(-0.01, 0.01)

    def through_dlpack(gradient):
        torch.from_dlpack(gradient).mul_(3)

    def through_storage(gradient):
        offset, strides = gradient.storage_offset(), gradient.stride()
        gradient.new_empty(0).set_(
            gradient.untyped_storage(), offset, gradient.shape, strides
        ).neg_()

    def one_by_one(gradient):
        gradient.apply_(abs) if gradient.is_cpu else gradient.abs_()

    for write in (through_storage, through_data, through_dlpack, one_by_one):
        loss(layer).backward()
        for gradient in [parameter.grad for parameter in layer.parameters()]:
            write(gradient)
        update(layer)
        layer.zero_grad()


def keeping_main_grads_that_were_taken_early(layer):
    """Python holds every other one, and only PyTorch the rest, while later steps come and go."""
    kept = []
    for step in range(3):
        loss(layer, step).backward()
        for index, parameter in enumerate(layer.parameters() if step == 1 else ()):
            holder = torch.empty_like(parameter)
            setattr(holder, ("grad", "held")[index % 2], parameter.main_grad)
            kept.append(holder)
        layer.backward_dw()
        if step == 1:
            give_main_grads(layer)
    for parameter, holder in zip(layer.parameters(), kept, strict=True):
        parameter.data.sub_(0.01 * getattr(holder, "held", holder.grad))
    update(layer)


def skipping(zero_grad):
    def loop(layer):
        masters = [parameter.detach().clone() for parameter in layer.parameters()]
        optimizer = torch.optim.SGD(masters, 0.001)
        for step in range(4):
            (loss(layer, step) * (torch.nan if step == 1 else 1)).backward()
            if step != 1:
                layer.backward_dw()
                for master, parameter in zip(masters, layer.parameters(), strict=True):
                    master.grad = getattr(parameter, "main_grad", parameter.grad)
                optimizer.step()
                nn.utils.vector_to_parameters(
                    torch.cat([m.flatten() for m in masters]), layer.parameters()
                )
            zero_grad(layer)

    return loop


def zero_main_grads(layer):
    torch._foreach_zero_([parameter.main_grad for parameter in layer.parameters()])


def zeroing_one_projection(layer, zero_grad=nn.Module.zero_grad):
    loss(layer).backward()
    zero_grad(layer.linear_fc1)
    loss(layer, 1).backward()
    layer.backward_dw()
    layer.backward_dw()
    update(layer)


def putting_the_buffers_back(loop):
    """As a wrapper does that keeps the buffers, and hands them out anew for each step."""

    def with_buffers(layer):
        give_main_grads(layer)
        buffers = {parameter: parameter.main_grad for parameter in layer.parameters()}

        def put_back(module):
            for parameter in module.parameters():
                parameter.main_grad = buffers[parameter].zero_()

        loop(layer, put_back)

    return with_buffers


def freezing_first(layer):
    loss(layer).backward()
    if layer.requires_grad_(False).need_backward_dw():
        layer.backward_dw()
    update(layer)


def freezing_before_backward(layer):
    total = loss(layer)
    layer.linear_fc1.requires_grad_(False)
    total.backward()
    layer.backward_dw()
    update(layer)


def moving_first(layer):
    loss(layer).backward()
    layer.double().backward_dw()
    update(layer.float())


def regularised(layer, inputs=None):
    for seed in range(2):
        (loss(layer, seed) + penalty(layer)).backward(inputs=inputs)
    layer.backward_dw()
    layer.backward_dw()
    update(layer)


def hooked(register, with_inputs=False):
    def loop(layer):
        held = [register(parameter) for parameter in layer.parameters()]
        regularised(layer, [*layer.parameters()] if with_inputs else None)
        del held

    return loop


def clamping(parameter):
    parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def clamping_at_the_node(parameter):
    node = get_gradient_edge(parameter).node
    node.register_prehook(lambda gradients: (gradients[0].clamp(-0.01, 0.01),))
    return node


def hooking_later(register):
    """After a pass that found no hook, and between the next forward and its backward."""

    def loop(layer):
        loss(layer).backward()
        layer.backward_dw()
        total = loss(layer, 1)
        register([*layer.parameters()][-1])
        total.backward()
        layer.backward_dw()
        update(layer)

    return loop


def consuming(parameter):
    def consume(parameter):
        parameter.data.sub_(0.01 * parameter.grad.sign())
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(consume)


def flat_buffer_for(layer, attribute):
    sizes = [parameter.numel() for parameter in layer.parameters()]
    flat = torch.zeros(sum(sizes), device=DEVICE)
    for parameter, part in zip(layer.parameters(), flat.split(sizes), strict=True):
        setattr(parameter, attribute, part.view_as(parameter))
    return flat, sizes


def updating_from_a_flat_buffer(attribute):
    def loop(layer):
        flat, sizes = flat_buffer_for(layer, attribute)
        for step in range(2):
            loss(layer, step).backward()
            for parameter, part in zip(layer.parameters(), flat.split(sizes), strict=True):
                parameter.detach().sub_(0.001 * part.view_as(parameter))

    return loop


def overwriting_only_at_first(layer):
    give_main_grads(layer, fill=torch.nan)
    for seed in range(2):
        for parameter in layer.parameters():
            parameter.overwrite_main_grad = seed == 0
        loss(layer, seed).backward()
    layer.backward_dw()
    layer.backward_dw()
    update(layer)


def taking_the_gradients_away(layer):
    loss(layer).backward()
    taken = [parameter.grad for parameter in layer.parameters()]
    nn.Sequential(layer).zero_grad()
    layer.backward_dw()
    for parameter, gradient in zip(layer.parameters(), taken, strict=True):
        parameter.data.sub_(gradient)


def with_main_grads(loop):
    return lambda layer: (give_main_grads(layer), loop(layer))


DELAYED, EARLY, REFUSED = "the wgrads wait", "they run early, with a warning", "an error"
ORDERS = {
    "clip_grad_norm_ first": (clipping_first, EARLY),
    "unscale_ first": (unscaling_first, EARLY),
    "a fused step, and no backward_dw": (never_calling_backward_dw, EARLY),
    "deepcopy and tolist": (reading_without_an_operation, EARLY),
    "writing without an operation": (writing_without_an_operation, EARLY),
    "keeping main_grad": (with_main_grads(keeping_main_grads_that_were_taken_early), DELAYED),
    "the model's zero_grad": (skipping(lambda m: nn.Sequential(m).zero_grad()), DELAYED),
    "zeroing in place": (skipping(lambda m: nn.Sequential(m).zero_grad(False)), DELAYED),
    "the layer's zero_grad": (skipping(lambda m: m.zero_grad()), DELAYED),
    "zeroing main_grad": (with_main_grads(skipping(zero_main_grads)), DELAYED),
    "discard_wgrads": (skipping(lambda m: (m.discard_wgrads(), m.zero_grad(False))), DELAYED),
    "zeroing one projection": (zeroing_one_projection, DELAYED),
    "zeroing one's main_grad": (
        with_main_grads(lambda m: zeroing_one_projection(m, zero_main_grads)),
        DELAYED,
    ),
    "putting main_grad back": (putting_the_buffers_back(lambda m, put: skipping(put)(m)), DELAYED),
    "putting one's main_grad back": (putting_the_buffers_back(zeroing_one_projection), DELAYED),
    "freezing first": (freezing_first, DELAYED),
    "freezing first, with main_grad": (with_main_grads(freezing_first), DELAYED),
    "freezing before backward": (freezing_before_backward, DELAYED),
    "a move first": (moving_first, DELAYED),
    "a regulariser": (regularised, DELAYED),
    "a hook and a regulariser": (hooked(clamping), EARLY),
    "a hook and backward(inputs=...)": (hooked(clamping, with_inputs=True), EARLY),
    "a hook on the node": (hooked(clamping_at_the_node), EARLY),
    "a later hook": (hooking_later(clamping), EARLY),
    "a later hook on the node": (hooking_later(clamping_at_the_node), EARLY),
    "an optimizer in a hook": (hooked(consuming), EARLY),
    "overwrite_main_grad at first": (overwriting_only_at_first, DELAYED),
    "a flat .grad": (updating_from_a_flat_buffer("grad"), EARLY),
    "a flat main_grad": (updating_from_a_flat_buffer("main_grad"), REFUSED),
    "reading main_grad first": (
        with_main_grads(lambda m: (loss(m).backward(), update(m))),
        REFUSED,
    ),
    "taking the gradients away": (taking_the_gradients_away, REFUSED),
}


@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
@pytest.mark.parametrize("order", ORDERS)
def test_the_update_is_the_undelayed_one_or_an_error(order, layout):
    loop, outcome = ORDERS[order]
    start, undelayed, delayed = (
        make_layer("torch", layout=layout, delay_wgrad=delay) for delay in (False, False, True)
    )
    loop(undelayed)
    assert not torch.equal(*(each.linear_fc2.first_weight() for each in (start, undelayed)))
    if outcome is REFUSED:
        with pytest.raises(RuntimeError, match="delay_wgrad"):
            loop(delayed)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop(delayed)
    assert any("delay_wgrad" in str(each.message) for each in caught) == (outcome is EARLY)
    torch.testing.assert_close(delayed.state_dict(), undelayed.state_dict(), rtol=1e-5, atol=1e-7)


def test_no_hook_is_put_on_optimizers_and_a_layer_that_waits_can_be_freed():
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    before = copy.copy(hooks[0]), copy.copy(hooks[1])
    layer = make_layer("torch", delay_wgrad=True, fp8="blockwise")
    layer.cache_fp8_weights()
    loss(layer).backward()
    assert hooks == before
    assert not any("moe_plugin" in hook.__module__ for each in hooks for hook in each.values())

    kept, other = layer.linear_fc1.weight, weakref.ref(layer.linear_fc2.weight)
    del layer
    gc.collect()
    assert other() is None
    with pytest.raises(RuntimeError, match=r"outlived its layer.*delay_wgrad"):
        kept.grad.sum()


def test_the_guard_of_a_main_grad_is_made_once_and_keeps_nothing_alive():
    layer = make_layer("torch", delay_wgrad=True)
    give_main_grads(layer)
    weight, guards = layer.linear_fc1.weight, []
    for _ in range(2):
        loss(layer).backward()
        guards.append(weakref.ref(weight.main_grad))
        layer.backward_dw()
    assert guards[0]() is guards[1]() is not None
    assert not weakref.getweakrefs(weight)  # which `swap_tensors` would refuse
    buffer = weakref.ref(weight.main_grad)
    del weight.main_grad
    assert buffer() is guards[0]() is None


def test_native_code_is_not_given_a_guards_null_pointer():
    layer = make_layer("torch", delay_wgrad=True)
    loss(layer).backward()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.to_dlpack(layer.linear_fc1.weight.grad)


@pytest.mark.parametrize("delay", [False, True])
def test_threads_that_share_a_layer_take_turns_with_main_grad(delay, monkeypatch):
    """Each wgrad lets the other thread in, if it can, between reading and writing its buffer."""
    from moe_plugin.backends.torch.kernels import TorchKernels

    def racing(kernels, groups, operands, into):
        before = into.weight.tensors.clone()
        threading.Event().wait(0.02)
        into.weight.tensors.copy_(before)
        wgrad(kernels, groups, operands, into)

    def work(layer):
        loss(layer).backward()
        layer.backward_dw()

    alone, shared = (make_layer("torch", delay_wgrad=delay) for _ in range(2))
    for layer in (alone, shared):
        give_main_grads(layer)
    work(alone)
    wgrad = TorchKernels.wgrad
    monkeypatch.setattr(TorchKernels, "wgrad", racing)
    threads = [threading.Thread(target=work, args=(shared,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for one, two in zip(alone.parameters(), shared.parameters(), strict=True):
        torch.testing.assert_close(two.main_grad, 2 * one.main_grad)
