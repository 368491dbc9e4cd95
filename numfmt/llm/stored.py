"""A language model on disk or on the hub, opened once for a whole job."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.checkpoints import sources
from numfmt.checkpoints.containers import gguf_file
from numfmt.checkpoints.containers.folder import Source, fetch, read_json
from numfmt.checkpoints.conventions import quantization_config
from numfmt.checkpoints.faults import blaming, interpreting
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm.config import Config
from numfmt.llm.files.naming import Naming
from numfmt.llm.gguf import metadata, tokenizers
from numfmt.llm.models.settings import PastLimit

_TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", "tokenizer_config.json"
_GENERATION_FILE = "generation_config.json"


class ChatTemplate(NamedTuple):
    """A template's Jinja source, or None if there is none; and the special tokens it may name."""

    source: str | None
    special_tokens: dict[str, Any]


class StoredModel:
    """A model's files, config, tensor names and tokenizer.

    Each part is fetched and read when it is first wanted, and then kept. So a job can check its
    options against the config before any weights are downloaded.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._read_json = functools.cache(read_json)

    def __str__(self) -> str:
        return str(self.source)

    @functools.cached_property
    def gguf_path(self) -> Path | None:
        """The file, if the model is one GGUF file."""
        return sources.gguf_path(self.source)

    @functools.cached_property
    def config(self) -> Config:
        """The decoder's sizes and options. It raises if numfmt cannot run the model."""
        if self.gguf_path:
            with interpreting(self.gguf_path):
                return metadata.read_config(self.gguf_path)
        content = self._read_json(self._config_path)
        with interpreting(self._config_path):
            return Config.from_dict(content)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why numfmt cannot run the model, or None if it can."""
        try:
            _ = self.config
        except (ValueError, OSError) as error:
            is_missing = isinstance(error, OSError) and not Path(self.source).exists()
            if is_missing or isinstance(error.__cause__, PastLimit):
                raise
            return str(error)
        return None

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """The tensors, as the files' headers describe them."""
        return Checkpoint(self.source, read_json=self._read_json)

    @functools.cached_property
    def naming(self) -> Naming:
        """Which stored tensor plays each role in the decoder."""
        return Naming(self.config, self.checkpoint.entries)

    @property
    def is_quantized(self) -> bool:
        """Whether it is quantized. A folder's config files tell, so no weights are fetched."""
        if self.gguf_path:
            return bool(self.checkpoint.assemblies)
        return quantization_config(self._config_path.parent, {}, self._read_json) is not None

    @functools.cached_property
    def tokenizer_settings(self) -> dict[str, Any]:
        """The parsed `tokenizer.json`, or what a GGUF file's keys amount to."""
        if self.gguf_path:
            with interpreting(self.gguf_path):
                return tokenizers.read(gguf_file.header(self.gguf_path).fields)
        return self._read_json(self._tokenizer_path)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, with no padding or truncation. Its class varies with the version."""
        settings = self.tokenizer_settings
        # The library raises no narrower type.
        with blaming(self.gguf_path or self._tokenizer_path, Exception):
            return tokenizers.built(settings)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        """The template that turns a conversation into one text."""
        if self.gguf_path:
            return _template_in(gguf_file.header(self.gguf_path).fields)
        folder = fetch(self.source, *_TEMPLATE_FILES)
        jinja, *configs = (folder / name for name in _TEMPLATE_FILES)
        settings: dict[str, Any] = {}
        for path in filter(Path.is_file, reversed(configs)):
            settings |= self._read_json(path)
        source = jinja.read_text("utf-8-sig") if jinja.is_file() else settings.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        special_tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and token
        }
        return ChatTemplate(source, special_tokens)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a reply, by the tokenizer's settings and then by the model's."""
        if self.gguf_path:
            return tokenizers.stop_tokens(gguf_file.header(self.gguf_path).fields)
        found = []
        last = self.chat_template.special_tokens.get("eos_token")
        if last:
            ids = self.tokenizer.encode(last, add_special_tokens=False).ids
            if len(ids) == 1:
                found += ids
        path = fetch(self.source, "config.json", _GENERATION_FILE) / _GENERATION_FILE
        given = self._read_json(path).get("eos_token_id") if path.is_file() else None
        if given is not None:
            found += given if isinstance(given, list) else [given]
        return [*dict.fromkeys([*found, *self.config.stop_tokens])]

    @functools.cached_property
    def _config_path(self) -> Path:
        return fetch(self.source, "config.json") / "config.json"

    @functools.cached_property
    def _tokenizer_path(self) -> Path:
        return fetch(self.source, "tokenizer.json") / "tokenizer.json"


def _template_in(fields: dict[str, Any]) -> ChatTemplate:
    """Find the chat template among the keys of a GGUF file."""
    texts = fields.get("tokenizer.ggml.tokens")
    special_tokens = {}
    for name in "bos_token", "eos_token":
        index = fields.get(f"tokenizer.ggml.{name}_id")
        if texts and index is not None:
            special_tokens[name] = texts[index]
    return ChatTemplate(fields.get("tokenizer.chat_template"), special_tokens)
