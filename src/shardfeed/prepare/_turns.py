"""Locates a conversation's parts in the text that a chat template makes of it.

The conversation is rendered a second time, with markers in its texts. A marker that is not printed
shows what the template leaves out. The others give positions, which count only if the text is the
same as without them.

A template's `generation` tags say what the assistant writes. Without them, a turn begins after the
header that the template would prompt the model with, and ends with the token that closes a turn.

Most conversations are only roles and texts. If one's text is that of its *outline* (the same roles,
with a placeholder for each text) once the texts are put in, then its turns lie as the outline's do.
"""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from shardfeed._strings import common_prefix
from shardfeed.prepare._conversations import REASONING, Conversation, Message, is_parts
from shardfeed.prepare._forms import Forms
from shardfeed.prepare._templates import ChatTemplate, Span

# How special tokens look, for those that the tokenizer spells with several ids.
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")
_PLAIN = "\u2603plain"  # begins as no template's own text does
_NO_VARIABLES = {"tools": None, "documents": None}

_MARKER = re.compile(r"(904417326058\d{7})")  # digits survive JSON's and Python's escapes
_FIRST_MARKER = 904417326058_0000000
# Templates trim white space, and look for tags and switches at the ends of a message.
_LEADING = re.compile(r"(\s|</?\w+>)*")
_TRAILING = re.compile(r"(\s|>\w+/?<|kniht_?on/|kniht/)*")  # for the text reversed
_WORD = re.compile(r"(?<![/<|\\\w])\w+")  # not of a tag, a switch or an escape
# Keys of a turn with which some models' data uses tools, besides `tool_calls`.
_TOOL_KEY = re.compile(r"(?!tool_calls$)(?i:tools|functions|tool_plan|tool_responses|\w+calls?)")


class _MarkedChat:
    """A copy of a conversation with markers.

    Those around a text, before a reasoning and after a call's name are *placed*. With `trace`,
    everything else gets one too, which shows only that it is printed.

    Attributes:
        markers: for each, the number of its message, what it stands for, and whether it is placed.
    """

    def __init__(self, chat: Conversation, trace: bool) -> None:
        self._trace = trace
        self.markers: dict[str, tuple[int, str, bool]] = {}
        roles = [*(message["role"] for message in chat.messages), ""]
        self.messages = [self._marked(n, one, roles[n + 1]) for n, one in enumerate(chat.messages)]
        self.variables = dict(chat.variables)
        for name in ("tools", "documents"):
            if isinstance(items := chat.variables[name], list):
                self.variables[name] = [self._traced(one, -1, f"the row's {name}") for one in items]

    def render(self, template: ChatTemplate) -> tuple[str, dict[str, int]]:
        """The text without markers, and where in it each one that is printed first stands."""
        pieces = _MARKER.split(template.render(self.messages, self.variables))
        texts, places = pieces[::2], dict[str, int]()
        for marker, place in zip(pieces[1::2], itertools.accumulate(map(len, texts)), strict=False):
            places.setdefault(marker, place)
        return "".join(texts), places

    def _new(self, message: int, what: str, placed: bool = True) -> str:
        marker = str(_FIRST_MARKER + len(self.markers))
        self.markers[marker] = message, what, placed
        return marker

    def _traced(self, value: Any, message: int, what: str) -> Any:
        """Text or a JSON value with a marker after one word; the same object if it has no word."""
        if not self._trace:
            return value
        if isinstance(value, str) and (word := _WORD.search(value)):
            return value[: word.end()] + self._new(message, what, False) + value[word.end() :]
        keys: Any = range(len(value)) if isinstance(value, list) else ()
        if isinstance(value, dict):  # the keys that every template prints come first
            keys = [key for key in ("function", "text", "content", "name", *value) if key in value]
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
        is_placed = role not in ("system", "developer") or next_role == "assistant"
        if is_placed and isinstance(content, str):
            marked["content"] = self._around(number, content, message)
        elif is_placed and is_parts(content):
            parts = marked["content"] = list(message["content"])
            last = max((n for n, part in enumerate(parts) if part["text"].strip()), default=0)
            parts[last] = parts[last] | {"text": self._around(number, parts[last]["text"], message)}
        elif content:
            marked["content"] = self._traced(content, number, "text")
        if role == "assistant" and message.get(REASONING[0], "").strip():
            marker = self._new(number, "reasoning")
            marked |= {key: _LEADING.sub(rf"\g<0>{marker}", message[key], 1) for key in REASONING}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(number, call) for call in calls]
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
        end = len(text.rstrip()) if is_answer else len(text) - _length(_TRAILING, text[::-1])
        begin = min(_length(_LEADING, text), end)
        first, last = self._new(number, "text"), self._new(number, "text")
        return f"{thought}{text[:begin]}{first}{text[begin:end]}{last}{text[end:]}"

    def _call(self, message: int, call: dict) -> dict:
        function = call.get("function", call)
        marked = function | {
            "name": function["name"] + self._new(message, "tool call"),
            "arguments": self._traced(function["arguments"], message, "call's arguments"),
        }
        return call | {"function": marked} if "function" in call else marked


class _TurnFrame(NamedTuple):
    """What a template prints around the assistant's turns."""

    inner: str | None  # the token that ends a turn that another follows; it may be that one's role
    last: str | None  # the token that ends the last turn
    header: str | None  # what `add_generation_prompt` adds, as far as all answers begin with it
    opening: str | None  # all between a question and its answer, unless the model writes some of it


class LocatedChat(NamedTuple):
    """A conversation's text, and what the assistant writes in some of its turns."""

    text: str
    spans: list[Span]
    dropped_reasoning: int = 0  # turns that are not learnt, as the template leaves theirs out


class _Outline(NamedTuple):
    """What a template prints around the texts of a conversation, and where its spans lie."""

    pieces: list[str]
    bounds: list[tuple[int, int]]  # each span's start and end, as a piece and a place in it

    def filled(self, texts: list[str]) -> LocatedChat:
        stretches = list(map(operator.add, self.pieces, [*texts, ""]))
        starts = [0, *itertools.accumulate(map(len, stretches))]
        bounds = [starts[piece] + at for piece, at in self.bounds]
        return LocatedChat("".join(stretches), list(zip(bounds[::2], bounds[1::2], strict=True)))


class TurnLocator:
    """Finds the turns in conversations of one template. `added` are the tokenizer's tokens."""

    def __init__(self, template: ChatTemplate, added: Collection[Any]) -> None:
        self.template, self.forms = template, Forms(template)
        self.swallow_spaces = tuple(token.content for token in added if token.rstrip)
        odd = [t.content for t in added if t.content.strip() and not re.fullmatch(_TAG, t.content)]
        self.tag = re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))
        self._outline = functools.lru_cache(maxsize=256)(self._locate_outline)

    def locate(self, chat: Conversation, wanted: Sequence[int], others: bool) -> LocatedChat:
        """The spans of the `wanted` answers that can be learnt, or with `others` of all the rest.

        Raises:
            ValueError: if the template fails or leaves out a part, or the spans are uncertain.
        """
        if chat.variables == _NO_VARIABLES and all(map(_is_ordinary, chat.messages)):
            roles = tuple(message["role"] for message in chat.messages)
            if outline := self._outline(roles, tuple(wanted), others):
                filled = outline.filled([message["content"] for message in chat.messages])
                if filled.text == self.template.render(chat.messages, chat.variables):
                    return filled
        return _Rendering(self, chat).located(wanted, others)

    def ends_with_header(self, text: str) -> bool:
        header = self.frame and (self.frame.header or self.frame.opening)
        return bool(header and self.tag.search(header) and text.rstrip().endswith(header.strip()))

    def _locate_outline(
        self, roles: Sequence[str], wanted: Sequence[int], others: bool
    ) -> _Outline | None:
        messages = [{"role": role, "content": f"{_PLAIN}{n}."} for n, role in enumerate(roles)]
        chat = Conversation(messages, _NO_VARIABLES, 0, {}, False)
        try:
            text, spans, _ = _Rendering(self, chat).located(wanted, others)
        except ValueError:
            return None
        found = list(re.finditer(rf"{_PLAIN}\d+\.", text))
        if [one[0] for one in found] != [message["content"] for message in messages]:
            return None
        starts, ends = [0, *(one.end() for one in found)], [*(one.start() for one in found), None]
        bounds = [(bisect.bisect_right(starts, at) - 1, at) for span in spans for at in span]
        pieces = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        return _Outline(pieces, [(piece, at - starts[piece]) for piece, at in bounds])

    @functools.cached_property
    def frame(self) -> _TurnFrame | None:
        """Found from a plain conversation of two exchanges, if the template prints that."""
        plain = [self.forms.plain(role, _PLAIN) for role in ("user", "assistant") * 2]
        text, bare = self.forms.render(plain), self.forms.render(plain[:3])
        if text.count(_PLAIN) != len(plain) or not bare:
            return None
        _, opening, gap, _, tail = text.split(_PLAIN)
        asked = self.forms.render(plain[:3], prompt=True)
        header = asked[_shared(bare, asked) : _shared(asked, text)] if asked != bare else None
        prompt = asked.rpartition(_PLAIN)[2]
        writes_some = header is not None and opening != prompt and opening.startswith(prompt)
        if shared := self.tag.findall(gap[: _shared(gap, tail)]):
            # Unless it prompts on demand, both may go on with the start of a header.
            inner = last = shared[0 if header is None else -1]
        else:
            inner, last = (
                t and t[0] for t in (self.tag.match(gap.lstrip()), self.tag.search(tail))
            )
        return _TurnFrame(inner, last, header, None if writes_some else opening)


class _PlacedMarker(NamedTuple):
    """A placed marker in the text."""

    at: int
    marker: str
    what: str


class _Rendering:
    """Finds one conversation's turns by markers. Raises `ValueError` if any is left out."""

    def __init__(self, locator: TurnLocator, chat: Conversation) -> None:
        self._locator, self._variables = locator, chat.variables
        self._roles = [message["role"] for message in chat.messages]
        self._answers = chat.answers
        self._blocks: list[Span | None] = []
        self.text = locator.template.render(chat.messages, chat.variables, blocks=self._blocks)
        lost: list[tuple[int, str, bool]] = []
        for trace in (True, False):  # the template may look at what is traced
            marked = _MarkedChat(chat, trace)
            text, places = marked.render(locator.template)
            lost += [meaning for marker, meaning in marked.markers.items() if marker not in places]
            if text == self.text:
                break
        self._messages, self._is_exact = marked.messages, text == self.text
        for turn, what, _ in lost:
            if what != "reasoning":
                raise self._omission(turn, what)
        self._without_reasoning = {turn for turn, _, _ in lost}

        self._marks: list[list[_PlacedMarker]] = [[] for _ in self._roles]
        for marker, at in places.items():
            message, what, is_placed = marked.markers.get(marker, (0, "", False))
            if is_placed:
                self._marks[message].append(_PlacedMarker(at, marker, what))
        # Some templates print the text of a turn only after the results of its calls.
        self._postponed: dict[int, Span] = {}
        for turn, (own, result) in enumerate(itertools.pairwise(self._marks)):
            if len(own) > 2 and result and own[-1].what == "text" and own[-2].at > result[-1].at:
                self._postponed[turn] = own.pop(-2).at, own.pop().at

    def located(self, wanted: Sequence[int], others: bool) -> LocatedChat:
        scored, last = [n for n in wanted if n not in self._without_reasoning], self._answers[-1:]
        if list(wanted[-1:]) == last != scored[-1:]:
            raise self._omission(last[0], "reasoning")
        frame = self._locator.frame
        if frame and frame.last is None and scored[-1:] == [len(self._roles) - 1]:
            raise self._omission(scored[-1], "end token")  # the model would not learn to stop
        turns = sorted({*self._answers} - {*scored}) if others else scored
        return LocatedChat(self.text, self._spans(turns), len(wanted) - len(scored))

    def _omission(self, turn: int, what: str) -> ValueError:
        what = what if turn < 0 else f"the {what} of turn {turn + 1} ({self._roles[turn]})"
        return ValueError(
            f"the chat template leaves out {what}. Pass a template= that prints it, or remove the "
            "row."
        )

    def _spans(self, turns: Sequence[int]) -> list[Span]:
        """What the assistant writes in these turns. Raises `ValueError` if that is uncertain."""
        if not turns:
            return []
        has_tags, blocks = self._locator.template.has_tags, [*filter(None, self._blocks)]
        if has_tags and (not blocks or None in self._blocks):
            raise _uncertain("its generation tags enclose nothing that is printed as it stands")
        if has_tags and turns == self._answers:
            return blocks
        if not self._is_exact:
            raise _uncertain("it prints a message differently when that is marked")
        marked = [(mark.at, turn) for turn, marks in enumerate(self._marks) for mark in marks]
        if marked != sorted(marked):
            raise _uncertain("it prints the messages out of order")
        if has_tags:
            marked += [(start, turn) for turn, (start, _) in self._postponed.items()]
            return self._blocks_of(set(turns), blocks, sorted(marked))
        if (frame := self._locator.frame) is None:
            raise _uncertain("it does not print a plain conversation")
        return [span for turn in turns for span in self._spans_of(turn, frame)]

    def _blocks_of(
        self, turns: set[int], blocks: list[Span], marked: list[tuple[int, int]]
    ) -> list[Span]:
        def is_wanted(block: Span) -> bool:
            """It is of the answer that is marked in it or just before it, else of the next one."""
            before = bisect.bisect_left(marked, (block[1], 0))
            nth = bisect.bisect_left(self._answers, marked[before - 1][1] if before else 0)
            return not turns.isdisjoint(self._answers[nth : nth + 1])

        return list(filter(is_wanted, blocks))

    def _spans_of(self, turn: int, frame: _TurnFrame) -> Iterator[Span]:
        text, start, end = self.text, self._start(turn, frame), self._end(turn, frame)
        if frame.header and text.startswith(frame.header, start, self._marks[turn][0].at):
            start += len(frame.header)  # some print it after a tool's result, but not in a prompt
        if text[max(start - 200, 0) : start].rstrip().endswith(self._locator.swallow_spaces):
            start = end - len(text[start:end].lstrip())  # as Phi-3's header takes in white space
        yield start, end
        if turn in self._postponed:
            (start, end), ending = self._postponed[turn], frame.inner or ""
            yield start, end + len(ending) * text.startswith(ending, end)

    def _start(self, turn: int, frame: _TurnFrame) -> int:
        """Where the model would begin to write, had it been prompted with the turns before."""
        before = (self._marks[n][-1] for n in reversed(range(turn)) if self._marks[n])
        at, marker, _ = next(before, _PlacedMarker(0, "", ""))
        gap = self.text[at : self._marks[turn][0].at]
        if gap == frame.opening and self._variables.keys() == _NO_VARIABLES.keys():
            return at + len(gap)
        plain = [self._locator.forms.plain(role, _PLAIN) for role in ("assistant", "user")]
        previous = self._answers[max(bisect.bisect_left(self._answers, turn) - 1, 0)]
        for earlier in self._histories(previous, turn):
            prompt = None if frame.header is None else self._after(marker, earlier, prompt=True)
            if prompt is not None and gap.startswith(prompt) and previous != turn - 1:
                return at + len(prompt)
            # The prompt opens a reasoning that this turn lacks, or the like: try a plain answer.
            opening, found, _ = (self._after(marker, earlier + plain) or "").partition(_PLAIN)
            if found and gap.startswith(opening):
                break
        if not found:
            raise _uncertain("it prints no answer in the place of one")
        return at + max(_shared(gap, prompt or ""), _shared(gap, opening))

    def _end(self, turn: int, frame: _TurnFrame) -> int:
        """Where the turn's end token ends."""
        at, marker, what = self._marks[turn][-1]
        later = (self._marks[n][0].at for n in range(turn + 1, len(self._marks)) if self._marks[n])
        gap, (inner, last, header, _) = self.text[at : next(later, len(self.text))], frame
        own = self._own_length(turn, marker, gap) if what == "tool call" else 0
        endings = [tag for tag in self._locator.tag.finditer(gap) if tag[0] in (inner, last)]
        if inside := [tag for tag in endings if tag.end() <= own]:
            return at + inside[-1].end()
        following = self._locator.tag.match(gap, len(gap) - len(gap[own:].lstrip()))
        if following and following[0] in (inner, last):
            return at + following.end()
        if following and header and header.startswith(following[0]):
            following = None  # another answer begins, and its header is not scored
        if following and inner and not last:
            return at + following.end()  # with no end token of its own, the next role ends a turn
        if what == "tool call":
            return at + own
        if ending := endings[0] if endings else following:
            return at + ending.end()
        raise self._omission(turn, "end token")

    def _own_length(self, turn: int, marker: str, gap: str) -> int:
        """How much of what follows a call's name is printed if the conversation ends there."""
        caller = self._messages[turn] | ({"content": ""} if turn in self._postponed else {})
        for earlier in self._histories(turn, turn):
            alone = self._after(marker, [*earlier, caller])
            if alone is not None and gap.startswith(alone := alone.rstrip()):
                return len(alone)
        if alone is None:
            raise _uncertain("it cannot end a conversation with a tool call")
        return len(gap[: _shared(gap, alone)].rstrip())

    def _histories(self, answer: int, turn: int) -> Iterator[list[Message]]:
        """The messages before `turn`: first without the exchanges before `answer`, then all.

        So a turn costs the same in a conversation of any length, unless the template counts.
        """
        if answer > self._answers[0]:
            yield self._messages[: self._answers[0]] + self._messages[answer:turn]
        yield self._messages[:turn]

    def _after(self, marker: str, messages: Sequence[Message], prompt: bool = False) -> str | None:
        """What the template prints after a marker, in a conversation of other messages."""
        try:
            text = self._locator.template.render(messages, self._variables, prompt)
            return _MARKER.sub("", text[text.index(marker) :])
        except ValueError:
            return None


def _is_ordinary(message: Message) -> bool:
    """Whether it is only text, and as an answer begins with no space, tag or reasoning."""
    if len(message) > 2 or not isinstance(text := message.get("content"), str):
        return False
    return message["role"] != "assistant" or (
        text[:1].strip() not in ("", "<") and "</think>" not in text
    )


def _length(pattern: re.Pattern, text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _shared(text: str, other: str) -> int:
    """How many characters the two begin with alike, without the start of a tag that differs."""
    common = common_prefix([text, other])
    differ = len(common) < min(len(text), len(other))
    unfinished = _UNFINISHED_TAG.search(common[-200:]) if differ else None
    return len(common) - len(unfinished[0]) if unfinished else len(common)


def _uncertain(reason: str) -> ValueError:
    return ValueError(
        f"the assistant's turns cannot be located in the chat template's text, as {reason}. Pass "
        "a template= with {% generation %} tags around them, or remove the row."
    )
