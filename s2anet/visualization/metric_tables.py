"""Console tables of metrics.json, and the names and formatters that the HTML report shares."""

from collections.abc import Mapping
from decimal import ROUND_FLOOR, Context
from typing import Any

from s2anet.utils.console import format_name_list, print_message, print_table

Scores = Mapping[str, Any]

# For each key of metrics.json: its display name and its AP method.
AP_NAMES = {
    "AP50_voc07": ("AP50", "VOC07"),
    "AP50_area": ("AP50", "VOC12"),
    "AP75_voc07": ("AP75", "VOC07"),
    "AP75_area": ("AP75", "VOC12"),
    "AP50_95_voc07": ("AP50:95", "VOC07"),
    "AP50_95_area": ("AP50:95", "VOC12"),
}
# The subset that fits in 80 columns.
CONSOLE_AP_KEYS = ("AP50_voc07", "AP50_area", "AP75_voc07", "AP50_95_voc07")
ERROR_KINDS = {
    "loose": ("loose box", "near an object of its class, at IoU 0.1 to 0.5"),
    "wrong_class": ("wrong class", "matches an object of another class"),
    "duplicate": ("duplicate", "matches an object that was already detected"),
    "background": ("background", "matches no ground truth object"),
    "missed": ("missed", "an object that was not detected"),
}
LABEL_ERROR_KINDS = {
    "missing": ("missing label", "the model detects an object where there is no label"),
    "wrong_class": ("wrong class", "the model predicts another class for a labeled object"),
    "turned": ("wrong angle", "the label matches the detection after a rotation"),
}
RATE_NAMES = {
    "threshold": "threshold",
    "f1": "F1",
    "precision": "precision",
    "recall": "recall",
    "missed": "missed",
    "false_alarms": "false positives",
}
HEADING_COLUMNS = {"matched": "matched", "right": "within 30°", "reversed": "reversed"}
BREAKDOWNS = {"by_size": "size in pixels", "by_aspect_ratio": "aspect ratio"}


def describe_protocol(scores: Scores) -> str:
    """Describe the evaluation protocol of `scores` in one line."""
    boxes = "polygon" if scores["task"] == 1 else "horizontal-box"
    difficult = "counted" if scores["count_difficult"] else "ignored"
    criteria = f"{boxes} IoU > 0.5, VOC07, full scenes, difficult objects {difficult}"
    return f"DOTA Task {scores['task']}: {criteria}"


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value`: an int with separators, a float with `digits` decimals, None as "-"."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"


def format_rates(row: Mapping[str, Any]) -> list[str]:
    """Format the `RATE_NAMES` cells of `row`.

    The threshold is rounded down, because rounding up would drop the detection that defines it.
    """
    threshold = Context(prec=4, rounding=ROUND_FLOOR).create_decimal(repr(row["threshold"]))
    cells = {key: format_number(row[key], 3) for key in RATE_NAMES} | {"threshold": str(threshold)}
    return list(cells.values())


def format_bin(row: Mapping[str, Any]) -> str:
    """Format the range of the breakdown bin `row`, as in "16-32" or "256+"."""
    return f"{row['from']:g}+" if row["to"] is None else f"{row['from']:g}-{row['to']:g}"


def print_scores(scores: Scores) -> None:
    """Print `scores`, with the official mAP last so that it stays on the screen."""
    _print_thresholds(scores)
    _print_breakdowns(scores)
    _print_headings(scores)
    _print_aps(scores)
    print_message(f"\nmAP {scores['mAP']:.4f} ({describe_protocol(scores)})", "bold")
    losses = sorted(scores["lost"]["mean"].items(), key=lambda item: -item[1])
    print_message("Lost to: " + ", ".join(f"{ERROR_KINDS[key][0]} {ap:.4f}" for key, ap in losses))
    if names := scores["classes_without_objects"]:
        print_message(f"Not in the mean, as they have no objects to score: {', '.join(names)}")
    for note in scores["notes"]:
        print_message(note, "yellow")


def _print_aps(scores: Scores) -> None:
    count_keys = "objects", "detections"
    totals = {key: sum(row[key] for row in scores["classes"].values()) for key in count_keys}
    rows = [*scores["classes"].items(), ("all classes", totals | scores["means"])]
    print_message("\nAverage precision; VOC07 is the mean at 11 recalls, VOC12 the area", "bold")
    header = "class", *count_keys, *("\n".join(AP_NAMES[key]) for key in CONSOLE_AP_KEYS)
    keys = *count_keys, *CONSOLE_AP_KEYS
    print_table(header, ([name, *(format_number(row[key]) for key in keys)] for name, row in rows))


def _print_headings(scores: Scores) -> None:
    if rows := scores.get("heading", {}).items():
        print_message("\nHeadings, as fractions of the matched objects", "bold")
        header = "class", *(title.replace("°", " degrees") for title in HEADING_COLUMNS.values())
        cells = ([name, *(format_number(row[k], 3) for k in HEADING_COLUMNS)] for name, row in rows)
        print_table(header, cells)


def _print_thresholds(scores: Scores) -> None:
    best = scores["best_f1"]
    rows = [*best["classes"].items(), ("all classes", best["single"])]
    print_message("\nScore thresholds with the best F1, at IoU > 0.5", "bold")
    print_table(("class", *RATE_NAMES.values()), ([name, *format_rates(row)] for name, row in rows))
    names, matrix = scores["confusion"]["classes"], scores["confusion"]["matrix"]
    confusions = [
        (matrix[row][column], f"{gt_name} as {predicted_name}")
        for row, gt_name in enumerate(names)
        for column, predicted_name in enumerate(names)
        if row != column and matrix[row][column]
    ]
    if confusions:
        confusions.sort(key=lambda item: -item[0])
        pairs = (f"{pair} ({count:,})" for count, pair in confusions)
        print_message(f"Confused: {format_name_list(pairs)}")


def _print_breakdowns(scores: Scores) -> None:
    for key, title in BREAKDOWNS.items():
        counts = ["objects", *(format_number(row["objects"]) for row in scores[key])]
        aps = ["AP50 VOC07", *(format_number(row["mAP"]) for row in scores[key])]
        print_message("")
        print_table((title, *map(format_bin, scores[key])), (counts, aps))
