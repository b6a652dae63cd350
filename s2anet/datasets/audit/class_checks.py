"""Detects misspelled and placeholder class names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from s2anet.structures.issues import DatasetIssue
from s2anet.utils.console import format_count, format_name_list

WORD_PATTERN = re.compile(r"[^\s_.,-]+")
PLACEHOLDER_PATTERN = re.compile(
    r"do(n'?t|not)care|ignored?(region|area)?s?|unknown|undefined|unlabell?ed|background"
    r"|none|null|nan|void|\W*"
)
MIN_TYPO_WORD_LENGTH = 4  # shorter words, such as "car" and "cat", are treated as distinct


def check_class_names(counts: Counter[str]) -> list[DatasetIssue]:
    """Return warnings about similar and placeholder names, given the object `counts` by class."""

    def format_classes(names: Iterable[str]) -> str:
        ordered = sorted(names, key=lambda name: (-counts[name], name))
        return format_name_list(f"{n!r} ({format_count(counts[n], 'object')})" for n in ordered)

    issues = []
    for group in group_similar_names(counts):
        detail = (
            f"{format_classes(group)} are trained as separate classes; if they are one class, "
            "give them one name"
        )
        issues.append(DatasetIssue("similar classes", detail, None))
    for name in counts:
        if PLACEHOLDER_PATTERN.fullmatch("".join(_split_words(name))):
            detail = (
                f"{format_classes([name])} is trained and scored like any class; to exclude it, "
                "list the other classes in --classes"
            )
            issues.append(DatasetIssue("placeholder class", detail, None))
    return issues


def group_similar_names(names: Collection[str]) -> list[list[str]]:
    """Group the `names` that differ only by punctuation, one typo or trailing words."""
    normalized = {"".join(_split_words(name)) for name in names}
    names_by_key = defaultdict(set)
    for name in names:
        words = _split_words(name)
        prefixes = {"".join(words[:end]) for end in range(1, len(words) + 1)}
        for key in (prefixes & normalized) | _generate_deletions(words):
            names_by_key[key].add(name)
    groups = {frozenset(group) for group in names_by_key.values() if len(group) > 1}
    return sorted(sorted(group) for group in groups if not any(group < other for other in groups))


def _split_words(name: str) -> list[str]:
    return WORD_PATTERN.findall(name.casefold())


def _generate_deletions(words: list[str]) -> set[str]:
    """Return each concatenation of `words` with one letter deleted.

    Names that differ by one typo share a deletion. Codes, as in "A330" and "type b", are skipped.
    """
    return {
        "".join([*words[:index], word[:offset], word[offset + 1 :], *words[index + 1 :]])
        for index, word in enumerate(words)
        if word.isascii() and word.isalpha() and len(word) >= MIN_TYPO_WORD_LENGTH
        for offset in range(len(word))
    }
