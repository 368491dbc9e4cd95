"""A whole model as a GGUF file: its config, its tensors and its tokenizer."""
