"""A YAML file as dicts, lists, None and text.

No scalar is given a type here; its key does that. Otherwise the language `no` would be False, the
folder `007` would be 7, and `1e6` would not be a number.
"""

from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.storage.files import File

LARGEST = 16 << 20  # bytes; a blend of 100,000 sources fits

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class YamlKey(str):
    """A mapping's key, which knows its line."""

    line: int


def read_document(file: File) -> dict[str, Any]:
    import yaml

    if file.size > LARGEST:
        raise ConfigError(
            f"{file} has {file.size:,} bytes, which is too many for a config. Check the path."
        )
    text = file.read()
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        document = None if root is None else _NodeReader(file).value(root)
    except yaml.MarkedYAMLError as error:
        # The library's own text quotes the line, which may hold a secret.
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        remedy = 'Indent with spaces, and quote a value that holds ": " or begins with * or {.'
        if b"\xc2\xa0" in text:
            line = text.count(b"\n", 0, text.index(b"\xc2\xa0")) + 1
            remedy = f"Line {line} holds a no-break space: type a plain one."
        place = f"{file}, line {mark.line + 1 if mark else 1}"
        raise ConfigError(f"{place}: this is not YAML ({cause}). {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise ConfigError(
            f"{file}, line {line}: this is not UTF-8 text. Check the path, or save it as UTF-8."
        ) from None
    except (yaml.YAMLError, OverflowError, RecursionError, ValueError):
        raise ConfigError(f"{file} is not a YAML config. Check the path.") from None
    if not isinstance(document, dict):
        raise ConfigError(
            f"{file} is no config: it must hold lines of `key: value`, such as `tokens: shards/`."
        )
    return document


class _NodeReader:
    """Turns YAML nodes into values, and refuses tags, repeated keys and runaway aliases."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._values_left = 50_000 + 16 * file.size  # aliases of aliases multiply

    def value(self, node: Any) -> Any:
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._error(node, f"a config takes no tags, such as {node.tag}. Remove it.")
        self._values_left -= 1
        if self._values_left < 0:
            raise self._error(node, "its aliases stand for too many values. Use fewer.")
        if node.id == "scalar":
            return None if node.tag == _NULL else node.value
        return [*map(self.value, node.value)] if node.id == "sequence" else self._dict(node)

    def _dict(self, node: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            if name.id != "scalar":
                raise self._error(name, "a key must be a word or a number.")
            if name.tag == _MERGE:
                for other in reversed(value.value if value.id == "sequence" else [value]):
                    if other.id != "mapping":
                        raise self._error(name, "<< takes a mapping, or a list of them.")
                    merged.update(self.value(other))
            elif name.value in own:
                raise self._error(name, f"{name.value!r} is given twice. Remove one.")
            else:
                key = YamlKey(name.value)
                key.line = name.start_mark.line + 1
                own[key] = self.value(value)
        return merged | own

    def _error(self, node: Any, message: str) -> ConfigError:
        return ConfigError(f"{self._file}, line {node.start_mark.line + 1}: {message}")
