"""What the plots that the kernel draws have in common."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tracelab.display.text.encoding import visible

INK = "#222"
CHARACTER = 6.7  # Its width in pixels.


def canvas() -> Element:
    """It has its own background, since a notebook shows it as an image in either theme."""
    root = Element("svg", xmlns="http://www.w3.org/2000/svg")
    root.attrib |= {"font-family": "monospace", "font-size": "11", "fill": INK}
    add(root, "rect", width="100%", height="100%", fill="white")
    return root


def add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    element = ElementTree.SubElement(parent, tag)
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), f"{value:g}" if type(value) is float else str(value))
    element.text = text
    return element


def finished(root: Element, width: float, height: float) -> str:
    root.attrib |= {"width": f"{width:g}", "height": f"{height:g}"}
    return ElementTree.tostring(root, "unicode")


def clipped(text: str, most: int) -> str:
    """XML cannot hold control characters, and a token may well be one."""
    text = visible(text)
    return text if len(text) <= most else f"…{text[1 - most :]}"
