"""Importing this registers `torch.ops.ropekit`, as loading an exported program needs."""

import ropekit._torch
import ropekit.ops._torch  # noqa: F401
