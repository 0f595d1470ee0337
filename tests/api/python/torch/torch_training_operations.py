"""What people do in a training step, for test_torch_differential.py."""

import copy
import io
import math

import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch_rig import ALL, LR, SAME, WARNS, raises, same, warns


def each_gradient(use, backward=None):
    """Calls `use` with every parameter, between backward and step."""
    return lambda rig: rig.train(
        lambda: [use(p) for p in rig.parameters], backward=backward and (lambda: backward(rig))
    )


def set_grad(compute):
    return lambda parameter: setattr(parameter, "grad", compute(parameter.grad))


def ignoring_result(change):
    return lambda parameter: change(parameter.grad) is None


# Optimizers


class SignDescent(optim.Optimizer):
    """Written as the tutorials write one, and using the gradient as scratch space."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=lambda: None):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.data.sign_().mul_(self.defaults["lr"]))


def dense_optimizer(make, **options):
    def operation(rig):
        rig.use_dense(make, **options)
        rig.train()

    return operation


SAME |= {
    "adamw": dense_optimizer(optim.AdamW),
    "fused_adam": dense_optimizer(optim.Adam, fused=True),
    "foreach_nesterov": dense_optimizer(
        optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True
    ),
    "adagrad": dense_optimizer(optim.Adagrad, initial_accumulator_value=0.1),
    "adafactor": dense_optimizer(optim.Adafactor),
    "rmsprop": dense_optimizer(optim.RMSprop, centered=True),
    "a_hand_written_optimizer": dense_optimizer(SignDescent),
}


@same
def a_closure_that_clips(rig):  # Lightning runs the whole training step inside `step`.
    def closure():
        rig.model.zero_grad()
        rig.backward()
        clip_grad_value_(rig.parameters, 0.05)

    rig.dense.step(closure)
    rig.sparse.step()


@same
def a_closure_beside_a_hand_written_optimizer(rig):
    def closure():
        rig.backward()
        rig.rows.grad.div_(4)

    rig.use_dense(SignDescent)
    rig.dense.step(closure)
    rig.sparse.step()


@same
def a_wrapper_that_scales_before_it_steps(rig):
    class Halving(optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        def step(self):
            rig.rows.grad.div_(2)
            self.inner.step()

    rig.sparse = Halving(rig.sparse)
    rig.train()


@same
def accumulation(rig):
    rig.train(rig.backward)


@same
def zeroing_in_place(rig):
    rig.backward()
    rig.model.zero_grad(set_to_none=False)
    rig.backward()
    rig.step()


@same
def stepping_inside_backward(rig):
    def step(_):
        clip_grad_value_(rig.rows, 0.05)
        rig.sparse.step()
        rig.sparse.zero_grad()

    rig.rows.register_post_accumulate_grad_hook(step)
    rig.backward()
    rig.backward()


@same
def an_optimizers_state_moved_and_reloaded(rig):  # Accelerate's prepare().
    rig.use_dense(optim.Adam)
    rig.train()
    for optimizer in (rig.dense, rig.sparse):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    rig.train()


@warns
def descent_by_hand(rig):
    rig.backward()
    with torch.no_grad():
        for parameter in rig.parameters:
            parameter -= LR * parameter.grad


@warns
def only_a_dense_optimizer(rig):
    model = rig.twin()
    optimizer = optim.Adam(model.parameters())
    for _ in range(2):
        model(rig.batch()).sum().backward()
        optimizer.step()


@warns
def weight_decay_in_the_group(rig):
    rig.sparse.param_groups[0]["weight_decay"] = 0.1
    rig.train()


# Schedulers


def scheduler(make, *arguments, **options):
    def operation(rig):
        schedule = make(rig.sparse, *arguments, **options)
        rig.train(after_step=schedule.step)

    return operation


SAME |= {
    "step_lr": scheduler(lr_scheduler.StepLR, 1, 0.5),
    "cosine": scheduler(lr_scheduler.CosineAnnealingLR, 4),
    "warm_up": scheduler(lr_scheduler.LambdaLR, lambda step: step / 3),
    "swa_lr": scheduler(swa_utils.SWALR, 0.01),
    "one_cycle": scheduler(lr_scheduler.OneCycleLR, 0.5, 10, cycle_momentum=False),
    "cyclic": scheduler(lr_scheduler.CyclicLR, 0.01, 0.5, 2, cycle_momentum=False),
}
WARNS |= {
    "one_cycle_of_momentum": scheduler(lr_scheduler.OneCycleLR, 0.5, 10),
    "cyclic_momentum": scheduler(lr_scheduler.CyclicLR, 0.01, 0.5, 2),
}


@same
def plateau(rig):
    schedule = lr_scheduler.ReduceLROnPlateau(rig.sparse, patience=0)
    rig.train(after_step=lambda: schedule.step(1.0))


# Gradients


def clipping(clip, *arguments, **options):
    return lambda rig: rig.train(lambda: clip(rig.parameters, *arguments, **options))


def spoil_one_row(rig):
    rig.backward()
    (rig.model.items(ALL[:2]) * torch.tensor([[math.nan, 1, math.inf], [1, 2, 3]])).sum().backward()


def cleaning(clean):
    return each_gradient(clean, backward=spoil_one_row)


SAME |= {
    "clip_norm": clipping(clip_grad_norm_, 0.1),
    "clip_norm_foreach": clipping(clip_grad_norm_, 0.1, 1, foreach=True),
    "clip_value": clipping(clip_grad_value_, 0.05),
    "clip_value_foreach": clipping(clip_grad_value_, 0.05, foreach=True),
    "clamp_data": each_gradient(ignoring_result(lambda g: g.data.clamp_(-0.05, 0.05))),
    "assign_a_clamp": each_gradient(set_grad(lambda g: g.clamp(-0.05, 0.05))),
    "assign_a_quotient": each_gradient(set_grad(lambda g: g / 4)),
    "assign_to_data": each_gradient(lambda p: setattr(p.grad, "data", 0.5 * p.grad.data)),
    "assign_zeros": each_gradient(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "normalise": each_gradient(set_grad(lambda g: g / g.norm())),
    "negate": each_gradient(ignoring_result(lambda g: g.neg_())),
    "log_norms": each_gradient(lambda p: p.grad.data.norm(2)),  # Lightning's grad_norm().
    "log_a_flat_copy": each_gradient(lambda p: p.grad.detach().double().flatten().norm().float()),
    "log_squares": each_gradient(lambda p: (p.grad**2).sum()),
    "log_the_largest": each_gradient(lambda p: p.grad.abs().max()),
    "count_nonzeros": each_gradient(lambda p: torch.linalg.vector_norm(p.grad, 0)),
    "nan_to_num": cleaning(ignoring_result(lambda g: g.nan_to_num_(0, 1, -1))),
    "nan_to_num_out": cleaning(ignoring_result(lambda g: torch.nan_to_num(g, 0, 1, -1, out=g))),
    "assign_nan_to_num": cleaning(set_grad(lambda g: torch.nan_to_num(g, posinf=0))),
    "mask": cleaning(ignoring_result(lambda g: g.__setitem__(g.isinf() | (g != g), 0))),
    "masked_fill": cleaning(ignoring_result(lambda g: g.masked_fill_(~g.isfinite(), 0))),
    "where": cleaning(
        ignoring_result(lambda g: g.copy_(torch.where(g.isfinite(), g, torch.zeros_like(g))))
    ),
    "count_and_drop": cleaning(lambda p: (p.grad.isnan().sum(), p.grad.zero_() is None)),
}
WARNS |= {
    "gradient_noise": each_gradient(lambda p: p.grad.add_(torch.randn(p.shape), alpha=0.01)),
    "decay_through_the_gradient": each_gradient(lambda p: p.grad.add_(p.data, alpha=0.01)),
    "zero_one_rows_gradient": each_gradient(lambda p: p.grad.__setitem__(0, 0)),
    "a_gradient_cast_to_bool": each_gradient(lambda p: p.grad.to(torch.bool).sum()),
    "a_gradients_mean": each_gradient(lambda p: p.grad.abs().mean()),
    "a_gradients_histogram": each_gradient(lambda p: p.grad.cpu().numpy()),
    "assign_another_tensor": each_gradient(set_grad(lambda g: torch.ones(g.shape))),
    "one_flat_gradient": lambda rig: rig.train(
        lambda: torch.cat([p.grad.view(-1) for p in rig.parameters])
    ),
}


@same
def a_norm_logged_after_the_step(rig):
    return rig.train(after_step=lambda: rig.rows.grad.norm())


@same
def loss_scaling(rig):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(rig.loss()).backward()
    for optimizer in (rig.dense, rig.sparse):
        scaler.unscale_(optimizer)
    clip_grad_norm_(rig.parameters, 0.1)
    for optimizer in (rig.dense, rig.sparse):
        scaler.step(optimizer)


@same
def a_hook_that_clamps(rig):
    for parameter in rig.parameters:
        parameter.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    rig.train(rig.backward)


@same
def a_hook_that_logs(rig):
    norms = []
    rig.rows.register_hook(lambda grad: norms.append(grad.norm()))
    rig.train()
    return norms


@warns
def a_hook_that_returns_its_own_tensor(rig):
    rig.rows.register_hook(lambda grad: torch.zeros(grad.shape))
    rig.train()


@same
def autograd_grad_assigned(rig):
    def backward():
        grads = torch.autograd.grad(rig.loss(), rig.parameters)
        for parameter, grad in zip(rig.parameters, grads, strict=True):
            parameter.grad = grad

    rig.train(backward=backward)


@same
def a_gradient_penalty(rig):
    def backward():
        loss = rig.model.head(rig.model.items(rig.batch())).square().mean()
        grads = torch.autograd.grad(loss, rig.parameters, create_graph=True)
        (loss + sum(grad.pow(2).sum() for grad in grads).sqrt()).backward()

    rig.train(backward=backward)


@same
def a_penalty_weighted_by_a_detached_gradient(rig):
    def backward():
        loss = rig.model.items(rig.batch()).pow(3).mean()
        (grad,) = torch.autograd.grad(loss, rig.rows, create_graph=True)
        (grad.detach().norm() * (2 * grad).square().sum()).backward()

    rig.train(backward=backward)


@same
def clipping_a_zeroed_gradient(rig):
    rig.backward()
    rig.model.zero_grad(set_to_none=False)
    clip_grad_value_(rig.parameters, 0.05)
    rig.backward()
    rig.step()


@same
def backward_to_some_inputs(rig):
    rig.train(backward=lambda: rig.loss().backward(inputs=[rig.rows]))
    rig.train(backward=lambda: rig.loss().backward(inputs=rig.parameters[1:]))


@same
def two_tasks_gradients_combined(rig):
    rig.backward()
    first = [parameter.grad for parameter in rig.parameters]
    rig.model.zero_grad()
    rig.backward()
    for parameter, grad in zip(rig.parameters, first, strict=True):
        parameter.grad = 0.25 * grad + parameter.grad.clone()
    rig.step()


@same
def gradients_handed_to_a_shared_model(rig):
    worker = rig.twin()
    worker(rig.batch()).sum().backward()
    for shared, local in zip(rig.parameters, worker.parameters(), strict=True):
        shared._grad = local.grad
    rig.step()


@warns
def an_l2_penalty(rig):
    rig.train(
        backward=lambda: (rig.loss() + sum(p.pow(2).sum() for p in rig.parameters)).backward()
    )


# The forward pass


def recomputed(reentrant):
    def operation(rig):
        one = torch.ones((), requires_grad=True)
        rig.forward = lambda ids: checkpoint(
            lambda gain: rig.model(ids) * gain, one, use_reentrant=reentrant
        )
        rig.train(lambda: clip_grad_norm_(rig.parameters, 0.1) is None)

    return operation


SAME |= {"recomputation": recomputed(False), "reentrant_recomputation": recomputed(True)}


@same
def autocast(rig):
    rig.forward = torch.autocast("cpu", torch.bfloat16)(rig.model.forward)
    rig.train()


@same
def jagged_ids(rig):
    ids = torch.nested.nested_tensor([ALL[:3], ALL[:0], ALL[2:4]], layout=torch.jagged)
    weights = ids * 0.25
    rows, bags = rig.model.items(ids), rig.model.bags(ids, per_sample_weights=weights)
    ((rows * weights.unsqueeze(-1)).values().square().sum() + bags.square().sum()).backward()
    rig.step()
    return rows.to_padded_tensor(0.0), bags


@same
def compiled(rig):
    rig.forward = torch.compile(rig.model, fullgraph=True, backend="aot_eager")
    rig.train(lambda: clip_grad_norm_(rig.parameters, 0.1))


@warns
def a_compiled_l2_penalty(rig):
    def loss(ids):
        return rig.model(ids).sum().to(rig.rows) + sum(p.pow(2).sum() for p in rig.parameters)

    torch.compile(loss, fullgraph=True, backend="eager")(rig.batch()).backward()


@same
def a_compiled_training_step(rig):
    rig.use_dense(optim.SGD, weight_decay=0.1, foreach=True)

    @torch.compile(backend="aot_eager")
    def step():
        clip_grad_value_(rig.parameters, 0.05)
        rig.dense.step()

    for _ in range(2):
        rig.model.zero_grad()
        rig.backward()
        step()
        rig.sparse.step()


@same
def exported(rig):
    rig.train()
    file = io.BytesIO()
    torch.export.save(torch.export.export(rig.model, (rig.batch(),)), file)
    return torch.export.load(file).module()(rig.batch())


@raises
def torch_func(rig):
    def loss(parameters):
        return torch.func.functional_call(rig.model, parameters, rig.batch()).sum()

    torch.func.grad(loss)(dict(rig.model.named_parameters()))
