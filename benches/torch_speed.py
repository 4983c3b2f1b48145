"""torch.compile with our backend, beside eager PyTorch and Inductor.

    python benches/torch_speed.py [--no-inductor] [resnet18] [minilm]

Needs torch, torchvision and transformers. The weights are random, so nothing is downloaded.
"""

import sys
import time
import warnings
from pathlib import Path

import torch
from common import HERE, THREADS, WORK, alternate, row

from tunebook._api.torch_backend.backend import backend


def resnet18():
    import torchvision

    return torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)


def minilm():
    # transformers would take this folder's kernels.py for a package that it can use.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != HERE]
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    net = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).eval()
    return (lambda ids: net(ids).last_hidden_state), torch.randint(30000, (1, 128))


def main(words):
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("error", "tunebook leaves")  # or we would time PyTorch against itself
    backends = {"tunebook": {"backend": backend, "options": {"cache_dir": WORK / "torch"}}}
    if "--no-inductor" not in words:
        backends["Inductor"] = {"options": {"freezing": True}}
    row("Model", "Backend", "First call", "Eager", "Compiled", "Speed")
    row(*["---"] * 6)
    for make in [f for f in (resnet18, minilm) if f.__name__ in words] or (resnet18, minilm):
        net, x = make()
        rivals, first_s = {"eager": lambda net=net, x=x: net(x)}, {}
        for name, settings in backends.items():
            start, fast = time.perf_counter(), torch.compile(net, **settings)
            torch.testing.assert_close(fast(x), net(x), atol=1e-3, rtol=1e-3)
            first_s[name] = time.perf_counter() - start
            rivals[name] = lambda fast=fast, x=x: fast(x)
        times = alternate(rivals, 5, 0.3)
        for name in backends:
            both = (f"{times[engine][0] * 1e3:.1f} ms" for engine in ("eager", name))
            row(make.__name__, name, f"{first_s[name]:.0f} s", *both, f"{times[name][1]:.2f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
