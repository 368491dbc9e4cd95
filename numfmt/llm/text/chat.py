"""A conversation as one text, by the model's own chat template."""

import datetime
import json
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

from numfmt.checkpoints.faults import blaming
from numfmt.llm.stored import StoredModel

Messages = list[dict[str, Any]]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def renderer(model: StoredModel | None, for_reply: bool = False) -> Callable[[Messages], str]:
    """With no template, as in a base model, the turns are joined by line ends."""
    source, tokens = (None, {}) if model is None else model.chat_template
    if source is None:
        if model is not None:
            warnings.warn(f"{model} has no chat template, so turns are plain lines", stacklevel=2)
        return lambda messages: "\n".join(_plain(each["content"]) for each in _standard(messages))
    # Templates are written for transformers' environment.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda x, **more: json.dumps(
        x, **{"ensure_ascii": False} | more
    )
    functions = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
    with blaming(f"the chat template of {model}", jinja2.TemplateError):
        template = environment.from_string(source, functions | tokens)
    return lambda messages: template.render(
        messages=_standard(messages), add_generation_prompt=for_reply, tools=None
    )


def _standard(messages: Messages) -> Messages:
    """Parquet fills absent keys with null, and ShareGPT has names of its own."""
    return [
        {"role": _SHAREGPT_ROLES.get(each["from"], each["from"]), "content": each["value"]}
        if "from" in each
        else {k: v for k, v in each.items() if v is not None}
        | {"role": each["role"], "content": _plain(each.get("content") or "")}
        for each in messages
    ]


def _plain(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` only marks the assistant's turns, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
