"""`s2anet models`: list the published weights."""

from argparse import ArgumentParser, Namespace

from s2anet.engine.converters.published import PUBLISHED_WEIGHTS, PublishedWeights
from s2anet.utils.console import print_message, print_table

HELP = "List the published weights whose names can be used as a checkpoint."


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing to `parser`: `s2anet models` takes no arguments."""


def run(args: Namespace) -> None:
    """Print the published weights, with instructions for those that need a manual download."""
    entries = PUBLISHED_WEIGHTS.values()
    rows = [[e.name, e.source, e.license, f"{e.score:.2f}", _describe_download(e)] for e in entries]
    print_table(("name", "source", "license", "mAP", "download"), rows)
    print_message("\nScores are as published for the test split. DOTA is for academic use only.")
    for entry in entries:
        if _describe_download(entry) == "manual":
            print_message(f"\n{entry.name}: download {entry.url}")
            print_message(f"  and save it as {entry.cache_path}")


def _describe_download(entry: PublishedWeights) -> str:
    return "cached" if entry.cache_path.is_file() else "automatic" if entry.sha256 else "manual"
