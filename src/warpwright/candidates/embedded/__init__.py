"""Code whose text goes into exports. It may import only the standard library, PyTorch and its neighbours."""
