"""Showing tokens in a terminal, each on a colour of its own."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from rich.console import Console
from rich.text import Text

from aios_ray.console import printable

_COLOURS = ("red", "green", "blue", "yellow", "magenta")


def visualize_token(tokens: Iterable[int], tokenizer: Any) -> None:
    """Print the tokens so that their boundaries show."""
    visualize_token_role(tokens, count(), tokenizer)


def visualize_token_role(tokens: Iterable[int], masks: Iterable[int], tokenizer: Any) -> None:
    """Print the tokens, with one colour for each value of `masks`."""
    text = Text()
    for token, mask in zip(tokens, masks, strict=False):
        text.append(printable(tokenizer.decode([int(token)])), f"on {_COLOURS[int(mask) % len(_COLOURS)]}")
    Console().print(text, soft_wrap=True)
