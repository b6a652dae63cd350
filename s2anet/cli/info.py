"""`s2anet info`: measure model complexity."""

from argparse import ArgumentParser, Namespace

from s2anet.cli.arguments import add_shared_arguments, get_config_overrides, parse_image_side
from s2anet.utils.console import print_message, print_table

HELP = "Count a model's parameters and multiply-adds for each component."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet info` to `parser`."""
    add_shared_arguments(parser, "config", "--data", "--cfg-options")
    parser.add_argument(
        "--size", type=parse_image_side, default=1024, help="input side in pixels; default: 1024"
    )


def run(args: Namespace) -> None:
    """Print the parameter and multiply-add counts of the model in `args.config`."""
    from s2anet.apis.complexity import measure_complexity
    from s2anet.apis.inspection import build_untrained_model

    model = build_untrained_model(args.config, get_config_overrides(args))
    parts = measure_complexity(model, args.size)
    total = "total", sum(p.parameters for p in parts), sum(p.multiply_adds for p in parts)
    rows = ([name, f"{count:,}", f"{macs / 1e9:.3f}"] for name, count, macs in [*parts, total])
    print_table(("part", "parameters", "G multiply-adds"), rows)
    class_count = getattr(getattr(model, "bbox_head", None), "num_classes", None)
    classes = f", with {class_count} classes" if class_count else ""
    print_message(f"\nFor inference on {args.size} x {args.size} pixels{classes}.")
    if unused_names := [part.name for part in parts if not part.multiply_adds]:
        print_message(f"Used only in training and sparse inference: {', '.join(unused_names)}.")
