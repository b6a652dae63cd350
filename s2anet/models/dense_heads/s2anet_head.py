"""S2A-Net's head (Han et al., "Align Deep Features for Oriented Object Detection")."""

from torch import Tensor, nn

from s2anet.errors import check_choice
from s2anet.layers import AlignConv, ORConv2d, rotation_invariant_pool
from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.models.dense_heads.ablations import ALIGNCONV_ALTERNATIVES
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.dense_heads.stage import ConfigType, Stage, merge_default_config
from s2anet.registry import MODELS

NUM_ORIENTATIONS = 8
DEFAULT_ANCHORS = {"type": "s2anet.SquareAnchors"}
# The authors' FAM has 1x1 output convolutions, and almost no limit on how it resizes an anchor.
FAM_OUTPUT_KERNEL = 1
FAM_CODER = {"type": "s2anet.DeltaCoder", "min_size_ratio": 1e-6}


@MODELS.register_module()
class S2ANetHead(DenseHead):
    """The head of S2A-Net, which refines anchors, aligns features, orients them and detects.

    The Feature Alignment Module (FAM) regresses a rotated anchor from each cell's square anchor,
    and AlignConv resamples the features on it. The Oriented Detection Module (ODM) applies active
    rotating filters, regresses boxes from the orientation-sensitive result, and classifies from its
    orientation-invariant pooling. The defaults follow the authors' master branch.

    Args:
        num_classes: Number of classes, without the background. See `DenseHead` for None.
        in_channels: Number of channels of every pyramid level.
        feat_channels: Number of hidden channels, a multiple of 8.
        stacked_convs: Number of convolutions in each tower.
        anchors: Arguments of `SquareAnchors`.
        fam: Arguments of FAM's `Stage`. Its `output_kernel` defaults to 1, and its `DeltaCoder`'s
            `min_size_ratio` to 1e-6.
        odm: Arguments of ODM's `Stage`.
        align_per_level: Whether each level has its own AlignConv, as in mmrotate 0.x.
        hidden_std: Standard deviation of the initial weights, except the output layers'. The
            paper's 0.01 suits 256 channels; in a much narrower head the activations vanish.
        train_cfg: Must be empty, because each stage has its own assigner.
        test_cfg: Fields of `Postprocessing`.
        init_cfg: mmengine's weight initialization config.
        alignment: "AlignConv", or one of the paper's ablations: "Conv", "DeformConv" or
            "GA-DeformConv".
        with_orconv: Whether to use active rotating filters and their pooling. Otherwise a plain
            convolution replaces them.
        fam_convs: Number of convolutions in FAM's regression and classification towers, which
            overrides `stacked_convs`.
        odm_convs: The same for ODM.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        in_channels: int = 256,
        feat_channels: int = 256,
        stacked_convs: int = 2,
        anchors: ConfigType | None = None,
        fam: ConfigType | None = None,
        odm: ConfigType | None = None,
        align_per_level: bool = False,
        hidden_std: float = 0.01,
        train_cfg: ConfigType | None = None,
        test_cfg: ConfigType | None = None,
        init_cfg: ConfigType | list[ConfigType] | None = None,
        alignment: str = "AlignConv",
        with_orconv: bool = True,
        fam_convs: tuple[int, int] | None = None,
        odm_convs: tuple[int, int] | None = None,
    ) -> None:
        anchor_config = merge_default_config(DEFAULT_ANCHORS, anchors)
        super().__init__(num_classes, anchor_config, train_cfg, test_cfg, init_cfg)
        layer_types: dict[str, type[nn.Module]] = {"AlignConv": AlignConv, **ALIGNCONV_ALTERNATIVES}
        check_choice("bbox_head.alignment", alignment, tuple(layer_types))
        default_convs = stacked_convs, stacked_convs

        # Refine anchors.
        fam = {"output_kernel": FAM_OUTPUT_KERNEL, **(fam or {})}
        fam["coder"] = merge_default_config(FAM_CODER, fam.get("coder"))
        reg_tower, cls_tower = ([feat_channels] * n for n in fam_convs or default_convs)
        reg_channels, cls_channels = [in_channels, *reg_tower], [in_channels, *cls_tower]
        self.fam = Stage(self.num_classes, reg_channels, cls_channels, **fam)

        # Align features.
        layer_count = len(self.anchors.strides) if align_per_level else 1
        self.align_convs = nn.ModuleList(
            layer_types[alignment](in_channels, feat_channels) for _ in range(layer_count)
        )

        # Orient.
        self.orientations = NUM_ORIENTATIONS if with_orconv else 1
        self.or_conv = ORConv2d(feat_channels, feat_channels, orientations=self.orientations)
        pooled_channels = feat_channels // self.orientations

        # Detect.
        reg_tower, cls_tower = ([feat_channels] * n for n in odm_convs or default_convs)
        reg_channels, cls_channels = [feat_channels, *reg_tower], [pooled_channels, *cls_tower]
        self.odm = Stage(self.num_classes, reg_channels, cls_channels, **(odm or {}))

        self._add_heading_head(in_channels)
        self._init_hidden_weights(hidden_std)

    @property
    def named_stages(self) -> dict[str, Stage]:
        return {"fam": self.fam, "odm": self.odm}

    def on_level(self, level: int, x: Tensor, last_only: bool) -> list[LevelOutput]:
        anchors, deltas, refined = self.refine_anchors(level, x)
        fam_outputs = [] if last_only else [LevelOutput(anchors, deltas, self.fam.classify(x))]
        aligned = self.align_features(level, x, refined, deltas)
        return [*fam_outputs, self.detect(aligned, refined)]

    def refine_anchors(self, level: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Regress a rotated anchor per cell: the paper's Anchor Refinement Network.

        Args:
            level: Index of the pyramid level, from the finest.
            x: The level's features, of shape (N, in_channels, H, W).

        Returns:
            The (N, H, W, 5) square anchors, FAM's (N, H, W, num_deltas) deltas, and the
                (N, H, W, 5) refined anchors, which are detached from the autograd graph.
        """
        deltas = self.fam.regress(x)
        anchors = self.anchors.on_level(level, x).expand(*deltas.shape[:3], 5)
        return anchors, deltas, self.fam.coder.decode(anchors, deltas.detach())

    def align_features(self, level: int, x: Tensor, refined: Tensor, deltas: Tensor) -> Tensor:
        """Resample the features on the refined anchors: the paper's Alignment Convolution Layer.

        Args:
            level: Index of the pyramid level, from the finest.
            x: The level's features, of shape (N, in_channels, H, W).
            refined: The (N, H, W, 5) refined anchors.
            deltas: FAM's deltas, from which "GA-DeformConv" predicts its offsets.

        Returns:
            The aligned features, of shape (N, feat_channels, H, W).
        """
        layer = self.align_convs[level % len(self.align_convs)]
        if isinstance(layer, AlignConv):
            return layer(x, refined, self.anchors.strides[level])
        return layer(x, deltas)

    def detect(self, aligned: Tensor, refined: Tensor) -> LevelOutput:
        """Orient the features, then regress and classify: the paper's Oriented Detection Module.

        Args:
            aligned: The aligned features, of shape (N, feat_channels, H, W).
            refined: The (N, H, W, 5) refined anchors.

        Returns:
            ODM's output, whose deltas are relative to `refined`.
        """
        sensitive = self.or_conv(aligned)
        invariant = rotation_invariant_pool(sensitive, self.orientations)
        return LevelOutput(refined, self.odm.regress(sensitive), self.odm.classify(invariant))
