"""A triangle multiplicative update with the inputs of GPU MODE's trimul, and masks that are not all ones."""

import torch

SHAPES = [{"b": 1, "n": 16, "d": 384, "mask": "float32"}]
RTOL = ATOL = 2e-2
HIDDEN = 128


def inputs(device, b, n, d, mask):
    names = ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate")
    weights = {f"{name}.weight": torch.randn(HIDDEN, d, device=device) * HIDDEN**-0.5 for name in names}
    weights["to_out.weight"] = torch.randn(d, HIDDEN, device=device) * d**-0.5
    for name, size in (("norm", d), ("to_out_norm", HIDDEN)):
        weights |= {f"{name}.{part}": torch.randn(size, device=device) for part in ("weight", "bias")}
    kept = (torch.rand(b, n, n, device=device) < 0.7).to(getattr(torch, mask))
    return torch.empty(b, n, n, d, device=device).cauchy_(), kept, weights, {"dim": d, "hidden_dim": HIDDEN}


def reference(data):
    w = {name: tensor.double() for name, tensor in data[2].items()}

    def normalised(x, name):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) * (variance + 1e-5).rsqrt() * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = normalised(data[0].double(), "norm")
    y = {name.removesuffix(".weight"): x @ w[name].T for name in w if "proj" in name or "gate" in name}
    left, right = (y[f"{side}_proj"] * y[f"{side}_gate"].sigmoid() * data[1][..., None] for side in ("left", "right"))
    mixed = normalised(torch.einsum("bikh,bjkh->bijh", left, right), "to_out_norm")
    return ((mixed * y["out_gate"].sigmoid()) @ w["to_out.weight"].T).float()
