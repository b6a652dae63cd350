"""Size-limited reading of users' files as text rows, XML, JSON or YAML."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from s2anet.errors import UserError
from s2anet.structures.issues import InvalidFileError
from s2anet.utils import limits

LINE_END = re.compile(r"\r\n|[\n-\r\x1c-\x1e\x85\u2028\u2029]")  # as for str.splitlines
# A spreadsheet's error value, in any language: #N/A, #REF!, #WERT!, Err:502, ####
ERROR_CELL = re.compile(r"#(\w/\w|NV|[^\s,;#a-z]+[!?]|#{3,})|Err:\d{3}")
# A data row that starts with one, unlike the comments "#N/A means missing", "#TODO!", "#### 2024".
ERROR_ROW = re.compile(
    rf"({ERROR_CELL.pattern})([\s,;]+[-+#.\d][^\s,;]*){{4}}|#(N/A|REF!|VALUE!|NAME\?)([\t,;]|$)"
)
KEY_AND_VALUE = re.compile(r"[\"']?[a-z][a-z _-]*[\"']?:", re.I)  # such as "gsd:0.14"
COLUMN_NAMES = re.compile(r"[\"']?(x1|class)\w*[\"']?[\s,;]+[\"']?[a-z]", re.I)
NUMBER = re.compile(r"(?<![\w.])\.?\d")
XML_DECLARATION = re.compile(r"\A\s*<\?xml\s[^>]*>")
XML_ENCODING = re.compile(rb"\s*<\?xml[^>]{0,80}encoding=[\"'](?!utf)([\w.-]+)", re.I)

Rows = list[tuple[int, str]]  # the line number and text of each data line


class XmlNode(ElementTree.Element):
    """An XML element with the number of the `line` on which it starts."""

    __slots__ = ("line",)
    line: int


def decode_text(
    path: Path, raw: bytes, encoding: str | None = None, flag: str = "--encoding"
) -> str:
    """Decode the bytes of a user's file.

    Args:
        path: the file to name in an error message.
        raw: the file's content.
        encoding: by default UTF-8, or UTF-16 or UTF-32 if the first bytes indicate it.
        flag: the command-line flag that sets `encoding`, to name in an error message.
    """
    try:
        return raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        advice = f"save it as UTF-8, or specify its encoding with {flag}"
        raise InvalidFileError(path, f"not {encoding or 'UTF-8'} text; {advice}", line) from None


def check_encoding(name: str | None) -> None:
    """Raise a `UserError` unless `name` is None or a text encoding that Python knows."""
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(f"unknown text encoding {name!r}; try gbk or cp1252") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read the file `path` as text. See `decode_text` for `encoding`."""
    return decode_text(path, _read_bytes(path), encoding)


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Read the lines of the text file `path`, without line ends or trailing blank lines."""
    lines = LINE_END.split(read_text(path, encoding).rstrip(), maxsplit=limits.LINES)
    if len(lines) > limits.LINES:
        raise _build_limit_error(path, f"{limits.LINES:,} lines")
    if len(longest := max(lines, key=len)) > limits.LINE_LENGTH:
        limit = f"{limits.LINE_LENGTH:,} characters per line"
        raise _build_limit_error(path, limit, lines.index(longest) + 1)
    return lines


def read_rows(path: Path, encoding: str | None = None) -> Rows:
    """Read the numbered lines of the text file `path`, except blank lines, headers and comments."""
    lines = enumerate((line.strip(" \t,;") for line in read_lines(path, encoding)), start=1)
    return [(number, line) for number, line in lines if line.strip() and not _is_header(line)]


def _is_header(line: str) -> bool:
    """Return whether `line` is a header or a comment. A header has fewer than eight numbers."""
    if ERROR_ROW.match(line):
        return False
    if KEY_AND_VALUE.match(line) or COLUMN_NAMES.match(line):
        return len(NUMBER.findall(line)) < 8
    return line.startswith("#")


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Parse the JSON file `path`."""
    text = read_text(path, encoding)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidFileError(path, f"not valid JSON: {error.msg}", error.lineno) from None
    except (RecursionError, ValueError):
        detail = "the JSON is nested too deeply, or has a number with too many digits"
        raise InvalidFileError(path, detail) from None


def read_yaml(path: Path, encoding: str | None = None) -> Any:
    """Parse the YAML file `path`, without expanding merge keys.

    All scalars stay strings, so that a class can be named "no".
    """
    try:
        return yaml.load(read_text(path, encoding), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise InvalidFileError(path, f"not valid YAML: {cause}", mark and mark.line + 1) from None
    except RecursionError:
        raise InvalidFileError(path, "the YAML is nested too deeply") from None


def read_xml(path: Path, encoding: str | None = None) -> XmlNode:
    """Parse the XML file `path` and return its root. `encoding` overrides a declared encoding."""
    raw = _read_bytes(path)
    if raw.count(b"<") > limits.XML_TAGS:
        raise _build_limit_error(path, f"{limits.XML_TAGS:,} tags")
    # expat is given text, because it supports no multi-byte encoding such as GBK, and reports
    # undecodable bytes as a syntax error.
    declared = XML_ENCODING.match(raw)
    text = decode_text(path, raw, encoding or (declared[1].decode() if declared else None))
    # expat rejects a declaration that follows a blank line. Remove it, but keep the line numbers.
    text = XML_DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), text)
    try:
        return _parse_xml(path, text)
    except ElementTree.ParseError as error:
        cause = expat.ErrorString(error.code)
        raise InvalidFileError(path, f"not valid XML: {cause}", error.position[0]) from None
    except DefusedXmlException:
        raise InvalidFileError(path, "XML entities are not allowed") from None


def _parse_xml(path: Path, text: str) -> XmlNode:
    builder: Any = ElementTree.TreeBuilder(element_factory=XmlNode)
    parser: Any = DefusedXMLParser(target=builder)
    expat_parser, depth = parser.parser, 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        node = builder.start(tag.rpartition("}")[2], attributes)  # without its namespace
        node.line = expat_parser.CurrentLineNumber
        if (depth := depth + 1) > limits.XML_DEPTH:
            detail = f"the XML is nested more than {limits.XML_DEPTH} levels deep"
            raise InvalidFileError(path, detail, node.line)

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    # Bypass ElementTree's handlers, which would double the number of Python calls.
    expat_parser.ordered_attributes = False
    expat_parser.StartElementHandler, expat_parser.EndElementHandler = start_element, end_element
    parser.feed(text)
    root = parser.close()
    expat_parser.StartElementHandler = None  # break the reference cycle that keeps the tree alive
    return root


def _read_bytes(path: Path) -> bytes:
    limit = limits.LABEL_BYTES_BY_SUFFIX.get(path.suffix.lower(), limits.LABEL_BYTES)
    try:
        if path.stat().st_size > limit:
            raise _build_limit_error(path, f"{limit // limits.MB:,} MB")
        return path.read_bytes()
    except OSError as error:
        raise InvalidFileError(path, f"cannot read the file: {error.strerror}") from None


def _build_limit_error(path: Path, limit: str, line: int | None = None) -> InvalidFileError:
    detail = f"the file exceeds the limit of {limit}; split it, or move it out of the dataset"
    return InvalidFileError(path, detail, line)
