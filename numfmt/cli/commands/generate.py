"""`nfmt generate`."""

import re
import sys
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import Compute, Dtype, KvScheme, Model, real
from numfmt.cli.output import JsonFile, count, protect, say, write_json
from numfmt.defaults import MOST_TOKENS
from numfmt.reporting import printable


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    tokens: Annotated[int, count("The most to write.", MOST_TOKENS)] = 256,
    temperature: Annotated[float, real("0 picks the likeliest token.", 100)] = 0.0,
    seed: Annotated[int, count("For sampling.", 2**31 - 1, 0)] = 0,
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
