"""Turns kernels into plugin libraries with nvcc, through a cache that processes can share."""
