"""CUDA graphs for training steps and decoding steps."""
