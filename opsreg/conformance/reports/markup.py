"""HTML, SVG and XML as a tree, so that every name stays text."""

import re
from importlib import resources
from xml.etree.ElementTree import Element, tostring

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With escapes for what XML cannot hold, and for what a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    element = Element(name, {key.rstrip("_"): printable(str(x)) for key, x in attributes.items()})
    element.text = "".join(printable(child) for child in children if isinstance(child, str))
    element.extend(child for child in children if not isinstance(child, str))
    return element


def page(title: str, verdict: str, passed: bool, *parts: Element) -> str:
    """One self-contained HTML file, with the verdict at its top."""
    banner = tag("p", verdict, class_="verdict passed" if passed else "verdict failed")
    body = tostring(tag("main", banner, *parts), "unicode", method="html")
    frame = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return frame.replace("TITLE", title).replace("<main></main>", body)
