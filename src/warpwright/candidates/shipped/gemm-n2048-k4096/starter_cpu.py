"""Plain PyTorch: widen both operands and multiply in fp32. Model-written."""


def custom_kernel(data):
    a, b = data
    return (a.float() @ b.float().T).half()
