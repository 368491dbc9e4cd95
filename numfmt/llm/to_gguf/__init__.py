"""Writing a stored model as a GGUF file that llama.cpp runs."""
