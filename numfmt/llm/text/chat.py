"""A conversation as one text, by the model's own chat template."""

import datetime
import json
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

from numfmt.checkpoints.containers import gguf_file
from numfmt.checkpoints.containers.folder import Source, fetch, read_json
from numfmt.checkpoints.faults import blaming
from numfmt.checkpoints.sources import gguf_path
from numfmt.llm import loading
from numfmt.llm.gguf import tokenizers

Messages = list[dict[str, Any]]
_FILES = "chat_template.jinja", "chat_template.json", "tokenizer_config.json"
_GENERATION = "generation_config.json"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def renderer(model: Source | None, for_reply: bool = False) -> Callable[[Messages], str]:
    """With no template, as in a base model, the turns are joined by line ends."""
    source, tokens = (None, {}) if model is None else template_of(model)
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


def stop_tokens(model: Source) -> list[int]:
    """Those that end a reply, by the tokenizer's settings and then by the model's."""
    if path := gguf_path(model):
        return tokenizers.stop_tokens(gguf_file.header(path).fields)
    found, last = [], template_of(model)[1].get("eos_token")
    if (
        last
        and len(ids := loading.load_tokenizer(model).encode(last, add_special_tokens=False).ids)
        == 1
    ):
        found += ids
    if (path := fetch(model, "config.json", _GENERATION) / _GENERATION).is_file():
        given = read_json(path).get("eos_token_id")
        found += given if isinstance(given, list) else [given] * (given is not None)
    return [*dict.fromkeys([*found, *loading.load_config(model).stop_tokens])]


def template_of(model: Source) -> tuple[str | None, dict[str, Any]]:
    """Its source, and the special tokens that it may name."""
    if path := gguf_path(model):
        fields = gguf_file.header(path).fields
        ids = {
            f"{end}_token": fields.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")
        }
        texts = fields.get("tokenizer.ggml.tokens")
        named = {name: texts[index] for name, index in ids.items() if texts and index is not None}
        return fields.get("tokenizer.chat_template"), named
    jinja, *configs = map(fetch(model, *_FILES).joinpath, _FILES)
    settings = {
        k: v for path in configs[::-1] if path.is_file() for k, v in read_json(path).items()
    }
    source = jinja.read_text("utf-8-sig") if jinja.is_file() else settings.get("chat_template")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    tokens = {key: value for key, value in settings.items() if key.endswith("_token") and value}
    return source, {key: t["content"] if isinstance(t, dict) else t for key, t in tokens.items()}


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
