"""HTML and SVG as a tree, so that every name stays text."""

from xml.etree.ElementTree import Element

from opsreg.conformance.reports.formats import printable


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    element = Element(name, {key.rstrip("_"): printable(str(x)) for key, x in attributes.items()})
    element.text = "".join(printable(child) for child in children if isinstance(child, str))
    element.extend(child for child in children if not isinstance(child, str))
    return element
