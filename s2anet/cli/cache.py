"""`s2anet cache`: show or clear the cache directory."""

from argparse import ArgumentParser, Namespace

from rich.filesize import decimal

from s2anet.errors import UserError
from s2anet.utils.cache import get_cache_root, list_cached_files, remove_cached_files
from s2anet.utils.console import format_count, print_message

HELP = "Show the size of the cached tiles, weights and CUDA kernels, or clear them."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet cache` to `parser`."""
    parser.add_argument(
        "--clear",
        nargs="*",
        metavar="SECTION",
        help="delete these sections, or all; a running job would lose its tiles",
    )


def run(args: Namespace) -> None:
    """Print the size of each cache section, and delete those in `args.clear`."""
    root, sections = get_cache_root(), list_cached_files()
    if unknown := [name for name in args.clear or () if name not in sections]:
        available = ", ".join(sections) or "nothing"
        raise UserError(f"--clear: no section {unknown[0]} in {root}, which contains {available}")
    sizes = {name: sum(file.lstat().st_size for file in files) for name, files in sections.items()}
    print_message(f"{root}: {decimal(sum(sizes.values()))}", "bold")
    for name, files in sections.items():
        print_message(f"  {name:<10}{decimal(sizes[name])} in {format_count(len(files), 'file')}")
    if args.clear is not None:
        selected = dict.fromkeys(args.clear or sections)
        remove_cached_files(file for name in selected for file in sections[name])
        print_message(f"Freed {decimal(sum(sizes[name] for name in selected))}.")
    elif sections:
        print_message("s2anet cache --clear [SECTION...] deletes them. Do that only between runs.")
