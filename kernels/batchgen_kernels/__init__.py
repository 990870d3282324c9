"""batchgen's Triton kernels and their launchers: tensors in, tensors out.

This package is internal. Its names and signatures may change in any release.
"""
