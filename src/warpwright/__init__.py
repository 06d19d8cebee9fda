"""Warpwright finds fast GPU kernels with a language model. The public verbs are in `warpwright.api`."""
