"""The MX and NVFP4 casts of training, in both orientations at once."""
