"""What people do to a model between steps, for test_torch_differential.py."""

import copy
import io
import pickle
import tempfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, prune
from torch.optim import swa_utils
from torch_rig import ALL, DIM, RAISES, ROWS, SAME, WARNS, raises, same, warns


def each_parameter(change):
    """Changes every parameter of a trained model."""

    def operation(rig):
        rig.train()
        with torch.no_grad():
            for parameter in rig.parameters:
                change(parameter)

    return operation


# Initialising

WARNS |= {
    "init_normal": each_parameter(nn.init.normal_),
    "init_zeros": each_parameter(nn.init.zeros_),
    "init_data": each_parameter(lambda p: p.data.uniform_(-0.1, 0.1)),
    "assign_data": each_parameter(lambda p: setattr(p, "data", torch.ones(p.shape))),
    "assign_a_weight": lambda rig: setattr(
        rig.model.items, "weight", nn.Parameter(torch.eye(ROWS, DIM))
    ),
    "clamp_weights": each_parameter(lambda p: p.clamp_(-0.1, 0.1)),
    "log_weight_norms": each_parameter(lambda p: p.detach().norm()),
}
RAISES |= {
    "init_weight": lambda rig: nn.init.xavier_uniform_(rig.model.items.weight),
    "tie_an_output_layer": lambda rig: setattr(rig.model.head, "weight", rig.model.items.weight),
    "pruning": lambda rig: prune.l1_unstructured(rig.model.items, "weight", 0.5),
}


@same
def pretrained_rows(rig):
    rig.model.items.load_state_dict({"weight": torch.eye(ROWS, DIM)})
    rig.train()


@same
def a_pretrained_padding_row_of_zeros(rig):
    layer = rig.twin(padding_idx=DIM).items
    layer.load_state_dict({"weight": torch.eye(ROWS, DIM)})
    return layer(ALL)


@warns
def a_pretrained_padding_row_of_ones(rig):
    rig.twin(padding_idx=0).items.load_state_dict({"weight": torch.ones(ROWS, DIM)})


@same
def built_on_meta(rig):
    rig.train()
    with torch.device("meta"):
        model = rig.twin()
    model.to_empty(device="cpu").bags.load_state_dict(rig.model.bags.state_dict())
    model.load_state_dict(rig.model.state_dict())
    return model(rig.batch())


@same
def each_parameter_registered_on_meta(rig):  # Accelerate's init_empty_weights().
    register = nn.Module.register_parameter

    def register_empty(module, name, parameter):
        register(module, name, type(parameter)(parameter.to("meta"), **vars(parameter)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Module, "register_parameter", register_empty)
        model = rig.twin()
    model.load_state_dict(rig.model.state_dict(), assign=True)
    return model(rig.batch())


@same
def moved_to_meta_and_back(rig):
    rig.train()
    state = copy.deepcopy(rig.model.state_dict())
    rig.model.to("meta").to_empty(device="cpu").load_state_dict(state)


# Copying and averaging


def with_a_twin(change):
    def operation(rig):
        twin = rig.twin()
        rig.train()
        with torch.no_grad():
            change(list(twin.parameters()), rig.parameters)

    return operation


def pairwise(change):
    return with_a_twin(lambda *lists: [change(*pair) for pair in zip(*lists, strict=True)])


RAISES |= {
    "deepcopy": lambda rig: copy.deepcopy(rig.model),
    "averaged_model": lambda rig: swa_utils.AveragedModel(rig.model),
    "lerp_a_twin": pairwise(lambda mine, live: mine.lerp_(live, 0.5)),
    "copy_to_a_target_network": pairwise(lambda mine, live: mine.data.copy_(live.data)),
    "foreach_average": with_a_twin(lambda *ps: swa_utils.get_ema_multi_avg_fn()(*ps, 1)),
}
WARNS |= {
    "polyak_average": pairwise(lambda mine, live: mine.copy_(0.9 * mine + 0.1 * live)),
    "shadow_parameters": each_parameter(lambda p: p.detach().clone()),
    "deepcopy_parameters": lambda rig: copy.deepcopy(rig.parameters),
    "parameters_to_vector": lambda rig: parameters_to_vector(rig.parameters),
}


def average_through_state_dicts(rig, twin):
    for name, mine in twin.state_dict().items():
        if mine.is_floating_point():
            mine.data.lerp_(rig.model.state_dict()[name], 0.5)
    twin(rig.batch())


@warns
def average_state_dicts_in_place(rig):
    rig.train()
    twin = rig.twin()
    twin.load_state_dict(rig.model.state_dict())
    average_through_state_dicts(rig, twin)


@raises
def average_state_dicts_of_other_ids(rig):
    rig.train()
    average_through_state_dicts(rig, rig.twin())


@same
def edit_a_state_dict_and_load_it(rig):
    rig.model.items.load_state_dict({"weight": torch.eye(ROWS, DIM)})
    state = copy.copy(rig.model.items.state_dict())
    state["weights" if rig.ours else "weight"] *= 2
    rig.model.items.load_state_dict(state)


@same
def keep_the_best_state(rig):
    rig.train()
    best = copy.deepcopy(rig.model.state_dict())
    rig.train()
    rig.model.load_state_dict(best)


# Freezing


@same
def freeze_and_thaw(rig):
    rig.model.items.requires_grad_(False)
    rig.train()
    frozen = rig.outcome()
    for parameter in rig.parameters:
        parameter.requires_grad = True
    rig.train()
    return frozen


@same
def freeze_between_backward_and_step(rig):
    rig.backward()
    rig.model.requires_grad_(False)
    rig.step()


@same
def evaluation(rig):
    rig.train()
    with torch.inference_mode():
        return rig.model.eval()(rig.batch())


# Moving and casting


@same
def cast_up_and_back(rig):
    rig.train(lambda: rig.model.double().float() is None)


@same
def cast_each_parameter(rig):  # Accelerate's upcasting.
    for parameter in rig.parameters:
        parameter.data = parameter.data.to(torch.float64)
    rig.train(lambda: clip_grad_norm_(rig.parameters, 0.1))


@same
def move_and_share(rig):
    rig.model.to("cpu", non_blocking=True).cpu().share_memory()
    rig.train()


@same
def describe_the_parameters(rig):  # Lightning's model summary.
    text = [f"{p} {p.numel() * p.element_size()} {p.shape} {p.data_ptr()}" for p in rig.parameters]
    return len(text), sum(p.requires_grad for p in rig.parameters)


# Saving


def saved_and_loaded(through):
    def operation(rig):
        rig.train()
        twin = rig.twin()
        twin.items.load_state_dict(through(rig.model.items.state_dict(), twin.items))
        rig.use(twin)
        rig.train()

    return operation


def through_a_file(state, _):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_distributed_checkpoint(state, layer):
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"layer": state}, checkpoint_id=folder)
        loaded = {"layer": layer.state_dict()}
        dcp.load(loaded, checkpoint_id=folder)
    return loaded["layer"]


SAME |= {
    "torch_save": saved_and_loaded(through_a_file),
    "safetensors": saved_and_loaded(
        lambda state, _: safetensors.torch.load(safetensors.torch.save(state))
    ),
    "distributed_checkpoint": saved_and_loaded(through_distributed_checkpoint),
}
WARNS["save_named_parameters"] = lambda rig: pickle.dumps(dict(rig.model.named_parameters()))
RAISES |= {
    "save_the_whole_model": lambda rig: torch.save(rig.model, io.BytesIO()),
    "get_model_state_dict": lambda rig: get_model_state_dict(rig.model),
    "load_a_state_dict_cast_to_half": lambda rig: rig.model.load_state_dict(
        {name: values.half() for name, values in rig.model.state_dict().items()}
    ),
}
