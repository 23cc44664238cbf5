"""Locates a conversation's parts in the text that a chat template makes of it.

The conversation is rendered a second time, with markers in its texts. A marker that is not printed
shows what the template leaves out. The others give positions, which count only if the text is the
same as without them.

A template's `generation` tags say what the assistant writes. Without them, a turn begins after the
header that the template would prompt the model with, and ends with the token that closes a turn.
"""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardfeed.prepare._conversations import REASONING, Conversation, Message, is_parts
from shardfeed.prepare._forms import TOOL, Forms
from shardfeed.prepare._templates import ChatTemplate, Span

# How special tokens look, for those that the tokenizer spells with several ids.
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")
_PLAIN = "\u2603plain"  # begins as no template's own text does

# A marker of a position is one private-use character. A tracer shows only that something is
# printed, and is a number, which survives JSON's and Python's escapes.
_PRIVATE = range(0xF0000, 0xFFFFE)
_TRACER = "904417326058"
_MARKER = re.compile(f"[\U000f0000-\U000ffffd]|{_TRACER}[0-9]{{6}}")
# Templates trim white space, and look for tags and switches at the ends of a message.
_LEADING = re.compile(r"(\s|</?\w+>)*")
_TRAILING = re.compile(r"(\s|>\w+/?<|kniht_?on/|kniht/)*")  # for the text reversed
_WORD = re.compile(r"(?<![/<|\\\w])\w+")  # not of a tag, a switch or an escape
# Keys of a turn with which some models' data uses tools, besides `tool_calls`.
_TOOL_KEY = re.compile(r"(?!tool_calls$)(?i:tools|functions|tool_plan|tool_responses|\w+calls?)")


class Marker(NamedTuple):
    """What a marker stands for: the start of a reasoning, an end of a text, or a call's name."""

    message: int
    role: Literal["reasoning", "begin", "end", "call"]
    number: int = 0  # of a call


class MarkedChat:
    """A copy of a conversation, with markers that `text` does not hold.

    Attributes:
        traced: by its tracer, each thing that has no position: a message's number and what it is.
    """

    def __init__(
        self, messages: Sequence[Message], variables: Mapping[str, Any], text: str, trace: bool
    ) -> None:
        taken = set(_MARKER.findall(text))
        self._free: Iterator[str] = (c for c in map(chr, _PRIVATE) if c not in taken)
        self._trace = trace
        self.markers: dict[str, Marker] = {}
        self.traced: dict[str, tuple[int, str]] = {}
        roles = [*(message["role"] for message in messages), ""]
        self.messages = [self._marked(n, one, roles[n + 1]) for n, one in enumerate(messages)]
        self.variables = dict(variables)
        for name in ("tools", "documents"):
            if isinstance(items := variables[name], list):
                self.variables[name] = [self._traced(one, -1, f"the row's {name}") for one in items]

    def split(self, rendered: str) -> tuple[str, dict[Marker, int]]:
        """The text without markers, and where in it each marker that is printed first stands."""
        places: dict[Marker, int] = {}
        removed = 0

        def remove(match: re.Match) -> str:
            nonlocal removed
            if match[0] in self.markers:
                places.setdefault(self.markers[match[0]], match.start() - removed)
            elif match[0] not in self.traced:
                return match[0]
            removed += len(match[0])
            return ""

        return _MARKER.sub(remove, rendered), places

    def _new(self, *marker: Any) -> str:
        character = next(self._free, None)
        if character is None:
            raise ValueError("the conversation has too many turns. Divide it.")
        self.markers[character] = Marker(*marker)
        return character

    def _traced(self, value: Any, message: int, what: str) -> Any:
        """Text or a JSON value with a tracer after one word; the same object if it has no word."""
        if not self._trace:
            return value
        if isinstance(value, str) and (word := _WORD.search(value)):
            tracer = f"{_TRACER}{len(self.traced):06d}"
            self.traced[tracer] = message, what
            return value[: word.end()] + tracer + value[word.end() :]
        keys: Any = range(len(value)) if isinstance(value, list) else ()
        if isinstance(value, dict):  # the keys that every template prints come first
            first = [key for key in ("function", "text", "content", "name") if key in value]
            keys = [*first, *value]
        for key in keys:
            if (traced := self._traced(value[key], message, what)) is not value[key]:
                copy = value.copy()
                copy[key] = traced
                return copy
        if isinstance(value, dict) and value:  # of numbers, say
            key, *_ = value
            return {self._traced(k, message, what) if k == key else k: v for k, v in value.items()}
        return value

    def _marked(self, number: int, message: Message, next_role: str) -> Message:
        marked, role, content = dict(message), message["role"], message.get("content")
        # Templates move and rewrite system messages, so one has positions only before an answer.
        is_system = role in ("system", "developer")
        if isinstance(content, str) and (not is_system or next_role == "assistant"):
            marked["content"] = self._around(number, content, message)
        elif is_parts(content) and (not is_system or next_role == "assistant"):
            parts = marked["content"] = list(message["content"])
            last = max((n for n, part in enumerate(parts) if part["text"].strip()), default=0)
            parts[last] = parts[last] | {"text": self._around(number, parts[last]["text"], message)}
        elif content:
            marked["content"] = self._traced(content, number, "text")
        if role == "assistant" and message.get(REASONING[0], "").strip():
            marker = self._new(number, "reasoning")
            for key in REASONING:
                at = _LEADING.match(message[key]).end()  # type: ignore[union-attr]
                marked[key] = message[key][:at] + marker + message[key][at:]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(number, n, call) for n, call in enumerate(calls)]
        for key in filter(_TOOL_KEY.fullmatch, message):
            marked[key] = self._traced(message[key], number, repr(key))
        return marked

    def _around(self, number: int, text: str, message: Message) -> str:
        """Templates take an answer's text up to its last `</think>` for reasoning."""
        is_answer, thought = message["role"] == "assistant", ""
        if is_answer and "</think>" in text:
            before, closing, text = text.rpartition("</think>")
            stretches = re.split("(</?think>)", before + closing)
            thought = "".join(self._traced(one, number, "reasoning") for one in stretches)
        if message.get("tool_calls") and not text.strip():
            return thought + text  # most templates print such a turn otherwise once it has text
        end = len(text.rstrip())
        if not is_answer:
            end = len(text) - _TRAILING.match(text[::-1]).end()  # type: ignore[union-attr]
        begin = min(_LEADING.match(text).end(), end)  # type: ignore[union-attr]
        first, last = self._new(number, "begin"), self._new(number, "end")
        return thought + text[:begin] + first + text[begin:end] + last + text[end:]

    def _call(self, message: int, number: int, call: dict) -> dict:
        function = call.get("function", call)
        marked = function | {
            "name": function["name"] + self._new(message, "call", number),
            "arguments": self._traced(function["arguments"], message, "call's arguments"),
        }
        return call | {"function": marked} if "function" in call else marked


class TurnFrame(NamedTuple):
    """What a template prints around the assistant's turns."""

    inner: str | None  # the token that ends a turn that another follows; it may be that one's role
    last: str | None  # the token that ends the last turn
    prompts: bool  # whether the template heeds `add_generation_prompt`
    header: str  # what that adds, as far as earlier answers begin with it too


class TurnLocator:
    """Finds the turns in conversations of one template."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[Any]) -> None:
        """`added_tokens` are the tokenizer's, as `tokenizers.AddedToken`."""
        self.template, self.forms = template, Forms(template)
        self.swallow_spaces = tuple(token.content for token in added_tokens if token.rstrip)
        contents = (token.content for token in added_tokens)
        odd = [t for t in contents if t.strip() and not re.fullmatch(_TAG, t)]
        self.tag = re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))

    @functools.cached_property
    def frame(self) -> TurnFrame:
        """Found from a plain conversation of two exchanges."""
        plain = [self.forms.plain(role, _PLAIN) for role in ("user", "assistant") * 2]
        for tools in (None, [TOOL]):
            variables = {"tools": tools, "documents": None}
            marked = MarkedChat(plain, variables, "", trace=False)
            try:
                text, places = marked.split(self.template.render(marked.messages, variables))
                bare, asked = (
                    self.template.render(plain[:3], variables, on) for on in (False, True)
                )
                gap = text[places[Marker(1, "end")] : places[Marker(2, "begin")]]
                tail, prompts = text[places[Marker(3, "end")] :], asked != bare
            except (ValueError, KeyError):
                continue
            header = asked[_shared(bare, asked) : _shared(asked, text)]
            return TurnFrame(*self._endings(gap, tail, prompts), prompts, header)
        raise _uncertain("it does not print a plain conversation")

    def _endings(self, gap: str, tail: str, prompts: bool) -> tuple[str | None, str | None]:
        """`gap` follows an answer up to the next question, and `tail` follows the last answer."""
        shared = self.tag.findall(gap[: _shared(gap, tail)])
        if shared:  # unless it prompts on demand, both may go on with the start of a header
            ending = shared[-1 if prompts else 0]
            return ending, ending
        inner, last = self.tag.match(gap.lstrip()), self.tag.search(tail)
        return inner[0] if inner else None, last[0] if last else None


class Rendering:
    """One conversation's text, with the places of its turns.

    Attributes:
        without_reasoning: the numbers of the turns whose reasoning the template leaves out.

    Raises:
        ValueError: if the template fails, or leaves out anything else.
    """

    def __init__(self, locator: TurnLocator, chat: Conversation) -> None:
        self._locator = locator
        self._variables = chat.variables
        self._roles = [message["role"] for message in chat.messages]
        self._headers: dict[str, str] = {}  # what follows a message, by its role, up to an answer
        self.text, self._blocks = locator.template.render_with_spans(chat.messages, chat.variables)
        self._marked = marked = MarkedChat(chat.messages, chat.variables, self.text, trace=True)
        rendered = locator.template.render(marked.messages, marked.variables)
        unmarked, self._places = marked.split(rendered)
        printed = set(_MARKER.findall(rendered)) if marked.traced else set()
        if unmarked != self.text and marked.traced:  # the template looks at what was traced
            self._marked = MarkedChat(chat.messages, chat.variables, self.text, trace=False)
            unmarked, self._places = self._render(self._marked.messages)
        self._is_exact = unmarked == self.text

        names = {"begin": "text", "end": "text", "call": "tool call", "reasoning": "reasoning"}
        lost = [one for one in self._marked.markers.values() if one not in self._places]
        missing = [(one.message, names[one.role]) for one in lost]
        missing += [what for tracer, what in marked.traced.items() if tracer not in printed]
        self.without_reasoning = {turn for turn, what in missing if what == "reasoning"}
        for turn, what in missing:
            if what != "reasoning":
                raise self.omission(turn, what)
        self._postponed = self._take_postponed()
        self._by_message: list[list[int]] = [[] for _ in self._roles]
        for marker, place in self._places.items():
            self._by_message[marker.message].append(place)

    def omission(self, turn: int, what: str) -> ValueError:
        what = what if turn < 0 else f"the {what} of turn {turn + 1} ({self._roles[turn]})"
        return ValueError(
            f"the chat template leaves out {what}. Pass a template= that prints it, or remove the "
            "row."
        )

    def require_end(self) -> None:
        """If the last turn has no end token, it does not teach the model to stop."""
        try:
            has_end = self._locator.frame.last is not None
        except ValueError:
            return  # the template is not for plain conversations, and only its tags can tell
        if not has_end and self._roles[-1] == "assistant":
            raise self.omission(len(self._roles) - 1, "end token")

    def spans(self, turns: Sequence[int]) -> list[Span]:
        """What the assistant writes in these turns. Raises `ValueError` if that is uncertain."""
        if not (turns and self._locator.template.has_tags):
            return self._spans_by_markers(turns)
        if not self._blocks:
            raise _uncertain("its generation tags enclose nothing that is printed as it stands")
        return self._spans_by_tags(turns, self._blocks)

    def _spans_by_tags(self, turns: Sequence[int], blocks: list[Span]) -> list[Span]:
        answers = [number for number, role in enumerate(self._roles) if role == "assistant"]
        if list(turns) == answers:
            return blocks
        self._require_order()
        marked = [(place, marker.message) for marker, place in self._places.items()]
        marked += [(start, turn) for turn, (start, _) in self._postponed.items()]

        def owner(block: Span) -> int | None:
            """The message that is marked in the block or just before it, else the next answer."""
            _, latest = max((one for one in marked if one[0] < block[1]), default=(0, 0))
            return next((number for number in answers if number >= latest), None)

        return [block for block in blocks if owner(block) in turns]

    def _spans_by_markers(self, turns: Sequence[int]) -> list[Span]:
        if turns:
            self._require_order()
        spans = []
        for turn in turns:
            start, header = self._start(turn), self._locator.frame.header
            if self.text.startswith(header, start, min(self._by_message[turn])):
                start += len(header)  # some print it after a tool's result, though not in a prompt
            spans.append((self._past_swallowed(start), self._end(turn)))
            if turn in self._postponed:
                start, end = self._postponed[turn]
                ending = self._locator.frame.inner or ""
                spans.append((start, end + len(ending) * self.text.startswith(ending, end)))
        return spans

    def _past_swallowed(self, start: int) -> int:
        """Skips white space that the header's last token takes in, as Phi-3's does."""
        swallowing = self._locator.swallow_spaces
        if swallowing and self.text[:start].rstrip().endswith(swallowing):
            return len(self.text) - len(self.text[start:].lstrip())
        return start

    def _take_postponed(self) -> dict[int, Span]:
        """The text of turns that the template prints only after the results of their calls."""
        found, places = {}, self._places
        for turn in {marker.message for marker in places if marker.role == "call"}:
            begin, end, result = Marker(turn, "begin"), Marker(turn, "end"), Marker(turn + 1, "end")
            if {begin, end, result} <= places.keys() and places[begin] > places[result]:
                found[turn] = places.pop(begin), places.pop(end)
        return found

    def _require_order(self) -> None:
        if not self._is_exact:
            raise _uncertain("it prints a message differently when that is marked")
        ends = [end for places in self._by_message if places for end in (min(places), max(places))]
        if ends != sorted(ends):
            raise _uncertain("it prints the messages out of order")

    def _start(self, turn: int) -> int:
        """Where the model would begin to write, had it been prompted with the turns before."""
        before = [marker for marker in self._places if marker.message < turn]
        anchor = max(before, key=lambda marker: self._places[marker], default=None)
        at, first = self._places[anchor] if anchor else 0, min(self._by_message[turn])
        gap = self.text[at:first]
        role = self._roles[turn - 1] if anchor == Marker(turn - 1, "end") else ""
        if role in self._headers and gap.startswith(self._headers[role]):
            return at + len(self._headers[role])
        earlier = self._marked.messages[:turn]
        header = self._after(anchor, earlier, prompt=True) if self._locator.frame.prompts else None
        if (
            header is not None
            and gap.startswith(header)
            and "assistant" not in self._roles[turn - 1 : turn]
        ):
            if role:
                self._headers[role] = header
            return at + len(header)
        # The prompt opens a reasoning that this turn lacks, or the like: also try a plain answer.
        plain = [self._locator.forms.plain(role, _PLAIN) for role in ("assistant", "user")]
        plain_header = self._after(anchor, [*earlier, *plain])
        if plain_header is None or _PLAIN not in plain_header:
            raise _uncertain("it prints no answer in the place of one")
        plain_header = plain_header.partition(_PLAIN)[0]
        return at + max(_shared(gap, header or ""), _shared(gap, plain_header))

    def _end(self, turn: int) -> int:
        """Where the turn's end token ends."""
        anchor = max((m for m in self._places if m.message == turn), key=self._places.__getitem__)
        at = self._places[anchor]
        later = (min(places) for places in self._by_message[turn + 1 :] if places)
        gap = self.text[at : next(later, len(self.text))]
        inner, last, _, header = self._locator.frame
        own = 0  # how much of the gap is the turn's own in any case
        if anchor.role == "call":
            *earlier, caller = self._marked.messages[: turn + 1]
            caller = caller | {"content": ""} if turn in self._postponed else caller
            alone = self._after(anchor, [*earlier, caller])
            if alone is None:
                raise _uncertain("it cannot end a conversation with a tool call")
            own = len(gap[: _shared(gap, alone)].rstrip())
        endings = [tag for tag in self._locator.tag.finditer(gap) if tag[0] in (inner, last)]
        if inside := [tag for tag in endings if tag.end() <= own]:
            return at + inside[-1].end()
        following = self._locator.tag.match(gap, len(gap) - len(gap[own:].lstrip()))
        if following and following[0] not in (inner, last) and header.startswith(following[0]):
            following = None  # another answer begins, and its header is not scored
        if following and (following[0] in (inner, last) or (inner and not last)):
            return at + following.end()  # with no end token of its own, the next role ends a turn
        if anchor.role == "call":
            return at + own
        if ending := endings[0] if endings else following:
            return at + ending.end()
        raise self.omission(turn, "end token")

    def _after(
        self, anchor: Marker | None, messages: Sequence[Message], prompt: bool = False
    ) -> str | None:
        """What the template prints after a marker, in a conversation of other messages."""
        try:
            text, places = self._render(messages, prompt)
        except ValueError:
            return None
        return text if anchor is None else text[places[anchor] :] if anchor in places else None

    def _render(
        self, messages: Sequence[Message], prompt: bool = False
    ) -> tuple[str, dict[Marker, int]]:
        return self._marked.split(self._locator.template.render(messages, self._variables, prompt))


def _shared(text: str, other: str) -> int:
    """How many characters the two begin with alike, without the start of a tag that differs."""
    common = os.path.commonprefix([text, other])  # noqa: RUF071 - these are no paths
    differ = len(common) < min(len(text), len(other))
    unfinished = _UNFINISHED_TAG.search(common[-200:]) if differ else None
    return len(common) - len(unfinished[0]) if unfinished else len(common)


def _uncertain(reason: str) -> ValueError:
    return ValueError(
        f"the assistant's turns cannot be located in the chat template's text, as {reason}. Pass "
        "a template= with {% generation %} tags around them, or remove the row."
    )
