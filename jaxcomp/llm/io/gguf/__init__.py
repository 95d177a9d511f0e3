"""GGUF, the single file that llama.cpp and Ollama run."""
