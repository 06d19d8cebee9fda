"""Warpwright finds fast GPU kernels with a language model. The public verbs are in `warpwright.api`."""

__version__ = "0.1.2"
