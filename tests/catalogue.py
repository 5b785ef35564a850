"""Named cases that change one thing at a time, so that a failing name says what is broken."""

from tests.cases import Form, Pass, Rows
from tests.memory import ALIGNED_LAYOUTS, UNALIGNED_LAYOUTS
from tests.strategies import CACHES, DTYPES, HEAD_WIDTHS, PAIRINGS, ROW_WIDTHS, VALUES

LAYOUTS = ALIGNED_LAYOUTS[1:] + UNALIGNED_LAYOUTS

ROW_FORMS = {
    "no weight": Form(weight=None),
    "fp32 weight": Form(dtype="float32"),
    "fp16 weight": Form(dtype="float16"),
    "unaligned weight": Form(layout="unaligned"),
    "divide": Form(divide=True),
    "round before weight": Form(round_before_weight=True),
    "unit offset": Form(unit_offset=True),
}
HEAD_FORMS = ROW_FORMS | {
    "weight per head": Form(weight="per_head"),
    "across heads": Form(weight="flat", across_heads=True),
    "after rotation": Form(after_rotation=True),
    "across heads after rotation": Form(across_heads=True, after_rotation=True),
}

FUSED = Pass(tokens=5, heads=9, kv_heads=3, layout="packed", q_norm=Form(), k_norm=Form())

NO_NORM = {"q_norm": None, "k_norm": None}
ACROSS = {"q_norm": HEAD_FORMS["across heads"], "k_norm": HEAD_FORMS["across heads"]}
AXES = {"positions": "axes", "table_dtype": "bfloat16"}

# Heads whose accesses take four, two and one channels, with the options that go with those.
PIECES = {"of 72": {"width": 72}, "of 100": {"width": 100}, "unaligned": {"layout": "unaligned"}}
PIECE_CHANGES = {
    "interleaved": {"pairing": "interleaved"},
    "with axes": NO_NORM | AXES,
    "in fp32": {"dtype": "float32"},
    "partly rotated": {"rotated": 40, "offset": 8, "faults": "keep"},
    "without a weight": {"q_norm": Form(weight=None, divide=True), "k_norm": None},
}

PASS_CHANGES = {
    "plain": {},
    "no norm": NO_NORM,
    "norm on q alone": {"k_norm": None},
    "wide norm on q, narrow on k": {"q_norm": Form(across_heads=True), "pairing": PAIRINGS[2]},
    "batch": {"batch": 3},
    "stepwise": {"rounding": "stepwise", "table_dtype": "bfloat16"},
    "stepwise with an fp32 table": {"rounding": "stepwise"},
    "fp16 table": {"table_dtype": "float16"},
    "unaligned table": {"table_layout": "unaligned"},
    "inverse": {"inverse": True},
    "int32": {"index_dtype": "int32"},
    "leading half": {"rotated": 64},
    "leading quarter": {"width": 256, "rotated": 64},
    "trailing": {"width": 192, "rotated": 64, "offset": -64},
    "middle": {"rotated": 32, "offset": 16},
    "odd offset": {"rotated": 20, "offset": 3},
    "partial without norm": NO_NORM | {"rotated": 64},
    "axes with a bf16 table": AXES,
    "bad positions on axes": AXES | {"faults": "error"},
    "axes on a leading quarter": AXES | {"width": 256, "rotated": 64},
    "across heads of 80": ACROSS | {"width": 80, "heads": 15},
    "across 32 heads": ACROSS | {"heads": 32, "kv_heads": 8},
    "one head of 100": {"width": 100, "heads": 1, "kv_heads": 1},
    **{f"{pairing} without norm": NO_NORM | {"pairing": pairing} for pairing in PAIRINGS[2:]},
    **{
        f"heads {piece}, {name}": cut | change | {"heads": 13, "kv_heads": 6}
        for piece, cut in PIECES.items()
        for name, change in PIECE_CHANGES.items()
    },
    "kept positions": {"faults": "keep"},
    "bad positions": {"faults": "error"},
    **{f"width {width}": {"width": width} for width in (2, 7, 100, *HEAD_WIDTHS, 2048)},
    **{dtype: {"dtype": dtype} for dtype in DTYPES[1:]},
    **{f"{values} values": {"values": values} for values in VALUES[1:]},
    **{pairing: {"pairing": pairing} for pairing in PAIRINGS[1:]},
    **{f"{layout} layout": {"layout": layout} for layout in ("dense", *LAYOUTS)},
    **{name: {"q_norm": form, "k_norm": form} for name, form in HEAD_FORMS.items()},
    **{f"positions {kind}": {"positions": kind} for kind in ("packed", "packed_starts", "axes")},
    **{
        f"positions {kind}": {"positions": kind, "batch": 2}
        for kind in ("shared_ids", "rows", "shared_rows", "starts", "one_start", "sections")
    },
}
APPEND_CHANGES = {
    "norm on v": {"v_norm": Form(weight=None)},
    "padding": {"faults": "padding"},
    "bad slots": {"faults": "slots"},
    "block size 7": {"block_size": 7},
    "unaligned cache": {"cache_layout": "unaligned"},
    "fp8": {"fp8": "one"},
    "fp8 per head": {"fp8": "per_head", "values": "special"},
    "fp8, interleaved to half": {"fp8": "per_head", "pairing": "interleaved_to_half"},
    **{
        f"heads {piece}, fp8 {scales}": cut | {"fp8": scales, "heads": 13, "kv_heads": 6}
        for piece, cut in PIECES.items()
        for scales in ("one", "per_head")
    },
    "latent attention": {
        "width": 192,
        "kv_heads": 1,
        "k_width": 64,
        "v_width": 512,
        "offset": -64,
        "pairing": "interleaved_to_half",
        "q_norm": None,
        "k_norm": None,
        "v_norm": Form(round_before_weight=True),
    },
    **{f"{cache} cache": {"cache": cache, "batch": 2} for cache in CACHES},
}
ROW_CHANGES = {
    **{
        f"width {width}": {"shape": (3, width)}
        for width in (1, 7, 64, 128, 1000, 1025, 3001, *ROW_WIDTHS, 40_000, 131_080)
    },
    **{dtype: {"dtype": dtype} for dtype in DTYPES[1:]},
    **{f"{values} values": {"values": values} for values in VALUES[1:]},
    **{f"{layout} layout": {"layout": layout} for layout in LAYOUTS},
    **{name: {"form": form} for name, form in ROW_FORMS.items()},
    "no residual": {"residual": None},
    **{
        f"unaligned width {width} into a new tensor": {
            "shape": (3, width),
            "layout": "unaligned",
            "inplace": False,
        }
        for width in (1024, 1152, 7168, 32768)
    },
}
GROUP_CHANGES = {
    f"groups of {size} in {width}": {"shape": (5, width), "group_size": size}
    for size, width in [(1, 7), (12, 36), (128, 1024), (512, 4096), (960, 7680), (2560, 5120)]
}
GATE_CHANGES = {
    **{name: change for name, change in ROW_CHANGES.items() if name != "no residual"},
    **{f"{layout} gate": {"gate": layout} for layout in LAYOUTS},
    **GROUP_CHANGES,
    "one group": {"group_size": 4096},
    "heads": {"shape": (2, 5, 12, 128), "gate": "padded"},
    "groups of strided rows": {"shape": (2, 3, 2, 512), "group_size": 128, "gate": "swapped"},
    "groups of strided channels": {"group_size": 512, "layout": "transposed"},
    "groups with an fp32 offset": {
        "group_size": 64,
        "form": Form(dtype="float32", layout="channel_stride", unit_offset=True),
    },
    **{
        f"{values} {dtype}": {"shape": (40, 128), "values": values, "dtype": dtype}
        for values in VALUES[1:]
        for dtype in DTYPES
    },
}


def _variants(function, base, changes):
    return {f"{function}: {name}": base.but(**change) for name, change in changes.items()}


WIDE_ROWS = Rows(shape=(2, 3, 4096), residual="dense")
GATED = Rows(shape=(2, 3, 4096), gate="dense")
GATE_FIRST = GATED.but(gate_first=True)

CASES = {
    **_variants("rope", FUSED, PASS_CHANGES),
    **_variants("append", FUSED.but(cache="paged", inplace=True), PASS_CHANGES | APPEND_CHANGES),
    **_variants("rope backward", FUSED.but(backward=True), PASS_CHANGES),
    **_variants("rms_norm", WIDE_ROWS.but(inplace=True), ROW_CHANGES | GROUP_CHANGES),
    **_variants("rms_norm backward", WIDE_ROWS.but(backward=True), ROW_CHANGES | GROUP_CHANGES),
    **_variants("gate", GATED.but(inplace=True), GATE_CHANGES),
    **_variants("gate backward", GATED.but(backward=True), GATE_CHANGES),
    **_variants("gate first", GATE_FIRST.but(inplace=True), GATE_CHANGES),
    **_variants("gate first backward", GATE_FIRST.but(backward=True), GATE_CHANGES),
}


def enlarged(case):
    """With about 3 million elements, where a GPU's threads and blocks each take several rows."""
    if isinstance(case, Rows):
        return case.but(shape=(min(3_000_000 // case.shape[-1], 5000), case.shape[-1]))
    return case.but(
        tokens=min(3_000_000 // ((case.heads + case.kv_heads) * case.width * case.sequences), 5000)
    )
