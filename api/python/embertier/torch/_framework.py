"""Checks that torch is installed, and has the private names that this package uses."""

from embertier._private_names import PrivateNames

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(
        f'embertier.torch needs PyTorch ({error}); run: pip install "embertier[torch]"'
    ) from error

PrivateNames(f"torch {torch.__version__}", tested="torch 2.16").need(
    "torch._library.custom_ops:CustomOpDef.register_effect",
    "torch._library.effects:EffectType.ORDERED",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.utils.hooks:unserializable_hook",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._current_graph_task_id",
    # _pending.py knows it by name. Under another, gradients would silently stay scaled.
    "torch:_amp_foreach_non_finite_check_and_unscale_",
)
