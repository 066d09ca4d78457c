import pickle
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.tags import format_tag, parse_tag, spell_tag

ALIASES = """
    x=a nc=ab cn=ba nwc=acb nhwc=acdb chwn=bcda ndhwc=acdeb nChw16c=aBcd16b NChw16n16c=ABcd16a16b
    io=ba wio=cba hwio=cdba ihwo=bcda dhwio=cdeba IOhw16o16i=BAcd16a16b Ohwi16o=Acdb16a
    OIhw4i16o4i=ABcd4b16a4b goiw=abcd hwigo=decab giohw=acbde goidhw=abcdef Goihw16g=Abcde16a
    gOIhw16i16o=aBCde16c16b ntc=bac ldnc=abcd nt=ba ldigo=abcde ldgoi=abdec ldgo=abcd
"""


@pytest.mark.parametrize("pair", ALIASES.split())
def test_aliases_translate(pair):
    alias, letters = pair.split("=")
    assert spell_tag(*parse_tag(alias)) == letters
    assert {getattr(format_tag, alias)} == {format_tag(letters)}


def test_every_listed_tag_exists_and_pickles():
    names = [name for name in dir(format_tag) if not name.startswith("_") and name != "name"]
    assert {"any", "nChw16c"} <= set(names)
    for name in names:
        tag = pickle.loads(pickle.dumps(getattr(format_tag, name)))
        assert repr(tag) == f"format_tag.{name}"


@pytest.mark.parametrize(
    "text",
    ["", "nchq", "aab", "abd", "aB", "ab8b", "aB0b", "aB8c", "aB8", "ab\n", "A" + "9" * 5000],
)
def test_malformed_tags_are_named(text):
    with pytest.raises(InvalidArgumentsError, match="unknown format tag") as refusal:
        format_tag(text)
    assert repr(text) in refusal.value.message
    assert not hasattr(format_tag, text)


@given(st.text("abcABCnN0128", max_size=6))
def test_any_text_is_refused_or_round_trips(text):
    with suppress(InvalidArgumentsError):
        parsed = parse_tag(text)
        assert parse_tag(spell_tag(*parsed)) == parsed
