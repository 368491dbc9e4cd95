"""bf16 activations times packed weights, which are decoded in registers on Hopper."""
