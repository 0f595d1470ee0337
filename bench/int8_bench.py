"""A ranking request over int8 rows, beside our float32 rows and FBGEMM's int8 inference kernel.

26 tables of Criteo's sizes and dim 64, all in memory, and 128 candidates. Ids are drawn by
Zipf 1.05. Each side runs on one core, and returns a new float32 array.
"""

import dataclasses
import itertools
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from collection_bench import CRITEO, fill, room_for, scaled
from python_bench import fbgemm_ops, interleave, ratio, report, run_chosen
from safetensors.torch import load_file

import embertier

CANDIDATES, REQUESTS = 128, 1999


def filled(dtype: str) -> embertier.Collection:
    """Rows of both dtypes are rounded from the same initial ones."""
    group = embertier.Collection(
        {"dim": CRITEO.dim, "dtype": dtype, "initializer": {"kind": "normal"}, "threads": 1}
        | {"host": room_for(sum(CRITEO.sizes)), "tables": {name: {} for name in CRITEO.names}}
    )
    for name, rows in zip(CRITEO.names, CRITEO.sizes, strict=True):
        fill(group[name], rows)
    return group


def fbgemm_over(group: embertier.Collection) -> Any:
    """It gets our codes. Its scales and offsets are float16. None if it does not load."""
    if (ops := fbgemm_ops("int8", "inference")) is None:
        return None
    kind = CRITEO.dim, ops.SparseType.INT8, ops.EmbeddingLocation.HOST
    layer = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, rows, *kind) for name, rows in zip(CRITEO.names, CRITEO.sizes, strict=True)],
        device="cpu",
        output_dtype=ops.SparseType.FP32,
        bounds_check_mode=ops.BoundsCheckMode.NONE,  # Its fastest.
    )
    layer.initialize_weights()
    for name, (codes, scales) in zip(CRITEO.names, layer.split_embedding_weights(), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            group[name].save(folder)
            for part in map(load_file, Path(folder).glob("*.safetensors")):
                keys, (ours, our_scales) = part["keys"], part["weights"].split(CRITEO.dim, dim=1)
                codes[keys] = ours
                scales[keys] = our_scales.contiguous().view(torch.float32).half().view(torch.uint8)
    return layer


@torch.inference_mode()
def request(name: str, bag: int) -> None:
    small, wide, fbgemm = sides()
    work = dataclasses.replace(CRITEO, batch=CANDIDATES * bag)
    ids = list(itertools.islice(work.batches(0), scaled(REQUESTS // bag)))
    offsets = np.ascontiguousarray(work.offsets()[::bag])
    contenders = {
        "int8": lambda i: small.lookup_pooled(ids[i % len(ids)], offsets),
        "float32": lambda i: wide.lookup_pooled(ids[i % len(ids)], offsets),
    }
    if fbgemm is not None:
        indices = [torch.from_numpy(each).int() for each in ids]
        starts = torch.from_numpy(offsets).int()
        contenders["fbgemm"] = lambda i: fbgemm(indices[i % len(ids)], starts)
        np.testing.assert_allclose(contenders["int8"](0), contenders["fbgemm"](0), atol=1e-3 * bag)
    seconds = interleave(contenders, scaled(3000 // bag), warm_ups=100)
    speedups = {f"speedup_vs_{p}": ratio(seconds[p], seconds["int8"]) for p in list(seconds)[1:]}
    report(name, seconds, **speedups)


@cache
def sides() -> tuple[Any, Any, Any]:
    torch.set_num_threads(1)
    small = filled("int8")
    return small, filled("float32"), fbgemm_over(small)


if __name__ == "__main__":
    run_chosen({f"int8/request/bag{bag}": partial(request, bag=bag) for bag in (1, 8)})
