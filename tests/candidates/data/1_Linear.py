import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.layer(x).tanh()


def get_inputs():
    return [torch.randn(8, 32)]


def get_init_inputs():
    return [32]
