"""Safetensors files and folders, coded losslessly."""
