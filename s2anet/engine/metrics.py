"""The metrics: DOTA's score of merged tiles, and the dump of raw predictions for `test --out`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mmengine
import torch
from mmdet.evaluation import DumpDetResults
from mmengine.dist import is_main_process
from mmengine.evaluator import BaseMetric

from s2anet.datasets.images.io import write_image
from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten, iter_scene_files
from s2anet.engine.work_dir import archive_submission
from s2anet.evaluation.analysis import analyze_matches
from s2anet.evaluation.average_precision import compute_ap_metrics
from s2anet.evaluation.heading_accuracy import score_headings
from s2anet.evaluation.matching import match_detections
from s2anet.evaluation.results.dota_results import write_submission, write_task1
from s2anet.layers.decoding.outputs import Instances
from s2anet.ops import nms_rotated
from s2anet.registry import METRICS
from s2anet.structures.records import Detections, Scene
from s2anet.utils.console import format_name_list, print_message, track_progress
from s2anet.utils.distributed import broadcast_from_rank_zero, gather_samples
from s2anet.utils.filesystem import stage_directory, write_atomically
from s2anet.visualization.gallery import read_scene_pixels
from s2anet.visualization.metric_tables import print_scores
from s2anet.visualization.overlay import draw_comparison
from s2anet.visualization.report import write_json, write_report

# An earlier test's files that are deleted unless rewritten, as they would not match the new ones.
STALE_OUTPUT_PATTERNS = ("detections/Task1_*.txt", "report.html")


@METRICS.register_module()
class DOTAMetric(BaseMetric):
    """The official DOTA Task 1 score of a `SceneDataset`: `dota/mAP`, and `dota/AP50/<class>`.

    `dota/mAP_area` is the mean of the VOC12 (area) AP, which HRSC2016's tables also report.

    Args:
        merge_iou_thr: the IoU threshold of the class-wise NMS over a scene's tiles and scales.
        count_difficult: count difficult objects too, as the devkit's DOTA 1.5 scripts do.
        out_dir: the directory for metrics.json, detections/, and report.html or, for unlabeled
            scenes, Task1.zip. Without it, only the APs are computed.
        show_dir: the directory for an overlay of each scene.
        show_score_thr: the lowest score that is drawn.
        collect_device: not used; the results of the ranks are gathered on the CPU.
        prefix: replaces `dota` in the metric names.
    """

    default_prefix = "dota"

    def __init__(
        self,
        merge_iou_thr: float = 0.1,
        count_difficult: bool = False,
        out_dir: str | None = None,
        show_dir: str | None = None,
        show_score_thr: float = 0.3,
        collect_device: str = "cpu",
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        self.merge_iou_thr = merge_iou_thr
        self.count_difficult = count_difficult
        self.out_dir = out_dir
        self.show_dir = show_dir
        self.show_score_thr = show_score_thr
        self.scores: dict[str, Any] = {}  # rank 0's latest result, in the format of metrics.json

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        classes = tuple(self.dataset_meta["classes"])
        heading_classes = self.dataset_meta.get("heading", ())
        for sample in data_samples:
            scene, tile = self.dataset_meta["tiles"][sample["img_id"]]
            instances = Instances.from_fields(sample["pred_instances"])
            boxes, scores, labels = (values.cpu().numpy() for values in instances)
            detections = Detections.from_model(boxes, scores, labels, classes, heading_classes)
            window = tile.window
            detections = detections.scale_boxes(1 / tile.zoom).translate_boxes(window.x, window.y)
            self.results.append((scene.name, detections.scale_boxes(1 / window.scale)))

    def evaluate(self, size: int) -> dict[str, float]:
        """Return the metrics of the dataset's `size` samples, on every rank.

        Unlike in mmengine, the other ranks do not time out while rank 0 scores and draws.
        """
        results = gather_samples(self.results, size)
        self.results.clear()
        scores = self.compute_metrics(results) if is_main_process() else {}
        prefix = f"{self.prefix}/" if self.prefix else ""
        return broadcast_from_rank_zero({prefix + name: value for name, value in scores.items()})

    def compute_metrics(self, results: list[tuple[str, Detections]]) -> dict[str, float]:
        by_scene = defaultdict(list)
        for name, tile_detections in results:
            by_scene[name].append(tile_detections)
        detections = {name: self._merge_tiles(tiles) for name, tiles in by_scene.items()}
        scenes = [scene for scene in self.dataset_meta["scenes"] if scene.name in detections]
        detections |= {scene.name: detections[scene.name].within(scene.area) for scene in scenes}
        labels = {scene.name: scene.objects for scene in scenes if scene.objects is not None}
        classes = self.dataset_meta["classes"]
        matches = match_detections(labels, detections, classes, self.count_difficult)
        scores = analyze_matches(matches) if self.out_dir else compute_ap_metrics(matches)
        scores |= score_headings(matches, self.dataset_meta.get("heading", ()))
        self.scores = scores

        if self.out_dir:
            self._write_outputs(Path(self.out_dir), scenes, detections)
        if self.show_dir:
            self._draw_scenes(Path(self.show_dir), scenes, detections)
        if scores["mAP"] is None:
            return {}
        by_class = {f"AP50/{name}": row["AP50_voc07"] for name, row in scores["classes"].items()}
        for name, row in scores.get("heading", {}).items():
            by_class |= {f"heading/{name}": row["right"]} if row["matched"] else {}
        return {"mAP": scores["mAP"], "mAP_area": scores["means"]["AP50_area"], **by_class}

    def _merge_tiles(self, tiles: Sequence[Detections]) -> Detections:
        merged = Detections.join(tiles)
        boxes, scores, labels = map(torch.from_numpy, (merged.boxes, merged.scores, merged.labels))
        # A single tile has no duplicates across borders, and the model has already run its NMS.
        iou_thr = self.merge_iou_thr if len(tiles) > 1 else 1
        return merged[nms_rotated(boxes, scores, iou_thr, labels).numpy()]

    def _write_outputs(
        self, directory: Path, scenes: Sequence[Scene], detections: Mapping[str, Detections]
    ) -> None:
        scores, submission, report = self.scores, directory / "Task1.zip", directory / "report.html"
        labels = {scene.label_file.parent: None for scene in scenes if scene.label_file}
        sources = {"detections": directory / "detections", "labels": format_name_list(labels, 3)}
        if scores["mAP"] is not None:
            print_scores(scores)
        with stage_directory(directory, stale_patterns=STALE_OUTPUT_PATTERNS) as staging:
            files = write_task1(staging / "detections", detections, self.dataset_meta["classes"])
            write_json(staging / "metrics.json", scores)
            if scores["mAP"] is None:
                write_submission(staging / submission.name, files)
            else:
                pixels = self.dataset_meta["pixels"]
                write_report(staging / report.name, scores, scenes, sources, pixels)
            if archived := archive_submission(submission):
                print_message(f"The earlier submission is now {archived}")
        if scores["mAP"] is None:
            print_message(f"The scenes have no objects to score. For the DOTA server: {submission}")
        else:
            outputs = f"{directory / 'metrics.json'} and {directory / 'detections'}"
            print_message(f"Wrote {outputs}\nReport: {report}")

    def _draw_scenes(
        self, directory: Path, scenes: Sequence[Scene], detections: Mapping[str, Detections]
    ) -> None:
        paths = {scene: directory / f"{scene.name}.png" for scene in scenes}
        check_inputs_not_overwritten("show_dir", paths.values(), iter_scene_files(scenes))
        classes, score_thr = self.dataset_meta["classes"], self.show_score_thr
        for scene in track_progress(scenes, len(scenes), "Drawing"):
            image = read_scene_pixels(scene, self.dataset_meta["pixels"])
            predictions = detections[scene.name]
            overlay = draw_comparison(image, scene.objects, predictions, classes, score_thr)
            with write_atomically(paths[scene]) as file:
                write_image(file, overlay)
        print_message(f"Drew the scenes in {directory}")


@METRICS.register_module()
class DumpDetections(DumpDetResults):
    """mmdet's `DumpDetResults`, which pickles each sample's predictions, with an atomic write."""

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        with write_atomically(Path(self.out_file_path)) as file:
            mmengine.dump(results, file)
        return {}
