"""Sharders that keep the tables of a TorchRec model in an Embertier collection."""

from embertier.torchrec import _framework  # noqa: F401  (its checks come first)
from embertier.torchrec._sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"]
