"""Pretrained encoders and their caches."""
