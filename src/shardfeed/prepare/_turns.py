"""Locates what the assistant writes in a rendered conversation.

A template's `generation` tags say so. Without them, a turn begins after the header that the
template would prompt the model with, and ends with the token that the template closes a turn with.
"""

import functools
import itertools
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from shardfeed.prepare._conversations import RESULT_ROLES, Conversation, Message
from shardfeed.prepare._marking import MarkedChat, Marker
from shardfeed.prepare._templates import ChatTemplate, Span

# How special tokens look, for those that the tokenizer spells with several ids.
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")


class LocatedChat(NamedTuple):
    """A rendered conversation."""

    text: str
    scored: list[Span]
    dropped_reasoning: int  # scored turns whose reasoning the template leaves out
    dropped_tool_use: int  # turns whose calls, text beside calls or result it leaves out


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
        self.template = template
        self.swallow_spaces = tuple(token.content for token in added_tokens if token.rstrip)
        contents = (token.content for token in added_tokens)
        odd = [t for t in contents if t.strip() and not re.fullmatch(_TAG, t)]
        self.tag = re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))

    def locate(self, chat: Conversation, turns: Sequence[int]) -> LocatedChat:
        """The text, and the spans of the messages whose numbers are `turns`.

        Raises:
            ValueError: if the template fails or drops a plain turn, or the spans are uncertain.
        """
        text, blocks = self.template.render_with_spans(chat.messages, chat.variables)
        rendering = _Rendering(self, chat, text)
        if not (self.template.has_tags and turns):
            spans = rendering.spans_of(turns)
        elif not blocks:
            raise _uncertain("its generation tags enclose nothing that is printed as it stands")
        else:
            spans = rendering.blocks_of(turns, blocks)
        dropped_reasoning = sum(map(rendering.drops_reasoning, turns))
        return LocatedChat(text, spans, dropped_reasoning, len(rendering.dropped_tool_use))

    @functools.cached_property
    def frame(self) -> TurnFrame:
        """Found from a plain conversation of two exchanges, in a form that the template takes."""
        for as_parts, tools in itertools.product((False, True), (None, [_PLAIN_TOOL])):
            plain = [_plain(role, as_parts) for role in ("user", "assistant") * 2]
            marked, variables = MarkedChat(plain, ""), {"tools": tools, "documents": None}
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


class _Rendering:
    """One conversation's text, with the places of its markers."""

    def __init__(self, locator: TurnLocator, chat: Conversation, text: str) -> None:
        self._locator = locator
        self._variables = chat.variables
        self._text = text
        self._messages = chat.messages
        self._roles = [message["role"] for message in chat.messages]
        self._marked = MarkedChat(chat.messages, text)
        self._headers: dict[str, str] = {}  # what follows a message, by its role, up to an answer
        unmarked, self._places = self._render(self._marked.messages)
        missing = self._missing()
        self.dropped_tool_use = {m.message for m in missing if self._is_tool_use(m.message)}
        printed = {marker.message for marker in self._places if marker.role == "call"}
        if callers := {marker.message for marker in missing if marker.role == "call"} - printed:
            self._marked = MarkedChat(chat.messages, text, callers)
            unmarked, self._places = self._render(self._marked.messages)
        self._is_exact = unmarked == text
        self._postponed = self._take_postponed()
        self._by_message: list[list[int]] = [[] for _ in self._roles]
        for marker, place in self._places.items():
            self._by_message[marker.message].append(place)
        self._refuse_omissions()

    def drops_reasoning(self, turn: int) -> bool:
        content = self._messages[turn].get("content")
        if isinstance(content, str) and "</think>" in content:
            inline = content.partition("</think>")[0].rpartition("<think>")[2].strip()
            if inline not in self._text:
                return True
        marker = Marker(turn, "reasoning")
        return marker not in self._places and marker in self._marked.markers.values()

    def blocks_of(self, turns: Sequence[int], blocks: list[Span]) -> list[Span]:
        """Those of the `generation` blocks that belong to `turns`."""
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

    def spans_of(self, turns: Sequence[int]) -> list[Span]:
        if turns:
            self._require_order()
        spans = []
        for turn in filter(self._by_message.__getitem__, turns):  # some drop a turn of calls whole
            start, header = self._start(turn), self._locator.frame.header
            if self._text.startswith(header, start, min(self._by_message[turn])):
                start += len(header)  # some print it after a tool's result, though not in a prompt
            spans.append((self._past_swallowed(start), self._end(turn)))
            if turn in self._postponed:
                start, end = self._postponed[turn]
                ending = self._locator.frame.inner or ""
                spans.append((start, end + len(ending) * self._text.startswith(ending, end)))
        return spans

    def _missing(self) -> list[Marker]:
        """The markers of texts and calls that the template does not print."""
        markers = self._marked.markers.values()
        return [one for one in markers if one not in self._places and one.role != "reasoning"]

    def _is_tool_use(self, turn: int) -> bool:
        return self._roles[turn] in RESULT_ROLES or bool(self._messages[turn].get("tool_calls"))

    def _past_swallowed(self, start: int) -> int:
        """Skips white space that the header's last token takes in, as Phi-3's does."""
        swallowing = self._locator.swallow_spaces
        if swallowing and self._text[:start].rstrip().endswith(swallowing):
            return len(self._text) - len(self._text[start:].lstrip())
        return start

    def _take_postponed(self) -> dict[int, Span]:
        """The text of turns that the template prints only after the results of their calls."""
        found, places = {}, self._places
        for turn in {marker.message for marker in places if marker.role == "call"}:
            begin, end, result = Marker(turn, "begin"), Marker(turn, "end"), Marker(turn + 1, "end")
            if {begin, end, result} <= places.keys() and places[begin] > places[result]:
                found[turn] = places.pop(begin), places.pop(end)
        return found

    def _refuse_omissions(self) -> None:
        for turn, _, _ in self._marked.markers.values():
            role = self._roles[turn]
            optional = role in ("system", "developer") or self._is_tool_use(turn)
            if not (optional or self._by_message[turn]):
                raise ValueError(
                    f"the chat template leaves out the text of turn {turn + 1} ({role}). Pass a "
                    "--template that prints it, or remove the row."
                )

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
        gap = self._text[at:first]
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
        as_parts = isinstance(self._marked.messages[turn].get("content"), list)
        plain = [_plain("assistant", as_parts), _plain("user", as_parts)]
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
        gap = self._text[at : next(later, len(self._text))]
        inner, last, _, header = self._locator.frame
        own = 0  # how much of the gap is the turn's own in any case
        if anchor.role == "call":
            alone = self._after(anchor, self._marked.messages[: turn + 1])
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
        if anchor.role != "call" and endings:
            return at + endings[0].end()
        if anchor.role != "call" and following:
            return at + following.end()
        return at + own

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


_PLAIN = "\u2603plain"  # begins as no template's own text does
_PLAIN_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}


def _plain(role: str, as_parts: bool) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": _PLAIN}] if as_parts else _PLAIN}


def _shared(text: str, other: str) -> int:
    """How many characters the two begin with alike, without the start of a tag that differs."""
    common = os.path.commonprefix([text, other])  # noqa: RUF071 - these are no paths
    differ = len(common) < min(len(text), len(other))
    unfinished = _UNFINISHED_TAG.search(common[-200:]) if differ else None
    return len(common) - len(unfinished[0]) if unfinished else len(common)


def _uncertain(reason: str) -> ValueError:
    return ValueError(
        f"the assistant's turns cannot be located in the chat template's text, as {reason}. Pass "
        "a --template with {% generation %} tags around them, or remove the row."
    )
