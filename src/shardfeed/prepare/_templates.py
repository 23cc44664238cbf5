"""Finds chat templates, and renders them as transformers does, without importing that."""

import datetime
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, spelt
from shardfeed.formats.tokenizers import LoadedTokenizer

Span = tuple[int, int]  # of characters

# What `strftime_now` gives, so that the ids do not depend on the day. It is Llama 3's default.
DATE = datetime.datetime(2024, 7, 26)

_STEPS = 1_000_000  # turns of loops and calls that a rendering may take, besides those per message
_NOTE, _SPEND = "note_generation_block", "spend_steps"  # names that the compiled code uses


def find_templates(tokenizer: LoadedTokenizer, given: Any) -> dict[str, str]:
    """The template "default", and perhaps one called "tool_use" for rows with tools."""
    if given is not None and not isinstance(given, str | os.PathLike):
        raise ConfigError(f"template must be a path or Jinja text, not {type(given).__name__}.")
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return {"default": given}
    if given is not None and (path := Path(given).expanduser()).is_file():
        return _read(path)
    own = _by_name(tokenizer.config.get("chat_template"))
    if given is not None and given not in own:
        raise ConfigError(
            f"The template {given} is no file, and holds no Jinja. Check the path."
            + (f" The tokenizer's own are named {spelt([*own])}." if len(own) > 1 else "")
        )
    if given is None and "default" not in own:
        raise ConfigError(
            f"The tokenizer {tokenizer.name} has no default chat template. Name the instruction-"
            "tuned model's tokenizer, or give a Jinja file with --template (template=)."
        )
    if given is not None:
        return {"default": own[given]}
    return {name: own[name] for name in ("default", "tool_use") if name in own}


def template_name(tokenizer: LoadedTokenizer, given: Any, templates: Mapping[str, str]) -> str:
    """What to call the template that `find_templates` found, with a hash of its text."""
    name = f"{tokenizer.name}'s" if given is None else os.path.basename(given)
    name = "given as text" if given == templates["default"] else name
    return f"{name} ({hashlib.sha256(templates['default'].encode()).hexdigest()[:8]})"


def _read(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = _by_name(json.loads(text)["chat_template"] if path.suffix == ".json" else text)
        return found | {"default": found["default"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{path} holds no chat template ({error!r}). Give a Jinja file, or a "
            "tokenizer_config.json that has one."
        ) from None


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {one["name"]: one["template"] for one in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


class ChatTemplate:
    """A compiled template, with the tokenizer's special tokens as its variables."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.has_tags = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) is not None
        self._special_tokens = special_tokens
        self._compiled, self.literals = _compile(source)

    def render(
        self, messages: Sequence[dict], variables: Mapping[str, Any], prompt: bool = False
    ) -> str:
        """With `prompt`, the text ends with the header of the assistant's next turn."""
        return self.render_with_spans(messages, variables, prompt)[0]

    def render_with_spans(
        self, messages: Sequence[dict], variables: Mapping[str, Any], prompt: bool = False
    ) -> tuple[str, list[Span] | None]:
        """Also where the `generation` blocks are, or None if some are not printed as they stand.

        Raises:
            ValueError: if the template fails.
            ConfigError: if it runs on without end, or prints a token that the tokenizer lacks.
        """
        pieces: list[str] = []
        blocks: list[tuple[int, str]] = []
        length, steps = 0, _STEPS + 20 * len(messages) ** 2

        def note(block: str) -> str:
            blocks.append((length, block))
            return block

        def spend(items: Iterable) -> Iterable:
            nonlocal steps
            items = items if isinstance(items, Sized) else list(items)
            if (steps := steps - len(items) - 1) < 0:
                raise _endless()
            return items

        given = {"messages": messages, "add_generation_prompt": prompt, _NOTE: note, _SPEND: spend}
        try:
            for piece in self._compiled.generate({**self._special_tokens, **variables, **given}):
                pieces.append(piece)
                length += len(piece)
        except (MemoryError, ConfigError):
            raise
        except Exception as error:  # a template is a program
            raise ValueError(
                f"the chat template fails: {str(error).rstrip('.')}. Fix the row, or pass a "
                "template= that takes such rows."
            ) from None
        text = "".join(pieces)
        in_place = all(text.startswith(block, start) for start, block in blocks)
        return text, [(start, start + len(block)) for start, block in blocks] if in_place else None


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> tuple[Any, str]:
    """The template, whose loops and macros count their steps, and all of its literal text."""
    jinja2, environment = import_extra("jinja2", "text"), _environment()
    nodes = jinja2.nodes

    def spend(items: Any) -> Any:
        return nodes.Filter(items, _SPEND, [], [], None, None)

    try:
        tree = environment.parse(source)
        literals = []
        for node in list(tree.find_all((nodes.TemplateData, nodes.Const, nodes.For, nodes.Macro))):
            literals.append(str(getattr(node, "data", "") or getattr(node, "value", "")))
            if isinstance(node, nodes.For):
                node.iter = spend(node.iter)
            if isinstance(node, nodes.Macro) or getattr(node, "recursive", False):
                node.body.insert(0, nodes.ExprStmt(spend(nodes.Const(""))))
        tree.set_lineno(1).set_environment(environment)
        return environment.from_string(tree), "\0".join(literals)
    except (jinja2.TemplateError, RecursionError) as error:
        raise ConfigError(f"The chat template is not valid Jinja: {error}. Fix it.") from None


def _endless() -> ConfigError:
    return ConfigError(
        f"The chat template takes over {_STEPS:,} steps for one conversation. Fix its loops, or "
        "pass another as template=."
    )


@functools.cache
def _environment() -> Any:
    jinja2 = import_extra("jinja2", "text")
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """`{% generation %}`, which encloses what the assistant writes."""

        tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            call = self.call_method("_print", [jinja2.nodes.Name(_NOTE, "load")])
            return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)

        def _print(self, note: Callable[[str], str], caller: Callable[[], str]) -> str:
            return note(caller())

    class Undefined(jinja2.Undefined):  # type: ignore[name-defined]
        """Jinja prints nothing for an undefined name, which would leave a special token out."""

        def __str__(self) -> str:
            self._require_token()
            return ""

        def __add__(self, other: object) -> Any:
            self._require_token()
            return super().__add__(other)

        __radd__ = __add__

        def _require_token(self) -> None:
            if (name := str(self._undefined_name)).endswith("_token"):
                raise ConfigError(
                    f"The chat template prints {name}, which the tokenizer does not define. Pass "
                    "the model's name or folder as tokenizer=, or write the token itself into the "
                    "template."
                )

    def power(base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and base.bit_length() * exponent > _STEPS:
            raise _endless()
        return base**exponent

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[GenerationTag, loopcontrols],
        undefined=Undefined,
    )
    environment.intercepted_binops = frozenset(["**"])
    environment.binop_table["**"] = power
    environment.filters[_SPEND] = jinja2.pass_context(lambda context, items: context[_SPEND](items))
    environment.filters["tojson"] = tojson  # Jinja's own escapes HTML
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": DATE.strftime}
    return environment
