"""Times cuBLAS and PyTorch in true float32, on the made-up values that our timings use."""

import statistics
import time

WEIGHT = 0.0115  # as runtime/c/job_run.c makes them up


def time_peers(size, network):
    """The seconds of a product, of ResNet-18 on the GPU, and of that with copies in and out."""
    try:
        import torch
    except ImportError:
        torch = None
    if not (torch and torch.cuda.is_available() and network == "resnet18"):
        print("No peers are timed: they need PyTorch with CUDA")
        return None, None, None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return time_on(torch, "cuda", torch.cuda.synchronize, size)


def time_on(torch, place, wait, size):
    def median(function):
        samples = []
        for _ in range(30):
            wait()
            started = time.perf_counter()
            function()
            wait()
            samples.append(time.perf_counter() - started)
        return statistics.median(samples[10:])

    left, right = (torch.full((size, size), value, device=place) for value in (0.0, WEIGHT))
    model, image = resnet18(torch).to(place).eval(), torch.zeros(1, 3, 224, 224)
    there = image.to(place)
    with torch.inference_mode():
        runs = (lambda: left @ right, lambda: model(there), lambda: model(image.to(place)).cpu())
        return [median(run) for run in runs]


def resnet18(torch):
    """With batch normalisation folded away, as ours has it."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.first = nn.Conv2d(inputs, outputs, 3, stride, 1)
            self.second = nn.Conv2d(outputs, outputs, 3, 1, 1)
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
