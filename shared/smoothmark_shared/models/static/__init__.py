"""The `static` backend: transformers' layers with static shapes, replayed as CUDA graphs on a GPU.

`triton_kernels` and `torch_kernels` define the same functions. The latter run on a CPU, without graphs.
"""
