"""Plain PyTorch: allocate the aligned layout and copy into it. Model-written."""


def custom_kernel(data):
    (sf,) = data
    mn, s = sf.shape[-2:]
    aligned = (mn + 3) // 4 * 4
    return sf.new_empty_strided(sf.shape, (aligned * s, 1, aligned)[-sf.dim() :]).copy_(sf)
