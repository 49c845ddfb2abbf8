"""Components shared by neural models: batching, layers, pretrained encoders, training and decoding."""
