"""The `nfmt` command. Modules import JAX inside their commands, so that help is instant."""

from numfmt.cli.app import main

__all__ = ["main"]
