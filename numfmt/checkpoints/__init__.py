"""Files of tensors."""

__all__: list[str] = []
