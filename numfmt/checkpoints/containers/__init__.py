"""Files that hold tensors, the folders that hold those, and writing them whole."""
