"""`nfmt generate`."""

import re
import sys
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    Compute,
    Dtype,
    KvScheme,
    Model,
    option,
    ranged,
)
from numfmt.cli.output import JsonFile, protect, say, write_json
from numfmt.reporting import printable

_REPLY = "Reply"


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message.")],
    raw: Annotated[bool, option("Skip the chat template.", None, _REPLY, "--raw")] = False,
    system: Annotated[str | None, option("A system message.", "MESSAGE", _REPLY)] = None,
    tokens: Annotated[int, ranged("tokens", "The most tokens to write.", "COUNT", _REPLY)] = 256,
    temperature: Annotated[
        float, ranged("temperature", "0 picks the likeliest token.", "NUMBER", _REPLY)
    ] = 0.0,
    seed: Annotated[int, ranged("seed", "The seed for sampling.", "NUMBER", _REPLY)] = 0,
    kv: KvScheme = None,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
) -> None:
    """Stream a model's reply, from an original, a quantized folder, an archive or a GGUF file.

    Example: nfmt generate HuggingFaceTB/SmolLM2-360M-Instruct "Name a fruit."
    """
    protect([json_file], model)
    reply = nf.generate(
        model,
        prompt,
        raw=raw,
        system=system,
        tokens=tokens,
        temperature=temperature,
        seed=seed,
        kv=kv,
        dtype=dtype.value,
        on_text=_stream,
    )
    say("")
    say(reply.summary, file=sys.stderr)
    write_json(json_file, reply)


def _stream(text: str) -> None:
    print(re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text), end="", flush=True)
