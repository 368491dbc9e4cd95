"""A decoder's config, tensors and tokenizer as llama.cpp's files hold them.

The `gguf` package is imported only inside functions, here and in `to_gguf`, because `make gpu`
times a model on machines that lack it.
"""
