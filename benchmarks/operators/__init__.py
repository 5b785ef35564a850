"""The named operators of `ropekit.ops`."""
