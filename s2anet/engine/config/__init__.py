"""Resolves a config file, flags, a checkpoint and the data into the config of a run.

The sources, from the lowest precedence to the highest:

1. The config file and its bases, or the checkpoint's model card if there is no file.
2. The checkpoint, for what its weights depend on: box coding, classes and pixel scaling.
3. `--cfg-options`, and the flags that each set one field, such as `--data`.
4. The flags that change several fields together, such as `--epochs` and `--tile`.

The data then supplies the values that are still unset: the classes, the head's size and the pixel
range. The runner makes a few later changes, such as adding its console hook, and updating
`load_from` when it archives a previous run.
"""
