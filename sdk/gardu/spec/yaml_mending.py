"""Undoes what pasting and editors do to a YAML file's layout. Its values stay as typed."""

import re

# A line's indentation, its dashes and its key.
_LAYOUT = re.compile(r"""[ \t\xa0]*(?:-[ \xa0]+)*(?P<key>(["']?)[\w.-]+\2:[ \xa0]+)?""")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')"""
# The rest of the line, and of any quoted value that starts on it.
_REST = re.compile(rf"{_QUOTED}?(?:[\[{{,:] *+{_QUOTED}|[^\n])*+\n?", re.DOTALL)
_BLOCK_HEADER = re.compile(r"(?:[&!]\S+ +)*[|>][+\-1-9]{0,2}[ \t]*(?:#.*)?\n")
_LINE = re.compile(r"(?P<indent>[ \t\xa0]*)(?P<text>.*)\n?")


def mended(text: str) -> str:
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)
    if re.match(r"(?:\s|//.*\n)*+[{\[]", text):
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    # Beside spaces, a tab has no one width.
    tab = "\t" if re.search(r"(?m)^ +[^\s#]", text) else "  "
    pieces, position = [], 0
    while position < len(text):
        layout = _match(_LAYOUT, text, position)
        rest = _match(_REST, text, layout.end())
        pieces += [_spaced(layout[0], tab), rest[0]]
        position = rest.end()
        if _BLOCK_HEADER.fullmatch(rest[0]):
            parent = layout[0].removesuffix(layout["key"]) if layout["key"] else layout[0]
            parent_width = len(parent) if layout["key"] else parent.rfind("-")
            lines, position = _block(text, position, max(parent_width, 0), tab)
            pieces += lines
    return "".join(pieces)


def _block(text: str, position: int, parent_width: int, tab: str) -> tuple[list[str], int]:
    """The lines of a `|` or `>` value, with only its own indentation mended, and where it ends."""
    lines, width = [], 0
    while position < len(text):
        line = _match(_LINE, text, position)
        if line["text"] and len(line["indent"]) <= parent_width:
            break
        if line["text"] and not width:
            spaces = len(line["indent"]) - len(line["indent"].lstrip(" "))
            width = spaces if spaces > parent_width else len(line["indent"])
        own = min(width, len(line["indent"]))
        lines.append(_spaced(line[0][:own], tab) + line[0][own:])
        position = line.end()
    return lines, position


def _spaced(layout: str, tab: str) -> str:
    return layout.replace("\xa0", " ").replace("\t", tab)


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    found = pattern.match(text, position)
    if found is None:
        raise AssertionError("each of these patterns also matches no text")
    return found
