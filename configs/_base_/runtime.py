# Unprefixed type names are mmdet's; this package's start with "s2anet.".
default_scope = "mmdet"
runner_type = "s2anet.Runner"
custom_imports = dict(imports=["s2anet.registry"])

val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

default_hooks = dict(
    checkpoint=dict(type="s2anet.CheckpointHook", interval=1),
    logger=dict(type="LoggerHook", interval=10),
    divergence=dict(type="s2anet.DivergenceHook"),
    history=dict(type="s2anet.HistoryHook", steps=10),
    console=dict(type="s2anet.ConsoleHook", seconds=20),
)
env_cfg = dict(dist_cfg=dict(backend="nccl"))  # gloo is used where there is no GPU
randomness = dict(seed=0)

load_from = None  # an s2anet or third-party checkpoint
lineage = None  # the implementation that trained it, if the file does not identify it
finetune = False  # True allows the dataset's classes to differ from the checkpoint's
resume = False
