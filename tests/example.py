"""The model of the stored fixtures."""

import torch
from torch import nn

import tracelab


class Example(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
        self.cell = nn.Linear(4, 4)
        self.spare = nn.Linear(1, 1)

    def forward(self, x, *, mask):
        h = self.body(x)
        for _ in range(6):
            h = self.cell(h).tanh()
        größe = h.view(-1, 4) * mask + x
        return {"all": größe, "parts": [größe.mean(), None]}


def example_trace():
    torch.manual_seed(0)
    x, mask = torch.randn(3, 4, requires_grad=True), torch.ones(4)
    t = tracelab.trace(Example(), x, {"mask": mask}, metadata={"run": 7})
    t["body"].metadata["note"] = "é"
    return t
