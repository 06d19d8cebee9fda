"""Plain PyTorch: round A to MXFP4 values, decode B through a table, and multiply in fp32. Model-written."""

import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
PAIRS = torch.tensor([(E2M1[byte & 15], E2M1[byte >> 4]) for byte in range(256)])


def e8m0(codes):
    return (codes.int() << 23).clamp_min(1 << 22).view(torch.float32)


def round_to_mxfp4(a):
    blocks = a.float().unflatten(1, (-1, 32))
    largest = blocks.abs().amax(2, keepdim=True)
    scale = e8m0((((largest.view(torch.int32) + 0x200000) >> 23) - 2).clamp_min(0))
    y = blocks / scale
    step = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    return (((y / step).round() * step).clamp(-6, 6) * scale).flatten(1)


def custom_kernel(data):
    a, _, b_q, _, b_scale_sh = data
    n, s = len(b_q), a.shape[1] // 32
    tiles = b_scale_sh.view(torch.uint8).view(len(b_scale_sh) // 32, -1, 4, 16, 2, 2)
    scales = e8m0(tiles.permute(0, 5, 3, 1, 4, 2).reshape(b_scale_sh.shape)[:n, :s])
    b = torch.nn.functional.embedding(b_q.view(torch.uint8).int(), PAIRS).view(n, s, 32).mul_(scales[..., None])
    return (round_to_mxfp4(a) @ b.flatten(1).T).bfloat16()
