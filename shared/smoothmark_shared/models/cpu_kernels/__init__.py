"""The compiled backend: the float32 forward pass of GPT-2 and Llama-like models as one native call, for x86 CPUs.

Decoding with a small model is thousands of small operations, and in transformers the Python overhead between them
exceeds their run time. `model.py` is the entry point. `simd.py` and `openmp.py` give numba vector registers and access
to torch's threads. `architectures.py` decides whether the backend applies, and does not import numba.
"""
