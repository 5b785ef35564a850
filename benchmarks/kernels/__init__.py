"""The pass and the norm, beside their peers and a copy."""
