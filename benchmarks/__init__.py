"""Speed, accuracy and memory beside JAX and PyTorch. Run `python -m benchmarks --help`."""
