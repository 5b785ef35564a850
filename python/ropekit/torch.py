"""Importing this registers `torch.ops.ropekit`, as loading an exported program needs."""

import ropekit._torch  # noqa: F401
