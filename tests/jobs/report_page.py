"""Reads a run's report.html, and checks what must hold for every one."""

import base64
import re
from html.parser import HTMLParser

# Users' text that became markup would add another element or attribute, or upset the nesting.
ELEMENTS = "html head title style body header section h1 h2 p b small code bdi span div ul li dl dt dd table thead tr"
ELEMENTS += " th td figure figcaption svg g line text path circle"
EMPTY_ELEMENTS = ("meta", "img")
ATTRIBUTES = "lang charset http-equiv content name class style title role aria-label alt src"
ATTRIBUTES += " viewbox preserveaspectratio x y dy x1 x2 y1 y2 cx cy r d"


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def __getitem__(self, attribute):
        return self.attributes[attribute]

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, tag, kind=None):
        """The elements within this one that have this tag, and this class if one is given."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                found += [child] if child.tag == tag and kind in (None, child.attributes.get("class")) else []
                found += child.all(tag, kind)
        return found

    @property
    def rows(self):
        return [[cell.text for cell in row.all("td")] for row in self.all("tr") if row.all("td")]

    @property
    def terms(self):
        return {term.text: value.text for term, value in zip(self.all("dt"), self.all("dd"), strict=True)}


class Parser(HTMLParser):
    def __init__(self, root):
        super().__init__()
        self.open = [root]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, attrs)
        assert tag in (*ELEMENTS.split(), *EMPTY_ELEMENTS)
        assert set(element.attributes) <= set(ATTRIBUTES.split())
        self.open[-1].children.append(element)
        if tag not in EMPTY_ELEMENTS:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


class Page(Element):
    def __init__(self, path):
        super().__init__("", {})
        source = path.read_text(encoding="utf-8")
        assert not re.search("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", source)
        parser = Parser(self)
        parser.feed(source)
        assert parser.open == [self]
        assert self.all("meta")[1]["content"].startswith("default-src 'none'; img-src data:; style-src")
        self.pictures = [
            base64.b64decode(picture["src"].removeprefix("data:image/png;base64,"), validate=True)
            for picture in self.all("img")
        ]
        self.sections = {section.all("h2")[0].text: section for section in self.all("section")}
