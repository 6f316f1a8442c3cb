"""cmd.exe's batch files, and PowerShell. In both a backslash is plain text, and names ignore case."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_rig.tools.importers.script import SPACE, Script, in_a_branch, in_a_loop
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import NAME, PLACEHOLDER, live, under

_CHANGE_FOLDER = ("cd", "chdir", "pushd", "set-location", "push-location")
_LOOP = re.compile(r"(?i)(?:^|\|)[\s@]*(?:for|foreach|foreach-object)\b")
_BRANCH = re.compile(r"(?i)[\s@)}]*(?:if|else|elseif|switch|goto)\b")


def split_as_windows(line: str) -> list[str]:
    """As a Windows program splits its command line."""
    words = re.findall(r'(?:\\"|"(?:\\"|[^"])*"?|[^\s"])+', line)
    return [re.sub(r'\\"|(?<=.)""(?=.)|"', lambda quote: '"' * (quote[0] != '"'), word) for word in words]


class _Windows(Script):
    brackets = "()"

    def __init__(self, text: str, outer: Statement) -> None:
        super().__init__(text, outer)
        self._loops: dict[int, int] = {}
        self._branches: dict[int, int] = {}
        blocks: list[tuple[dict[int, int], int, int]] = []
        depth = 0
        for number, line in enumerate(text.split("\n"), self.line):
            blocks += [(self._loops, number, depth)] if _LOOP.search(line) else []
            blocks += [(self._branches, number, -1 if "goto" in line.lower() else depth)] if _BRANCH.match(line) else []
            for lines, start, _ in blocks[-20:]:
                lines[number] = start
            depth += line.count(self.brackets[0]) - line.count(self.brackets[1])
            blocks = [block for block in blocks[-20:] if block[2] < depth]

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        """Blocks are not followed, so a value that one replaces before any use may be the one that counts."""
        if self.start in self._branches and name in self.unused and self.variables.get(name) != values:
            self.doubt = in_a_branch(name, self._branches[self.start])
        super().assign(name, values, export=export)

    def spelt(self, name: str) -> str:
        return next((known for known in self.variables if known.lower() == name.lower()), name)

    def interpret(self, words: list[str]) -> Iterator[Statement]:
        if self.start in self._loops:
            self.doubt = in_a_loop(self._loops[self.start])
        if words[0].lower() in _CHANGE_FOLDER:
            path = " ".join(word for word in words[1:] if word.lower() not in ("/d", "-path"))
            self.folder = under(self.folder, path)
        else:
            yield self.command(words)


class Batch(_Windows):
    def begin(self) -> None:
        self.take(r"[A-Za-z]:\\[^>\n\"]*>(?= ?[^\s&]) ?(?=.*(?:server|set |cd ))|@")
        if self.take(r"(?i)(?:rem\b|:|echo off|setlocal|endlocal).*"):
            return
        self.take(r"(?i)if .*? (?=set )")
        if found := self.take(rf'(?i)set +(?:"({NAME})=(.*)"|({NAME})=((?:\^\n|\^.|"[^"\n]*"|[^&\n])*))'):
            name = self.spelt(found[1] or found[3])
            value = found[2] if found[1] else re.sub(r"\^\n|\^(.)", r"\1", found[4]).strip()
            if value:
                self.assign(name, [self._expanded(value)], export=True)
            else:
                self.variables.pop(name, None)

    def _expanded(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            if match[0] == "%*":
                self.note("the script's own arguments are not known; add them to `args`")
            if not (name := match[1] or match[2]):
                return {"%%": "%", "%*": "", "%~dp0": ".\\"}.get(match[0].lower(), live(f"ARGUMENT_{match[0][-1]}"))
            known = self.lookup(self.spelt(name))
            return self.spend(known[0]) if known else live(name) if match[1] else match[0]

        return re.sub(rf"%({NAME})%|!({NAME})!|%%|%\*|%~dp0|%~?[1-9]", value, text, flags=re.I)

    def step(self) -> bool:
        """A whole command at once, since cmd.exe fills variables in before it looks for words."""
        line = ""
        while piece := self.take(rf'\^{SPACE}*\n(?:More\? )?|\^(.)|{PLACEHOLDER}'
                                 r'|(?:(?<=\s)[12])?(>>?&?|<) *(?:"[^"\n]*"|[^\s&|]*)'
                                 r'|"(?:\\"|[^"\n])*"|[^&|\n]'):  # fmt: skip
            if piece[2]:
                self.redirection()
            elif piece[0] == '"' and not line.endswith("\\"):
                raise self.refuse('a " is never closed')
            else:
                line += piece[1] or ("" if piece[0].startswith("^") else piece[0])
        self.take(r"[&|]+|\n")
        if re.search("(^|\\s)[\u201c]", line):
            self.note("curly quotes were read as straight ones")
            line = re.sub("[\u201c\u201d]", '"', line)
        self.words += split_as_windows(self._expanded(line))
        return True


class PowerShell(_Windows):
    brackets = "{}"

    def __init__(self, text: str, outer: Statement) -> None:
        super().__init__(text, outer)
        self._target: re.Match[str] | None = None
        self._depth = 0

    def begin(self) -> None:
        self.take(r"PS(?: [^>\n]*)?> *")
        self.take(r"(?i)(?:\} *)?(?:(?:if|elseif) *\(.*?\)|else) *\{ *")
        self._target = self.take(rf"(?i)\$(env:)?({NAME}) *(\+?)= *")
        if self._target:
            self.words.append("=")
        else:
            self.take(r"[&.] +")

    def step(self) -> bool:
        if self.take(rf"`{SPACE}*\n(?:>> )?|{SPACE}+|<#(?s:.*?)#>") or (self._depth and self.take(r"[,\n]")):
            self.end_word()
        elif self.take(r"\n|;|&&?|\|\|?|(?<=\s)\}"):
            return True
        elif self.word is None and self._between_words():
            pass
        elif self._depth and self.take(r"\)"):
            self._depth -= 1
        elif plain := self.take(r"'((?:[^']|'')*)'"):
            # Windows PowerShell hands quotes on unescaped, so people write \" for the program to see a quote.
            self.add(plain[1].replace("''", "'").replace('\\"', '"'))
            self._after_string()
        elif self.take('"'):
            self._quoted()
            self._after_string()
        elif (values := self._variable()) is not None:
            self.add_each(values)
        elif self.take("'"):
            raise self.refuse("a ' is never closed")
        elif not self.curly_quote() and (rest := self.take(r"`(.)|.")):
            self.add(rest[1] or rest[0])
        return False

    def _between_words(self) -> bool:
        if self.take(r"@\("):
            self._depth += 1
        elif self.take(r"""[1-6*]?>>?&? *(?:"[^"\n]*"|'[^'\n]*'|[^\s;|]*)"""):
            self.redirection()
        elif splat := self.take(rf"@({NAME})"):
            self.words += map(self.spend, self.lookup(self.spelt(splat[1])) or [live(splat[1])])
        elif verbatim := self.take(r"--% (.*)"):
            self.words += split_as_windows(verbatim[1])
        elif inner := self.take(r"\((.*?)\)"):
            self.add(self.unknown_value(inner[1]))
        else:
            return bool(self.take(r"#.*"))
        return True

    def _after_string(self) -> None:
        if self.take(r",(?:\s+|(?=['\"$]))"):
            self.end_word()

    def _quoted(self) -> None:
        self.add("")
        while not self.take(r'"(?!")'):
            if (values := self._variable()) is not None:
                self.add(" ".join(values))
            elif self.take(r'\\?(?:`"|"")'):
                self.add('"')
            elif plain := self.take(r"(?s)`(.)|."):
                self.add({"n": "\n", "t": "\t"}.get(plain[1], plain[1]) or plain[0])
            else:
                raise self.refuse('a " is never closed')

    def _variable(self) -> list[str] | None:
        if inner := self.take(r"\$\((?!\$)(.*?)\)"):
            return [self.unknown_value(inner[1])]
        found = self.take(rf"(?i)\$(?:(?:env:)?({NAME})|\{{(?:env:)?({NAME})\}}|\(\$(?:env:)?({NAME})\))")
        if not found:
            return None
        name = found[1] or found[2] or found[3]
        known = self.lookup(self.spelt(name))
        return known if known is not None else ["." if name.lower() in ("psscriptroot", "pwd") else live(name)]

    def interpret(self, words: list[str]) -> Iterator[Statement]:
        if self._depth:
            raise self.refuse("a ( is never closed")
        if not self._target:
            yield from super().interpret(words)
            return
        is_environment, name, adds = self._target.groups()
        name = self.spelt(name)
        values = [*((self.lookup(name) or []) if adds else []), *words[1:]]
        self.assign(name, ["".join(values)] if is_environment else values, export=bool(is_environment))
