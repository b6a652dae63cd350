"""s2anet's checkpoint format, and the reader of s2anet and third-party checkpoints.

The format is mmengine's, restricted to plain data. Format 2 adds a model card to
`meta["s2anet"]`. Format 1 stores only the config text, from which the card is built.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any
from urllib.error import URLError

from torch import Tensor

from s2anet.compat.checkpoint_loaders import load_checkpoint_file, load_checkpoint_url
from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.engine.checkpoints.cards import CARD_FIELDS, build_model_card
from s2anet.engine.checkpoints.download import download_weights
from s2anet.engine.checkpoints.plain_data import to_plain_data
from s2anet.engine.converters import LINEAGES
from s2anet.engine.converters.key_layouts import find_layout
from s2anet.engine.converters.model_cards import DOTA_CLASS_COUNTS, translate_checkpoint
from s2anet.engine.converters.published import PUBLISHED_WEIGHTS
from s2anet.engine.converters.stored_config import parse_config, require_readable
from s2anet.engine.converters.third_party import ThirdPartyCheckpoint
from s2anet.errors import UserError, find_closest_name
from s2anet.structures.model_card import ModelCard
from s2anet.utils.console import format_count, format_name_list
from s2anet.utils.filesystem import is_valid_file_name
from s2anet.utils.limits import check_model_size
from s2anet.utils.nested import iter_nested
from s2anet.version import __version__

FORMAT_VERSION = 2


def finalize_checkpoint(checkpoint: dict[str, Any], card: ModelCard) -> None:
    """Add `card` to mmengine's `checkpoint` and convert it to plain data, in place.

    Raises:
        UserError: if a weight is not finite.
    """
    state_dict = checkpoint["state_dict"]
    if invalid_keys := [key for key, value in state_dict.items() if not value.isfinite().all()]:
        raise UserError(
            f"training has diverged: {format_name_list(invalid_keys, 2)} are not finite, so they "
            "were not saved. The learning rate is probably too high. The existing checkpoints are "
            "unchanged."
        )
    header = {"format": FORMAT_VERSION, "version": __version__, "card": card.to_dict()}
    checkpoint["meta"]["s2anet"] = header
    # The logged values are `HistoryBuffer` objects, not plain data. The log files keep them.
    message_hub = checkpoint["message_hub"]
    message_hub["log_scalars"] = {}
    message_hub["resumed_keys"] = dict.fromkeys(message_hub["runtime_info"], True)
    checkpoint.update(to_plain_data(checkpoint))


def get_optimizer_type(config: Any) -> str | None:
    """Return `optim_wrapper.optimizer.type` of `config`, or None if it is not a string."""
    for key in ("optim_wrapper", "optimizer", "type"):
        config = config.get(key) if hasattr(config, "get") else None
    return config if isinstance(config, str) else None


def get_stored_classes(meta: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the class names in a checkpoint's `meta` or in its `dataset_meta`."""
    dataset_meta = meta.get("dataset_meta")
    items = [*(dataset_meta.items() if isinstance(dataset_meta, dict) else ()), *meta.items()]
    names = next((value for key, value in items if str(key).lower() == "classes" and value), ())
    return tuple(map(str, names if isinstance(names, list | tuple) else [names]))


class Checkpoint:
    """A checkpoint's contents and its model card.

    Args:
        path: a file, a URL, or the name of published weights.
        lineage: the implementation that trained a third-party file, if it cannot be inferred.
        is_supported_head: whether the model has an s2anet head. If not, the keys are used
            unchanged and the card holds only the classes.
        source_config: a third-party config, for a third-party file that stores none.

    Attributes:
        content: the loaded dict, with at least `meta` and `state_dict`.
        card: the model card, stored or derived.
        layout: how a third-party file names its weights. None for an s2anet file.
        optimizer_type: the optimizer that trained an s2anet file, if it is recorded.
        notes: messages for the user about the file's origin and the assumed settings.
    """

    def __init__(
        self,
        path: str | Path,
        lineage: str | None = None,
        is_supported_head: bool = True,
        source_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = str(path)
        published = None if Path(path).is_file() else PUBLISHED_WEIGHTS.get(self.path)
        self.content = _read_content(str(download_weights(published)) if published else self.path)
        if published:
            self.content["meta"], source_config = {}, published.config
            lineage = lineage or published.lineage
        self.layout = find_layout(self.weights) if is_supported_head else None
        self.optimizer_type: str | None = None
        self.notes: list[str] = []
        meta = self.content["meta"]
        # meta["config"] is removed because mmengine would execute it on resuming.
        text = meta.pop("config", None) or meta.get("cfg")
        try:
            self.card = ModelCard(get_stored_classes(meta))
            config = parse_config(text) if is_supported_head and isinstance(text, str) else {}
            if self.layout:
                shapes = {key: tuple(value.shape) for key, value in self.weights.items()}
                source = ThirdPartyCheckpoint(self.layout, shapes, config or source_config or {})
                self._translate_card(source, lineage)
            elif is_supported_head and (
                "s2anet" in meta or "s2anet.SceneDataset" in iter_nested(config)
            ):
                self._read_card(meta.get("s2anet", {}).get("card"), config)
            if published and self.layout:
                class_count = self.card.model["bbox_head"]["num_classes"]
                self.card = replace(self.card, classes=get_default_classes(class_count))
                self.notes = [f"{self.path} is from {published.source} ({published.license})."]
            for name in filterfalse(is_valid_file_name, self.classes):
                raise UserError(f"the class name {name!r} contains a slash or is not printable")
        except UserError as error:
            raise UserError(f"cannot use {self.path}: {error}") from error.__cause__

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names. Empty if none are stored, or their count differs from the head's."""
        return self.card.classes

    @property
    def weights(self) -> dict[str, Tensor]:
        """The state dict in `content`, which a hook such as `EMAHook` may replace."""
        return self.content["state_dict"]

    def get_source_key(self, key: str) -> str:
        """Return the file's name for the state-dict `key` of an s2anet model."""
        return self.layout.get_source_key(key) if self.layout else key

    def _translate_card(self, source: ThirdPartyCheckpoint, lineage: str | None) -> None:
        card, classes = translate_checkpoint(source, lineage), self.classes
        self.notes = [f"{self.path} was trained by {LINEAGES[source.lineage]}.", *source.notes]
        if classes and len(classes) != (class_count := card.model["bbox_head"]["num_classes"]):
            self.notes.append(
                f"It names {format_count(len(classes), 'class')} ({format_name_list(classes)}) but "
                f"detects {class_count}, so its names are not used."
            )
            classes = ()
        self.card = replace(card, classes=classes)

    def _read_card(self, stored_card: Any, config: Mapping[str, Any]) -> None:
        self.optimizer_type = get_optimizer_type(config)
        if isinstance(stored_card, dict):
            self.card = ModelCard.from_dict(stored_card)
        else:
            fields = {name: require_readable(config.get(name), name) for name in CARD_FIELDS}
            self.card = build_model_card(fields, self.classes)


def get_default_classes(class_count: int) -> tuple[str, ...]:
    """Return the classes of the published models with `class_count` outputs, or numbered names."""
    if class_count in DOTA_CLASS_COUNTS:
        return DOTA_CLASSES[:class_count]
    return ("ship",) if class_count == 1 else tuple(f"class_{i}" for i in range(class_count))


def _read_content(path: str) -> dict[str, Any]:
    """Load and validate the file or URL `path`. The result has `meta` and `state_dict`."""
    is_url = path.startswith(("http://", "https://"))
    if not is_url and not Path(path).expanduser().is_file():
        closest = find_closest_name(path, PUBLISHED_WEIGHTS, cutoff=0.8)
        hint = f". Did you mean {closest}? s2anet models lists such names" if closest else ""
        raise UserError(f"the checkpoint {path} does not exist{hint}")
    if not is_url:
        check_model_size(Path(path).expanduser())
    try:
        content = load_checkpoint_url(path) if is_url else load_checkpoint_file(path, "cpu")
    except Exception as error:  # a corrupt pickle may raise anything
        raise UserError(f"cannot read {path}: {_describe_load_error(error)}") from error
    if not isinstance(content, dict):
        type_name = type(content).__name__
        raise UserError(f"{path} is not a checkpoint: expected a dict, got {type_name}")
    if "state_dict" not in content:
        content = {"state_dict": content}
    weights = content["state_dict"]
    if not (isinstance(weights, dict) and weights) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in weights.items()
    ):
        raise UserError(f"{path} is not a checkpoint: it has no state_dict of named tensors")
    if all(key.startswith("module.") for key in weights):
        content["state_dict"] = {k.removeprefix("module."): v for k, v in weights.items()}
    if not isinstance(content.get("meta"), dict):
        content["meta"] = {}
    header = content["meta"].get("s2anet", {})
    if not (isinstance(header, dict) and isinstance(header.get("format", 0), int)):
        raise UserError(f"{path} is corrupt: meta['s2anet'] has no valid format number")
    if header.get("format", 0) > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {header['format']}, from s2anet "
            f"{header.get('version')}; this release reads up to {FORMAT_VERSION}. Upgrade s2anet."
        )
    return content


def _describe_load_error(error: Exception) -> str:
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it contains a {match[1]}, and only tensors and plain data are unpickled"
    if isinstance(error, PermissionError | URLError):
        return str(error)
    return "it is corrupt, truncated, or not a PyTorch checkpoint"
