"""Process-wide patches of mmcv, mmengine and yapf, and the functions that the patches install.

The start-up hook imports this package during mmcv's import, so this file must import nothing.
"""
