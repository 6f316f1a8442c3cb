"""The words and variables of sh, bash and zsh."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from pytest_rig.tools.importers.script import SPACE, Script
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import ASSIGNMENT, LIVE, NAME, PLACEHOLDER, live, live_or_default, under

_WHO = r"[\w.-]+@[\w.-]+"
_PROMPT = (
    rf"(?:\([\w.-]+\) )?(?:\[({_WHO})[^\]\n]*\][$#]|({_WHO})[: ][^\n$#%]{{0,200}}[$#%]"
    rf"|(?:~[\w/.-]* ?|(?:ba)?sh-[\d.]+)?[$%>\u276f]|\u279c +\S+(?: git:\(\S+\))?(?: \u2717)?){SPACE}+"
)
_EXPORTS = ("export", "declare", "typeset", "local", "readonly")
_SUM = r"[0-9]{1,9}(?:[-+*][0-9]{1,9}){0,9}"


class Posix(Script):
    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer)
        self.arguments = arguments
        """$1 and so on, if they are known."""
        self._prompted = self._exports_all = False
        self._here_documents: list[str] = []
        self._subshells: list[tuple[dict[str, list[str]], set[str], str]] = []

    def begin(self) -> None:
        prompt = self.take(_PROMPT) if self.at == 0 or self.text[self.at - 1] in "\n" else None
        self._prompted = bool(prompt)
        if prompt:
            self.prompt = prompt[1] or prompt[2]
        if not self.follows(r"(?<!\|)\|"):  # `cat <<END | ssh` hands its text on
            self.stdin = None
        self.keywords()
        if self.take(r"\)") and self._subshells:
            self.variables, self.exported, self.folder = self._subshells.pop()
        elif self.take(r"\("):
            self._subshells.append((dict(self.variables), set(self.exported), self.folder))
            self.keywords()

    def follows(self, operator: str) -> bool:
        return bool(re.search(rf"(?:{operator})\s*$", self.text[max(self.at - 80, 0) : self.at]))

    def keywords(self) -> None:
        """Reads `if`, `do` and the like."""

    def step(self) -> bool:
        if self.take(r"\n"):
            self._skip_here_documents()
            return True
        if self.take(r"&&|\|\||\|&?|;|&(?!>)") or self.text[self.at] == ")":
            return True
        if self.text[self.at] == "(" and re.fullmatch(rf"{NAME}\+?=", self.word or "") and self.take(r"\("):
            self._array()
        elif document := self.take(r"<<-? *(['\"\\]?)([\w.-]+)['\"]?"):
            self._here_documents.append(document[2])
            self._read_ahead(document[2], is_plain=bool(document[1]))
        elif placeholder := self.take(PLACEHOLDER):
            self.add(self.here.without_placeholders(placeholder[0]))
        elif arrow := self.take(rf"{'[0-9]?' if self.word is None else ''}(&>>?|>[>&|]?|<<<|<&?) *"):
            self.end_word()
            while not re.match(r"[\s;&|)]|$", self.text[self.at : self.at + 1]):
                self._piece()
            target, self.word = self.word or "", None
            if arrow[1] == "<<<":
                self.stdin = target
            elif arrow[1] == "<" and target.endswith(".sh") and (script := self.here.find(target)):
                self.stdin = script.text
            else:
                self.redirection()
        else:
            self._piece()
        return False

    def _read_ahead(self, end: str, is_plain: bool) -> None:
        """A here-document comes after its line, by when its command may be over."""
        found = re.compile(rf"(?:.*\\\n)*+.*\n((?:.*\n)*?)[ \t]*{re.escape(end)}[ \t]*\n").match(self.text, self.at)
        if not found:
            raise self.refuse(f"the here-document never comes to its {end}")
        with self.reading(found[1], self.line + 1):
            while self.at < len(self.text) and not is_plain:
                if (values := self._expansion()) is not None:
                    self.add(" ".join(values))
                elif plain := self.take(r"\\\n|\\([$`\\])|([^$`\\]+|.)"):
                    self.add(plain[1] or plain[2] or "")
            self.stdin = found[1] if is_plain else self.word

    def _skip_here_documents(self) -> None:
        while self._here_documents:
            self.take(rf"(?:.*\n)*?[ \t]*{re.escape(self._here_documents.pop(0))}[ \t]*\n")

    def _array(self) -> None:
        name, outer = str(self.word), self.words
        self.word, self.words = None, []
        while not self.take(r"\)"):
            if self.at == len(self.text):
                raise self.refuse("a ( is never closed")
            if self.take(r"\n"):
                self.end_word()
            else:
                self._piece()
        self.end_word()
        before = (self.lookup(name[:-2]) or []) if name.endswith("+=") else []
        self.assign(name.rstrip("+="), before + self.words)
        self.words = outer

    def _piece(self) -> None:
        if joint := self.take(rf"\\({SPACE}*)\n"):
            self.take("> " if self._prompted else "> (?= *-)")
            if joint[1]:
                self.end_word()
        elif self.take(rf"{SPACE}+"):
            self.end_word()
        elif self.word is None and self.take(r"#.*"):
            pass
        elif self.word and (windows := self.take(r"(?<!\\.)(?:\\\w[\w.()+-]{0,200})+(?<=\w)(?=\s)")):
            self.note("a backslash in a path is kept, as on Windows")
            self.add(windows[0])
        elif plain := self.take(r"'([^']*)'|\\(.)|(\([^\s()'\"$]*\))"):
            self.add(plain[1] or plain[2] or plain[3] or "")
        elif self.take('"'):
            self._quoted()
        elif ansi := self.take(r"\$'((?:[^'\\]|\\.)*)'"):
            self.add(re.sub(r"\\([nt'\"\\])", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), ansi[1]))
        elif (values := self._expansion()) is not None:
            self._add_unquoted(" ".join(values))
        elif self.take("'"):
            raise self.refuse("a ' is never closed")
        elif not self.curly_quote() and (rest := self.take(r"[\w/.,:=+-]+|(?s:.)")):
            self.add(rest[0])

    def _add_unquoted(self, text: str) -> None:
        before = [word for word in self.words if word not in _EXPORTS]
        if all(map(ASSIGNMENT.fullmatch, [*before, self.word or ""])):
            self.add(text)
            return
        for part in re.findall(r"\s+|(?:\0\{[^}]*\}|\S)+", text):
            if part.isspace():
                self.end_word()
            else:
                self.add(part)

    def _quoted(self) -> None:
        is_empty_list = False
        while not self.take('"'):
            if self.take(r"\\\n"):
                continue
            if plain := self.take(r'\\([$`"\\])|([^$`"\\]+)'):
                self.add(plain[1] or plain[2])
            elif (values := self._expansion()) is not None:
                self.add_each(values)
                is_empty_list = not values
            elif other := self.take(r"."):
                self.add(other[0])
            else:
                raise self.refuse('a " is never closed')
        if not is_empty_list:
            self.add("")

    def _expansion(self) -> list[str] | None:
        if self.take(r"`#[^`]*`"):
            return []
        if self.take(r"\$[@*]|\$\{[@*]\}"):
            if self.arguments is None:
                self.note("the script's own arguments are not known; add them to `args`")
            return self.arguments or []
        if self.take(r"\$[!?$#]"):
            return ["0"]
        if simple := self.take(rf"\$({NAME}|[0-9])"):
            return self._value(simple[1], None)
        if self.take(r"\$\{"):
            inner = self._until("{", "}")
            if known := re.fullmatch(rf"({NAME}|[0-9])(?:\[[@*]\])?(?::?[-=](.*)|:?\?.*)?", inner, re.DOTALL):
                values = self._value(known[1], known[2])
                if "[*]" in inner:
                    return ["".join(self.variables.get("IFS", [" "]))[:1].join(values)]
                if re.match(rf"{NAME}:?=", inner):
                    self.assign(known[1], values)
                return values
            return self._operation(inner)
        if old := self.take(r"`([^`]*)`"):
            return [self._output_of(old[1])]
        return [self._output_of(self._until("(", ")"))] if self.take(r"\$\(") else None

    def _until(self, opening: str, closing: str) -> str:
        start, depth = self.at, 1
        while depth:
            if not (bracket := self.take(rf"[^{opening}{closing}]*([{opening}{closing}])")):
                raise self.refuse(f"a ${opening} is never closed")
            depth += 1 if bracket[1] == opening else -1
        return self.text[start : self.at - 1]

    def _operation(self, inner: str) -> list[str]:
        """Those with which scripts pick from a list or build one."""
        found = re.fullmatch(rf"({NAME})(?:\[([0-9]{{1,3}})\]|:\+(.*)|([#%])\4?([\w,.:/ -]+))", inner)
        values = self.lookup(found[1]) if found else None
        value = " ".join(values or [])
        if found and found[3] is not None:
            is_open = values is None or re.fullmatch(r"\0\{\w+(:-)?\}", value)
            if is_open:
                self.note(f"{found[1]} is taken to be unset where the script asks whether it is set")
            return [self._expanded(found[3]) if value and not is_open else ""]
        if found and values is not None and LIVE not in value:
            if found[2]:
                return values[int(found[2]) :][:1]
            return [value.removeprefix(found[5]) if found[4] == "#" else value.removesuffix(found[5])]
        self.note("a ${...} with an operator is not worked out; export a value for what stands in its place")
        self.depends_on(f"${inner}")
        return [live(f"VALUE_{self.line}")]

    def depends_on(self, source: str) -> None:
        """Is told of each value that cannot be worked out."""

    def _output_of(self, source: str) -> str:
        if source.strip() == "pwd" or re.search(r"dirname .*(\$0|BASH_SOURCE)", source):
            return "."
        if program := re.match(r"\s*(?:which|command -v|type -[pP]) +([\w-]+-server)\b", source):
            return program[1]
        if count := re.fullmatch(r"seq (?:([0-9]{1,5}) )?([0-9]{1,5})", source):
            return " ".join(map(str, range(int(count[1] or 1), int(count[2]) + 1)[:100]))
        if source.startswith("("):
            known = re.sub(
                rf"\$?\{{?({NAME})\}}?|\s", lambda name: "".join(self.lookup(name[1]) or name[1] or ""), source
            )
            if re.fullmatch(rf"\({_SUM}\)", known):
                return str(sum(math.prod(map(int, term.split("*"))) for term in re.findall(r"-?[0-9*]+", known)))
        self.depends_on(f"${source}" if source.startswith("(") else source)
        return self.unknown_value(source)

    def _expanded(self, text: str) -> str:
        with self.reading('"{}"'.format(text.replace('"', "")), self.line):
            self._piece()
            return self.word or ""

    def _value(self, name: str, default: str | None) -> list[str]:
        values = self.lookup(name)
        if name.isdigit() and name != "0" and self.arguments is not None:
            values = self.arguments[int(name) - 1 :][:1] or [""]
        if values is not None and (any(values) or default is None):
            return values
        if name in ("HOME", "PWD"):
            starts_a_path = re.fullmatch(rf"({NAME}=)?", self.word or "")
            return ["." if name == "PWD" else "~" if starts_a_path else live(name)]
        if default is None:
            return [live(f"ARGUMENT_{name}" if name.isdigit() else name)]
        default = self._expanded(default)
        return [default if values is not None or name.isdigit() else live_or_default(name, default)]

    def interpret(self, words: list[str]) -> Iterator[Statement]:
        own = {}
        while words and (assignment := ASSIGNMENT.fullmatch(words[0])):
            own[assignment[1]] = self._assigned(assignment)
            words.pop(0)
        if not words:
            for name, value in own.items():
                self.assign(name, [value], export=self._exports_all)
        elif words[0] in _EXPORTS:
            for word in words[1:]:
                if assignment := ASSIGNMENT.fullmatch(word):
                    self.assign(assignment[1], [self._assigned(assignment)])
                if words[0] == "export" or "-x" in words:
                    self.exported.add(word.partition("=")[0].rstrip("+"))
        elif words[0] == "unset":
            self.variables = {name: values for name, values in self.variables.items() if name not in words}
        elif words[0] in ("cd", "pushd"):
            self.folder = under(self.folder, words[-1] if words[1:] else "~")
        elif words[0] == "set" and (switch := re.search(r" ([-+])(?:[a-z]*a|o allexport)", " ".join(words))):
            self._exports_all = switch[1] == "-"
        elif words[:2] == ["set", "--"]:
            self.arguments = words[2:]
        elif words[0] == "shift":
            self.arguments = (
                self.arguments and self.arguments[int(words[-1]) if re.fullmatch("[0-9]", words[-1]) else 1 :]
            )
        else:
            yield from self.run(words, {name: text.replace(live(name), live(name, "")) for name, text in own.items()})

    def run(self, words: list[str], own: dict[str, str]) -> Iterator[Statement]:
        yield self.command(words, own)

    def _assigned(self, assignment: re.Match[str]) -> str:
        name, adds, value = assignment.groups()
        return " ".join(self.lookup(name) or []) + value if adds else value
