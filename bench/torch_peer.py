"""A workload's network in PyTorch: eager, compiled, or captured in a CUDA graph."""

from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional
from workloads import ALPHA, MOMENTUM, PREDICTED_ROWS, RATE, first_weights, plain

ACTIVATIONS = {
    "identity": lambda z: z,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),
    **{name: getattr(functional, name) for name in ("relu", "leaky_relu", "elu", "silu")},
}


def logits(work, parameters, X):
    for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        X = ACTIVATIONS[work.activation](torch.addmm(bias, X, weights))
    return torch.addmm(parameters[-1], X, parameters[-2])


@cache
def cost_function(work, compiled):
    def cost(parameters, X, y):
        z = logits(work, parameters, X)
        if work.regression:
            return 0.5 * (z - y.reshape(z.shape)).square().sum() / len(z)
        if z.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(z[:, 0], y.to(z.dtype))
        return functional.cross_entropy(z, y)

    if compiled:
        torch.compiler.reset()  # Too many shapes for one function would end in eager execution.
        cost = torch.compile(cost, dynamic=False)
    if work.precision == "bfloat16":
        cost = torch.autocast(work.device, torch.bfloat16, cache_enabled=False)(cost)
    return cost


def captured(step, rows):
    """Return `step` as a replayed CUDA graph. PyTorch needs a few real steps before a capture."""
    graph, stream, rows = torch.cuda.CUDAGraph(), torch.cuda.Stream(), rows.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(rows)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(rows)
    return lambda new_rows: (rows.copy_(new_rows), graph.replay())


class TorchMLP:
    """The L2 term is the fused optimiser's, so it is left out of `loss_`."""

    def __init__(self, work, mode="eager"):
        self.work, self.mode = work, mode

    def _tensor(self, array):
        return torch.from_numpy(plain(array)).to(self.work.device)

    def fit(self, X, y):
        work = self.work
        torch.set_float32_matmul_precision("high" if work.precision == "tf32" else "highest")
        self.parameters = [self._tensor(array).requires_grad_() for array in first_weights(work)]
        groups = [
            {"params": self.parameters[::2], "weight_decay": ALPHA / work.batch},
            {"params": self.parameters[1::2]},
        ]
        if work.solver == "sgd":
            self.optimizer = torch.optim.SGD(groups, RATE, MOMENTUM, nesterov=True, fused=True)
        else:
            capturable = self.mode == "graph"
            self.optimizer = torch.optim.Adam(groups, RATE, fused=True, capturable=capturable)
        return self.partial_fit(X, y, work.epochs)

    def partial_fit(self, X, y, epochs=1):
        work, X, y = self.work, self._tensor(X), self._tensor(y)
        cost = cost_function(work._replace(epochs=0), self.mode == "compile")
        total = X.new_zeros(())

        def step(rows):
            self.optimizer.zero_grad()
            loss = cost(self.parameters, X.index_select(0, rows), y.index_select(0, rows))
            loss.backward()
            self.optimizer.step()
            total.add_(loss.detach())

        if self.mode == "graph":
            step = captured(step, torch.arange(work.batch, device=work.device))
        for _ in range(epochs):
            total.zero_()
            for rows in torch.randperm(len(X), device=work.device).split(work.batch):
                step(rows)
        self.loss_ = float(total) * work.batch / len(X)
        return self

    @torch.inference_mode()
    def predict(self, X):
        answers = []
        for part in self._tensor(X).split(PREDICTED_ROWS):
            z = logits(self.work, self.parameters, part)
            if not self.work.regression:
                z = z[:, 0] > 0 if z.shape[1] == 1 else z.argmax(1)
            answers.append(z.cpu().numpy())
        return np.concatenate(answers)
