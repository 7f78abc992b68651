"""Language model inference: the vocabulary, the batched model runner with its backends, and sampling."""
