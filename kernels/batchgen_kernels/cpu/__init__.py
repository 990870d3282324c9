"""Kernels in C for CPUs, with the same bits on any processor. Start with `kernels.c`."""
