"""Finds chat templates, and renders them as transformers does, without importing that."""

import datetime
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from shardfeed._errors import ConfigError, spelt
from shardfeed.formats.tokenizers import LoadedTokenizer

Span = tuple[int, int]  # of characters

# What `strftime_now` gives, so that the ids do not depend on the day. It is Llama 3's default.
DATE = datetime.datetime(2024, 7, 26)

_STEPS = 1_000_000  # turns of loops and calls that a rendering may take, besides those per message
_NOTE, _SPEND = "note_generation_block", "spend_steps"  # filters that each rendering brings
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def find_templates(tokenizer: LoadedTokenizer, given: Any) -> tuple[str, dict[str, str]]:
    """A name to record, and the templates: "default", and perhaps "tool_use" for tools."""
    if given is not None and not isinstance(given, str | os.PathLike):
        raise ConfigError(f"template must be a path or Jinja text, not {type(given).__name__}.")
    found = _by_name(tokenizer.config.get("chat_template"))
    name = f"{tokenizer.name}'s" if given is None else os.path.basename(given)
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        name, found = "given as text", {"default": given}
    elif given is not None and (path := Path(given).expanduser()).is_file():
        found = _read(path)
    elif given in found:
        found = {"default": found[given]}
    elif given is not None:
        raise ConfigError(
            f"The template {given} is no file, and holds no Jinja. Check the path."
            + (f" The tokenizer's own are named {spelt([*found])}." if len(found) > 1 else "")
        )
    elif "default" not in found:
        raise ConfigError(
            f"The tokenizer {tokenizer.name} has no default chat template. Name the instruction-"
            "tuned model's tokenizer, or give a Jinja file with --template (template=)."
        )
    name += f" ({hashlib.sha256(found['default'].encode()).hexdigest()[:8]})"
    return name, {role: found[role] for role in ("default", "tool_use") if role in found}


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
        self.has_tags = _GENERATION.search(source) is not None
        self._special_tokens = special_tokens
        self._compiled, self.literals = _compile(source)

    def render(
        self,
        messages: Sequence[dict],
        variables: Mapping[str, Any],
        prompt: bool = False,
        blocks: list[Span | None] | None = None,
    ) -> str:
        """With `prompt`, the text ends with the header of the assistant's next turn.

        `blocks` gets the place of each `generation` block, or None if it is not printed as it is.

        Raises:
            ValueError: if the template fails.
            ConfigError: if it runs on without end, or prints a token that the tokenizer lacks.
        """
        pieces: list[str] = []
        noted: list[tuple[int, str]] = []
        length, steps = 0, _STEPS + 20 * len(messages) ** 2

        def note(block: str) -> str:
            noted.append((length, block))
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
        if blocks is not None:
            blocks += [(n, n + len(one)) if text.startswith(one, n) else None for n, one in noted]
        return text


def _endless() -> ConfigError:
    return ConfigError(
        f"The chat template takes over {_STEPS:,} steps for one conversation. Fix its loops and "
        "powers, or pass another as template=."
    )


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> tuple[Any, str]:
    """The template, whose loops and macros count their steps, and all of its literal text."""
    from jinja2 import TemplateError, nodes

    environment = _environment()

    def spend(items: Any) -> Any:
        return nodes.Filter(items, _SPEND, [], [], None, None)

    try:
        as_filter = lambda tag: tag[1] + ("endfilter" if tag[2] else f"filter {_NOTE}")  # noqa: E731
        tree = environment.parse(_GENERATION.sub(as_filter, source))
        literals = []
        for node in list(tree.find_all((nodes.TemplateData, nodes.Const, nodes.For, nodes.Macro))):
            literals.append(str(getattr(node, "data", "") or getattr(node, "value", "")))
            if isinstance(node, nodes.For):
                node.iter = spend(node.iter)
            if isinstance(node, nodes.Macro) or getattr(node, "recursive", False):
                node.body.insert(0, nodes.ExprStmt(spend(nodes.Const(""))))
        tree.set_lineno(1).set_environment(environment)
        template = environment.from_string(tree)
        template.globals = dict(template.globals)  # a ChainMap, which each rendering would copy
        return template, "\0".join(literals)
    except (TemplateError, RecursionError) as error:
        raise ConfigError(f"The chat template is not valid Jinja: {error}. Fix it.") from None


@functools.cache
def _environment() -> Any:
    import jinja2
    from jinja2.compiler import CodeGenerator
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Undefined(jinja2.Undefined):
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

    class Generator(CodeGenerator):
        """Looks up `message.role` in place. A call for each is most of a loop over the messages."""

        def visit_Getattr(self, node: Any, frame: Any) -> None:
            if hasattr(dict, node.attr):
                return super().visit_Getattr(node, frame)
            value, key = self.temporary_identifier(), repr(node.attr)
            self.write(f"({value}[{key}] if type({value} := ")
            self.visit(node.node, frame)
            self.write(f") is dict and {key} in {value} else environment.getattr({value}, {key}))")

    class Sandbox(ImmutableSandboxedEnvironment):
        """With the same rules, whose checks would take a third of a rendering's time."""

        code_generator_class = Generator
        intercepted_binops = frozenset(["**"])  # Jinja bounds `range`, but not a power

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if isinstance(left, int) and abs(left) > 1 and left.bit_length() * right > _STEPS:
                raise _endless()
            return left**right

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        """Jinja's own escapes HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    verdicts: dict[tuple[type, str], bool] = {}
    environment = Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        undefined=Undefined,
    )
    environment.filters |= {
        _NOTE: jinja2.pass_context(lambda context, block: context[_NOTE](block)),
        _SPEND: jinja2.pass_context(lambda context, items: context[_SPEND](items)),
        "tojson": tojson,
    }
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": DATE.strftime}
    return environment
