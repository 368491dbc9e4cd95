"""A decoder's tensors in a folder of safetensors."""
