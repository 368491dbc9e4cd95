"""FP8 for training on Hopper: a cast and a product."""
