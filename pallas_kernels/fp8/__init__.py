"""FP8 for training on Hopper: a cast, a product, and both fused."""
