# ruff: noqa: RUF001 (the texts mix scripts on purpose)
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_rig.checks.common.degenerate import degeneration

INTRO = "The harbour lies east of the old town, and most of its boats leave before dawn. "
OUTRO = " That is all there is to say about it."
FRUIT = ["apple", "pear", "plum", "fig", "lime", "date", "kiwi", "peach", "mango", "melon", "cherry", "grape"]


def lines(template, count):
    return "".join(template.format(n=n, square=n * n, fruit=FRUIT[n * n % 11]) + "\n" for n in range(1, count + 1))


BROKEN = {
    "one letter": ("G" * 16, "'G' repeated 16"),
    "one sign": ("/" * 32, "'/' repeated 32"),
    "one digit": (" " + "3" * 20, "'3' repeated 20"),
    "only blank lines": ("\n" * 16, "'\\n' repeated 16"),
    "a good start": (INTRO + "!" * 40, "'!' repeated 40"),
    "an endless rule": (INTRO + "-" * 400, "'-' repeated 400"),
    "endless blank lines": (INTRO + "\n" * 400, "repeated 400"),
    "a word": (" the" * 16, "16 turns"),
    "a word, cut short": (INTRO + "harbour " * 20 + "har", "20 turns"),
    "a word, then recovery": (INTRO + "very " * 80 + OUTRO, "80 turns"),
    "a syllable": (INTRO + "The" * 30, "30 turns"),
    "a number": ("1, " * 50, "50 turns"),
    "a sentence": (INTRO + "Wait, let me check that again. " * 12, "let me check"),
    "a sentence with its own repeats": ("so it is and so it is and so it is not. " * 10, "turns"),
    "a paragraph": ((INTRO + OUTRO + " Or is there (I wonder) more; who knows?\n\n") * 6, "turns"),
    "Chinese": ("好的。" + "我需要再想一想这个问题。" * 12, "再想一想"),
    "Russian": ("Мне нужно подумать ещё. " * 20, "подумать"),
    "rising numbers": (INTRO + lines("Step {n}: check the result once more.", 20), "rising numbers"),
    "rising years": ("".join(f"In {year} he moved to Paris. " for year in range(1990, 2010)), "rising numbers"),
    "an endless table": (INTRO + "\n" + "| yes | no |\n" * 300, "turns"),
    "endless code": ("```python\n" + "import os\n" * 600, "import os"),
    "replacement characters": (INTRO + "a\ufffd\ufffd b\ufffd \ufffdc\ufffd\ufffd" + OUTRO, "replacement"),
    "control characters": ("ab\x01\x02 c\x00d\x07\x10 e\x03", "control"),
    "stutter": ("\n" * 6 + " pier,,,,,\n\n the" + "\n" * 9 + "of,\n,,,,,,, A" + "\n" * 5, "blank lines"),
    "soup of scripts": ("tabletров 结果ing ของdata вод学 مرحLoad stone값 ציםport", "token soup"),
    "soup of words": (
        "gravelPort mildly Senate onions fracture lobbying Denmark velvetSquare thermal bishops inject quarrel "
        "Orchard mammals driftwood getTimer pension glacier Tuesday rinsing outlaw cobalt Meadows tariff sleeves",
        "token soup",
    ),
}

SOUND = {
    "nothing": "",
    "a blank line": "\n\n",
    "a short reply that repeats itself": "The dog ran to the park. " * 9,
    "emphasis": "No, no, no, no, no! Nooooooooooooooooooooo! Hahahahahahahaha!",
    "a refrain": "".join(f"I bought a {fruit} today.\n" + "Row the boat ashore, my friend.\n" * 4 for fruit in FRUIT),
    "a rule": "Title\n" + "=" * 120,
    "leaders": "".join(f"{fruit} {'.' * 70} {n}\n" for n, fruit in enumerate(FRUIT)),
    "a Markdown table": "| a " * 20 + "|\n" + "|:---:" * 20 + "|\n" + ("| yes " * 20 + "|\n") * 12,
    "a table cut short": "| Name | Note |\n|" + "-" * 30 + "|" + "-" * 150,
    "a table of like rows": lines("| {n} | not tested yet | none |", 60),
    "an ASCII box": "+" + "-" * 78 + "+\n" + ("|" + " " * 78 + "|\n") * 25 + "+" + "-" * 78 + "+",
    "a drawn box": "┌" + "─" * 60 + "┐\n" + ("│" + " " * 60 + "│\n") * 20,
    "empty cells": "name,a,b,c,d,e,f\n" + lines("{fruit},,,,,,", 30),
    "a matrix": "The board:\n" + "0 0 0 0 0 0 0 0\n" * 8,
    "like lines of code": lines("    assert parse(row[{n}]) == {n}", 80),
    "fenced code": "```asm\n" + "nop\n" * 64,
    "a zeroed array": "uint8_t page[1024] = {" + "0x00, " * 1024 + "};",
    "test vectors": f"key = {'0' * 128}\niv = {'ab' * 32}\nblob = {'A' * 88}\nmask = {'f' * 64}",
    "deep indentation": "".join(" " * 4 * depth + "if ready:\n" for depth in range(8)) + " " * 32,
    "closing brackets": "(f " * 10 + "x" + ")" * 40,
    "DNA": "The repeat is " + "CAG" * 36,
    "a numbered list": lines("{n}. Buy one ripe {fruit} at the market.", 10),
    "a list of short items": lines("Chapter {n}", 30),
    "counting": ", ".join(map(str, range(1, 2000))),
    "arithmetic": lines("The square of {n} is {square}.", 40),
    "a search that ends": lines("Is it divisible by {n}? No, it is not.", 30) + "So it is prime.",
    "a countdown": "".join(f"{n} bottles of beer on the wall.\n" for n in range(99, 0, -1)),
    "Japanese": "新しいGPUでllamaを動かすと、CPUよりずっと速くなります。メモリはVRAMに載せてください。",
    "Korean": "GPU를 사용하면 CPU보다 빠릅니다. API는 JSON을 반환하고 HTTP로 통신합니다.",
    "Thai": "วันนี้อากาศดีมาก ฉันใช้iPhoneถ่ายรูปแล้วส่งทางLineให้เพื่อนดูบนFacebookด้วย",
    "many languages": "Hello, Привет, 你好, مرحبا, שלום, สวัสดี, नमस्ते, 안녕하세요, こんにちは, Γειά",
    "a Chinese lesson": "英语说hello而俄语说привет而阿拉伯语说مرحبا而泰语说ขอบ而已",
    "emoji": "Well done! " + "🎉" * 20 + " 👨‍👩‍👧‍👦 " + "⭐️" * 10,
    "a cut character": "The price is 5 \ufffd\ufffd",
    "terminal colours": "".join(f"\x1b[32m{fruit}\x1b[0m\r\n" for fruit in FRUIT),
}


@pytest.mark.parametrize(("text", "description"), BROKEN.values(), ids=BROKEN)
def test_broken_output_is_described(text, description):
    found = degeneration(text).description
    assert description in found
    assert found.isprintable()
    assert len(found) < 300


@pytest.mark.parametrize("text", SOUND.values(), ids=SOUND)
def test_sound_output_passes(text):
    assert degeneration(text) is None


def test_a_loop_is_found_after_a_long_sound_reply():
    reply = "\n\n".join(text for name, text in SOUND.items() if name not in ("fenced code", "a blank line"))
    assert degeneration(reply) is None
    assert "let me think" in degeneration(reply + "\nHmm, let me think about it. " * 12).description


def calls(text):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    previous = sys.getprofile()
    sys.setprofile(tally)
    try:
        assert degeneration(text) is None
    finally:
        sys.setprofile(previous)
    return count


@pytest.mark.parametrize("template", ["The square of {n} is {square}.", "go go go go go go go go go {fruit} {square}"])
def test_the_work_grows_in_step_with_the_text(template):
    assert calls(lines(template, 800)) < 9 * calls(lines(template, 100))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text(max_size=6) | st.text("a1 \n|`", max_size=6), st.integers(1, 60)), max_size=5))
def test_any_text_gives_one_printable_line_or_nothing(parts):
    found = degeneration("".join(part * times for part, times in parts))
    assert found is None or found.description.isprintable()
