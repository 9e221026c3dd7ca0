import codecs
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from farfield._utils.files import decode_text
from farfield.errors import InputError

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WORDS = [
    "été",
    "Größe",
    "cat/1.png 3",
    "path,label",
    "ñ",
    "€5",
    "œuf",
    "ÿ",
    "猫",
    "кот",
    "\r\n",
    "\r",
    "Ã",
    "\x1a",
]


def as_release_0_1_0_read(data):
    encodings = [name for mark, name in MARKS.items() if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return re.sub("\r\r?\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    return None


texts = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=6).map("".join)
saved = st.builds(lambda text, encoding: text.encode(encoding, "ignore"), texts, st.sampled_from(ENCODINGS))


@settings(max_examples=600)
@given(saved | st.binary(max_size=8))
@example("é".encode("cp1252"))
@example("naïveaGrößeÄÖÜ".encode())
@example("a".encode("utf-16-be"))
@example("ÿ©path,labelÃ".encode("utf-16-le"))
def test_every_file_that_the_release_read_reads_the_same(data):
    expected = as_release_0_1_0_read(data)
    if expected is not None:
        assert decode_text(data, "it") == expected


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\r", b"abc\x81", codecs.BOM_UTF16_LE + b"a"])
def test_what_is_not_text_is_refused(data):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode_text(data, "it")
