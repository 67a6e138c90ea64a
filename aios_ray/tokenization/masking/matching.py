"""Comparing pieces of template text by whole words, with any number equal to any other."""

import re

_WORD = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|\w+|.", re.DOTALL)
_DIGITS = re.compile(r"\d+")


def split_words(text: str) -> list[str]:
    """Split `text` into words. A tag such as `<think>` is one word, and so is any other single character."""
    return _WORD.findall(text)


def common_prefix(text: str, other: str) -> str:
    """Return the start of `text` that `other` has too, in whole words, and with any number for any other.

    So `<think>` and `</think>` share nothing, and the headers of turn 2 and turn 10 share everything.
    """
    end = 0
    for ours, theirs in zip(_WORD.finditer(text), _WORD.finditer(other), strict=False):
        if ours[0] != theirs[0] and _DIGITS.sub("0", ours[0]) != _DIGITS.sub("0", theirs[0]):
            break
        end = ours.end()
    return text[:end]


def common_suffix(text: str, other: str) -> str:
    """Return the end of `text` that `other` has too, compared as in `common_prefix`."""
    length = 0
    for ours, theirs in zip(reversed(split_words(text)), reversed(split_words(other)), strict=False):
        if _DIGITS.sub("0", ours) != _DIGITS.sub("0", theirs):
            break
        length += len(ours)
    return text[len(text) - length :]


def pattern_of(text: str) -> re.Pattern[str]:
    """Return a pattern that finds `text`, with any number in place of each of its own."""
    return re.compile(r"\d+".join(map(re.escape, _DIGITS.split(text))))
