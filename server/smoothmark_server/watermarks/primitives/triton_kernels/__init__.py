"""GPU kernels of the primitives, which process a whole batch without synchronizing with the host.

Each gives the same values as the numba function in the sibling module of the same name. Import them only where
`supports_triton` is true.
"""
