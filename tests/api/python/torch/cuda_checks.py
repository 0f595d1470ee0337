"""The layers on CUDA tensors, for the GPU bundle, whose machine may have no pytest.

With EMBERTIER_GPU=emulated they run on CPU tensors over the emulated device.
"""

import os
import threading
import unittest

import torch

import embertier.torch

EMULATED = os.environ.get("EMBERTIER_GPU") == "emulated"
DEVICE = torch.device("cpu" if EMULATED else "cuda:0")
NAMES, ROWS, DIM, BATCH, RATE = ["a", "b", "c"], 500, 16, 64, 0.1
needs_cuda = unittest.skipIf(EMULATED, "needs a GPU")


def batches(count):
    random = torch.Generator().manual_seed(0)
    offsets = torch.arange(0, 2 * len(NAMES) * BATCH + 1, 2, device=DEVICE)
    for _ in range(count):
        yield torch.randint(ROWS, (2 * len(NAMES) * BATCH,), generator=random).to(DEVICE), offsets


class Plain(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag.from_pretrained(each.clone(), freeze=False, mode="sum")
            for each in weights
        )

    def forward(self, ids, offsets):
        parts = zip(self.bags, ids.view(len(NAMES), BATCH, 2), strict=True)
        return torch.cat([bag(part) for bag, part in parts], dim=1)


class LayerChecks(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        torch.compiler.reset()
        self.group = embertier.Collection(
            {
                "dim": DIM,
                "initializer": {"kind": "normal"},
                "optimizer": {"kind": "sgd", "lr": RATE},
                "gpu": {"rows": 1024, "device": "emulated" if EMULATED else 0},
                "tables": {name: {} for name in NAMES},
            }
        )
        self.addCleanup(self.group.close)
        self.ours = embertier.torch.EmbeddingBagCollection(self.group).to(DEVICE)
        self.plain = Plain(self.weights()).to(DEVICE)

    def weights(self):
        return [torch.as_tensor(self.group[name].lookup(torch.arange(ROWS))) for name in NAMES]

    def train_both(self, wrap=lambda loss: loss, ahead=lambda loader: loader):
        scale = torch.linspace(0, 1, len(NAMES) * DIM, device=DEVICE)
        for layer, optimizer, loader, compiled in [
            (self.ours, embertier.torch.Optimizer(self.ours), ahead(batches(12)), wrap),
            (self.plain, torch.optim.SGD(self.plain.parameters(), RATE), batches(12), lambda f: f),
        ]:
            loss = compiled(lambda *batch, layer=layer: (layer(*batch) * scale).sin().sum())
            for batch in loader:
                loss(*batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        for actual, bag in zip(self.weights(), self.plain.bags, strict=True):
            torch.testing.assert_close(actual, bag.weight.detach().cpu(), atol=1e-4, rtol=1e-4)

    def test_eager(self):
        self.train_both()

    def test_prefetched(self):
        self.train_both(ahead=lambda each: embertier.torch.Prefetcher(each, {self.ours: tuple}))

    def test_prefetched_keys_are_all_found(self):
        keys = torch.arange(1000, 1100, device=DEVICE)
        self.group.prefetch({"a": keys}).wait()
        before = self.group.stats()["tiers"]["gpu"]["misses"]
        self.group.lookup({"a": keys})
        self.assertEqual(self.group.stats()["tiers"]["gpu"]["misses"], before)

    @needs_cuda
    def test_compiled_with_cuda_graphs(self):
        self.train_both(wrap=lambda loss: torch.compile(loss, mode="reduce-overhead"))

    @needs_cuda
    def test_call_during_a_capture_is_refused_and_the_capture_lives(self):
        ids, offsets = next(batches(1))
        total, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in (lambda: self.ours(ids, offsets), lambda: self.group["a"].lookup(ids)):
                with self.assertRaisesRegex(Exception, "captured in a CUDA graph"):
                    call()
            total += 1
        graph.replay()
        self.assertEqual(total.item(), 1)

    @needs_cuda
    def test_another_threads_call_leaves_a_capture_alone(self):
        total, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        found = []
        thread = threading.Thread(target=lambda: found.append(self.group["a"].lookup(range(9000))))
        with torch.cuda.graph(graph):
            thread.start()
            thread.join()
            total += 1
        graph.replay()
        self.assertEqual((total.item(), len(found)), (1, 1))


if __name__ == "__main__":
    unittest.main(verbosity=2)
