"""Finds the scenes that two splits share."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from s2anet.structures.records import Scene
from s2anet.utils.filesystem import HASH_BLOCK_BYTES, hash_file


def find_duplicate_scenes(first: Sequence[Scene], second: Sequence[Scene]) -> dict[Scene, Scene]:
    """Map each scene of `second` that is also in `first` to its duplicate there.

    Untiled images are compared by content, because each split may have a different 1.png.
    Pre-tiled scenes can only be compared by name.
    """
    by_name = {scene.name: scene for scene in first}
    same_name = {scene: by_name[scene.name] for scene in second if scene.name in by_name}
    duplicates = {scene: other for scene, other in same_name.items() if scene.tiles or other.tiles}
    first_files = {scene: scene.image for scene in first if scene.image}
    second_files = {scene: scene.image for scene in second if scene.image}
    # In order of increasing cost. Each key is computed only for the files that matched so far.
    key_functions: list[Callable[[Path], Hashable]] = [_get_size, _hash_middle_block, hash_file]
    for compute_key in key_functions:
        first_keys = {scene: compute_key(file) for scene, file in first_files.items()}
        second_keys = {scene: compute_key(file) for scene, file in second_files.items()}
        common = set(first_keys.values()) & set(second_keys.values())
        first_files = {s: file for s, file in first_files.items() if first_keys[s] in common}
        second_files = {s: file for s, file in second_files.items() if second_keys[s] in common}
    by_content = {first_keys[scene]: scene for scene in first_files}
    return duplicates | {scene: by_content[second_keys[scene]] for scene in second_files}


def _get_size(path: Path) -> int:
    return path.stat().st_size


def _hash_middle_block(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(_get_size(path) // 2)
        return hash(file.read(HASH_BLOCK_BYTES))
