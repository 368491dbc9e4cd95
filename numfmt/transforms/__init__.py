"""What is done to a whole function: serving it on packed weights, training, LoRA, profiling."""

from numfmt.transforms.emulating import emulate
from numfmt.transforms.lora import init_lora, merge_lora, with_lora
from numfmt.transforms.profiling import Profile, profile
from numfmt.transforms.serve import Transformed, transform

__all__ = [
    "Profile",
    "Transformed",
    "emulate",
    "init_lora",
    "merge_lora",
    "profile",
    "transform",
    "with_lora",
]
