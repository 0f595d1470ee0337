"""PyTorch layers and an optimizer over Embertier tables, on one process or many."""

from embertier.torch import _framework  # noqa: F401  (its checks come first)
from embertier.torch._checkpoint import Checkpointer
from embertier.torch._collection_layers import EmbeddingBagCollection, EmbeddingCollection
from embertier.torch._layers import Embedding, EmbeddingBag
from embertier.torch._optimizer import Optimizer
from embertier.torch._prefetch import Prefetcher
from embertier.torch._state_dict import dense_state_dict

__all__ = [
    "Checkpointer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Optimizer",
    "Prefetcher",
    "dense_state_dict",
]
