"""Describe what a tensor's wrong elements have in common, which usually points at the bug."""

import torch

_DENSE = 0.75  # a broken region keeps some right elements by chance
_SAMPLE = 1 << 16


def _indices(hit: torch.Tensor) -> str:
    """Name the true positions of a vector as briefly as possible."""
    found = hit.nonzero().flatten()
    low, high, count = int(found[0]), int(found[-1]), len(found)
    if count > 1 and high - low + 1 == count:
        return f"{low} to {high}"
    if count > 3 and len(gaps := found.diff().unique()) == 1:
        return f"{low}, {low + int(gaps)}, ... {high} (one in every {int(gaps)})"
    for period in (1 << power for power in range(2, 11) if 2 << power <= len(hit)):
        if count > 4 and torch.equal(hit[period:], hit[:-period]):
            return f"{_indices(hit[:period])} of every {period}"
    return ", ".join(map(str, found[:8].tolist())) + (f", ... {high}" if count > 8 else "")


def place_pattern(wrong: torch.Tensor, count: int, first: int) -> str | None:
    """Where the `count` wrong elements lie. `first` is the flat index of the first."""
    if count < 2 or count == wrong.numel():
        return None
    long_dims = [dim for dim, size in enumerate(wrong.shape) if size > 1]
    limits, region = [], 1
    for dim in long_dims:
        others = [other for other in range(wrong.dim()) if other != dim]
        hit = (wrong.any(others) if others else wrong).cpu()
        region *= int(hit.sum())
        if not hit.all():
            noun = ("rows", "columns")[dim] if wrong.dim() == 2 else "indices"
            limits.append(f"{noun} {_indices(hit)} (dimension {dim})")
    tail = wrong.numel() - first
    if count >= _DENSE * tail and tail <= region and wrong.flatten()[-2:].any() and first > wrong.numel() // 16:
        return f"only the tail, the last {tail} elements" + (f": {' and '.join(limits)}" if limits else "")
    # Scattered errors leave some rows untouched too, so a region counts only if they fill it.
    if limits and count >= _DENSE * region and region <= wrong.numel() - max(1, wrong.numel() // 64):
        return f"only {' and '.join(limits)}"
    if wrong.numel() <= 1 << 24 and count > 3 and "every" in (flat := _indices(wrong.flatten().cpu())):
        return f"only flat indices {flat}"
    return None


def _near(values: torch.Tensor, targets: torch.Tensor) -> bool:
    return bool(((values - targets).abs() <= 0.02 * targets.abs()).double().mean() >= 0.95)


def value_pattern(wrong: torch.Tensor, output: torch.Tensor, expected: torch.Tensor) -> str | None:
    """How the wrong values relate to the expected ones."""
    got, wanted = (tensor[wrong][:_SAMPLE].cpu().double() for tensor in (output, expected))
    if not output.any():
        return "the output is all zero"
    if not got.any():
        return "the wrong values are zero, as if never written"
    if nans := int((got.isnan() & ~wanted.isnan()).sum()):
        return f"{'the' if nans == len(got) else 'some'} wrong values are NaN (unwritten memory, or 0·inf?)"
    if (got.isinf() & wanted.isfinite()).any():
        return "some values overflowed to infinity"
    if not wanted.isfinite().all():
        return "NaN or infinity is expected in places"
    if len(got) > 3:
        if (got == got[0]).all():
            return f"every wrong value is {float(got[0]):g}"
        if _near(got, -wanted):
            return "only the signs are wrong"
        factor = float((got / wanted).nanmedian())
        if abs(factor - 1) > 0.05 and _near(got, factor * wanted):
            return f"the values are {factor:.4g} times the expected ones"
        offset = (got - wanted).median()
        if _near(got - wanted, offset):
            return f"the values are off by a constant {float(offset):.4g}"
    if expected.is_floating_point():
        typical = expected.double().nan_to_num(0, 0, 0).square().mean().sqrt().cpu()
        worst = float(((got - wanted).abs() / wanted.abs().clamp_min(typical)).max())
        if worst < 0.05:
            return f"the errors are small (at most {worst:.2g} of the values' size), like lost precision"
    return None
