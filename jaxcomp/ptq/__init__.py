"""Quantization after training: RTN, GPTQ and SmoothQuant."""
