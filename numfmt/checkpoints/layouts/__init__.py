"""How a quantized matrix lies in bytes, and inferring that from the weights."""
