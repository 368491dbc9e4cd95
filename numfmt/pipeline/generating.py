"""A model's reply to a prompt, as text."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from numfmt import llm
from numfmt.checkpoints.containers.folder import Source
from numfmt.defaults import check_ranges
from numfmt.llm.stored import StoredModel
from numfmt.llm.text import chat
from numfmt.pipeline import streaming
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Parts, Report, number


class Reply(Report):
    @property
    def summary(self) -> str:
        rate = number(self.tokens_per_second, ".1f")
        ending = "" if self.finished else "; cut short"
        return f"{len(self.tokens)} tokens, at {rate} tokens a second{ending}"

    def _parts(self) -> Parts:
        yield from (*self.text.expandtabs().splitlines(), "", self.summary)


def generate(
    model: Source,
    prompt: str,
    *,
    raw: bool = False,
    system: str | None = None,
    tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    kv: SchemeLike | None = None,
    dtype: DTypeLike = "float32",
    on_text: Callable[[str], Any] = lambda _: None,
) -> Report:
    """Reply to a prompt, through the model's chat template if it has one.

    Args:
      model: a hub name, an original, quantized or compressed folder, or a GGUF file.
      prompt: the user's message.
      raw: whether to continue the prompt as it is, with no template.
      system: a system message.
      tokens: the most to write. The model's positions may allow fewer.
      temperature: 0 picks the likeliest token.
      seed: for sampling.
      kv: a scheme for the cache.
      dtype: the type to compute in.
      on_text: called with each new piece of the reply.

    Returns:
      `text`, its `tokens`, whether the model `finished`, and `tokens_per_second` after the first.

    Raises:
      ValueError: if the prompt is empty or too long, or the model cannot be run.
    """
    check_ranges(tokens=tokens, temperature=temperature)
    stored = StoredModel(model)
    limit = stored.config.max_length
    tokenizer = stored.tokenizer
    text = None if raw else _templated(stored, prompt, system)
    if text is None and system is not None:
        raise ValueError("--system needs a chat template, which is skipped or missing")
    given = tokenizer.encode(prompt if text is None else text, add_special_tokens=text is None).ids
    if not 0 < len(given) < limit:
        raise ValueError(
            f"the prompt has {len(given)} tokens, and the model takes 1 to {limit - 1}"
        )
    stops = stored.stop_tokens
    written: list[int] = []
    times: list[float] = []
    shown = ""
    # In a text that is continued, the last token tells whether a word starts with a space.
    context = given[-1:] if text is None else []

    def show(last: bool) -> None:
        """Bytes of an unfinished character wait for the next token."""
        nonlocal shown
        whole = tokenizer.decode(context + written).removeprefix(tokenizer.decode(context))
        whole = whole if last else whole.rstrip("\ufffd")
        if len(whole) > len(shown):
            on_text(whole[len(shown) :])
            shown = whole

    def on_token(token: np.ndarray) -> None:
        times.append(time.perf_counter())
        if token[0] not in stops:
            written.append(int(token[0]))
            show(last=False)

    llm.generate(
        streaming.load(stored, decodes=True, copies=1, dtype=dtype),
        [given],
        min(tokens, limit - len(given)),
        temperature=temperature,
        key=jax.random.key(seed) if temperature else None,
        stop_tokens=stops,
        on_token=on_token,
        kv=kv,
    )
    show(last=True)
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return Reply(
        text=shown, tokens=written, finished=len(times) > len(written), tokens_per_second=rate
    )


def _templated(model: StoredModel, prompt: str, system: str | None) -> str | None:
    if model.chat_template.source is None:
        return None
    messages = [] if system is None else [{"role": "system", "content": system}]
    render = chat.renderer(model, for_reply=True)
    try:
        return render([*messages, {"role": "user", "content": prompt}])
    except Exception as error:  # a template may raise anything
        raise ValueError(
            f"the chat template of {model} failed ({error}); --raw skips it"
        ) from error
