"""Compression during training: quantizers, GETA and pruning."""
