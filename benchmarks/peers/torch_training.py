"""PyTorch's DistributedDataParallel on gloo, at its best on a CPU: `python torch_training.py NET RANKS BATCH STEPS`.

Each rank has one thread, channels-last tensors, fused SGD, gradients as bucket views, and one batch that it keeps in
memory. Rank 0 prints "step 1" to standard error after the first step, and its samples per second at the end.
"""

import os
import subprocess
import sys
import tempfile
import time

WARM_UP_STEPS = 4
SAMPLE_SHAPES = {"tinymlp": (64,), "mlp": (784,), "lenet": (1, 28, 28), "resnet20": (3, 32, 32)}
# Without these, glibc hands large blocks back to the kernel after each step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def build(name):
    from torch import nn

    def dense(*widths):
        layers = [nn.Linear(widths[0], widths[1])]
        for inputs, outputs in zip(widths[1:], widths[2:]):
            layers += [nn.ReLU(inplace=True), nn.Linear(inputs, outputs)]
        return layers

    def normalised(inputs, outputs, kernel, stride=1):
        return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Residual(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = 1 if inputs == outputs else 2
            self.body = nn.Sequential(
                *normalised(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *normalised(outputs, outputs, 3)
            )
            self.shortcut = nn.Sequential(*(normalised(inputs, outputs, 1, stride) if stride > 1 else []))

        def forward(self, x):
            return self.body(x).add_(self.shortcut(x)).relu_()

    if name == "tinymlp":
        return nn.Sequential(*dense(64, 128, 10))
    if name == "mlp":
        return nn.Sequential(*dense(784, 1024, 1024, 10))
    if name == "lenet":
        features = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]
        return nn.Sequential(*features, nn.Flatten(), *dense(800, 500, 10))
    widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]
    blocks = [Residual(inputs, outputs) for inputs, outputs in zip(widths, widths[1:])]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *dense(64, 10)]
    return nn.Sequential(*normalised(3, 16, 3), nn.ReLU(inplace=True), *blocks, *head)


def train(name, ranks, batch, steps, rank, meeting_file):
    import torch
    from torch import distributed

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=ranks)
    model = build(name)
    data, labels = torch.randn(batch // ranks, *SAMPLE_SHAPES[name]), torch.randint(10, (batch // ranks,))
    if data.dim() == 4:
        model, data = model.to(memory_format=torch.channels_last), data.to(memory_format=torch.channels_last)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data), labels).backward()
        optimizer.step()
        if step == 1 and rank == 0:
            print("step 1", file=sys.stderr, flush=True)
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
    if rank == 0:
        print(batch * (steps - WARM_UP_STEPS) / (time.perf_counter() - start))
    distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo sometimes aborts while it shuts down.


def launch(ranks):
    environment = {**os.environ, **KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, *sys.argv, str(rank), f"{folder}/meeting"] for rank in range(ranks)]
        processes = [subprocess.Popen(command, env=environment) for command in commands]
        if any(os.wait()[1] for _ in processes):
            for process in processes:
                process.kill()
            sys.exit("a rank failed")


if __name__ == "__main__":
    if len(sys.argv) == 5:
        launch(int(sys.argv[2]))
    else:
        train(sys.argv[1], *map(int, sys.argv[2:6]), sys.argv[6])
