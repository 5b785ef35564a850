"""Random cases. Half of them suit 16-byte accesses throughout, and the rest are awkward."""

import math

import hypothesis.strategies as st

from testing.reference import REVERSED_PAIRING
from tests.cases import Form, Pass, Rows
from tests.memory import ALIGNED_LAYOUTS, REVERSED_LAYOUTS, UNALIGNED_LAYOUTS

DTYPES = ("bfloat16", "float16", "float32")
PAIRINGS = tuple(REVERSED_PAIRING)
VALUES = ("normal", "special", "scaled", "spread")
HEAD_WIDTHS = (32, 64, 72, 80, 96, 128, 160, 192, 256, 320, 512, 576, 1024)
ROW_WIDTHS = (576, 768, 896, 1024, 1152, 1536, 2048, 2560, 4096, 5120, 7168, 8192, 16384, 32768)
CACHES = ("paged", "head_major", "dense", "dense_by_position")


class Dice:
    def __init__(self, random, dtype, aligned, library):
        self.random, self.dtype, self.aligned, self.library = random, dtype, aligned, library

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, largest):
        """From 1 to `largest`, as likely in one octave as in another."""
        return int((max(largest, 1) + 1) ** self.random.random())

    def layout(self):
        if self.library != "torch" and self.chance(0.3):
            return "reversed_rows" if self.aligned else self.pick(*REVERSED_LAYOUTS)
        if self.aligned or self.chance(0.5):
            return self.pick(*ALIGNED_LAYOUTS)
        return self.pick(*UNALIGNED_LAYOUTS)

    def other_dtype(self):
        # CuPy's bfloat16 is not complete.
        return self.pick(self.dtype, *DTYPES[self.library == "cupy" :])

    def head_width(self):
        if self.aligned or self.chance(0.3):
            return self.pick(64, 128, 128, 128, 256, *HEAD_WIDTHS)
        return self.pick(self.random.randint(2, 140), self.size(1023) + 1, self.size(2047) + 1)

    def common(self, backward):
        return {
            "dtype": self.dtype,
            "values": self.pick("normal", *VALUES),
            "inplace": not backward and self.chance(0.6),
            "backward": backward,
            "library": self.library,
            "seed": self.random.randrange(1000),
        }

    def row_form(self):
        return Form(
            weight="shared" if self.chance(0.85) else None,
            dtype=self.other_dtype(),
            layout=self.layout(),
            eps=self.pick(1e-6, 1e-6, 1e-5, 0.0, 1e-42, 3.0),
            divide=self.chance(0.3),
            round_before_weight=self.chance(0.3),
            unit_offset=self.chance(0.3),
        )

    def head_form(self):
        form = self.row_form().but(across_heads=self.chance(0.2), after_rotation=self.chance(0.2))
        return form.but(weight=self.pick("per_head", "flat")) if self.chance(0.3) else form


def _draw_rotation(dice, narrowest):
    """The rotated width and the offset, within heads that are at least `narrowest` wide."""
    step = 16 if dice.aligned or (narrowest >= 16 and dice.chance(0.3)) else 2
    rotated = narrowest // 2 * 2
    if dice.chance(0.55):
        rotated = step * dice.size(narrowest // step)
    spare, step = narrowest - rotated, 8 if dice.aligned else 1
    offset = step * dice.random.randint(0, spare // step)
    return {"rotated": rotated, "offset": dice.pick(0, 0, offset, -rotated, -rotated - offset)}


def _draw_positions(dice, batch, rotated, cache):
    kinds = ["ids"] * 5 + ["shared_ids", "starts", "one_start"]
    if cache != "dense_by_position":
        kinds += ["rows", "rows", "shared_rows"]
        kinds += ["packed", "packed_starts"] if batch is None else []
        kinds += ["sections", "axes"] if rotated <= 1024 else []
    kind, faults = dice.pick(*kinds), []
    if kind in ("ids", "sections", "axes"):
        faults += ["error"] if cache == "dense_by_position" else ["error", "keep"]
    if cache and cache != "dense_by_position":
        faults += ["padding", "padding", "slots"]
    return {
        "positions": kind,
        "faults": dice.pick(*faults) if faults and dice.chance(0.25) else None,
        "index_dtype": dice.pick("int32", "int64"),
        "index_layout": dice.pick("dense", "ragged", "channel_stride", "unaligned"),
    }


def draw_pass(dice, function, elements):
    """`function` is "rope", "rope_append" or "rope_backward"; q and k hold about `elements`."""
    width = dice.head_width()
    k_width = dice.head_width() if dice.chance(0.15) else width
    heads, kv_heads = dice.pick(dice.size(40), 8, 16, 32), dice.pick(dice.size(9), 1, 2, 4, 8)
    cache = dice.pick("paged", "paged", *CACHES) if function == "rope_append" else None
    batch = dice.size(4) if dice.chance(0.4) else None
    most = min(elements // ((heads * width + kv_heads * k_width) * (batch or 1)), 5000)
    rotation = _draw_rotation(dice, min(width, k_width))
    regrouping = PAIRINGS if max(width, k_width) <= 1024 else ()

    q_norm = dice.head_form() if dice.chance(0.7) else None
    k_norm = q_norm if dice.chance(0.75) else dice.pick(None, dice.head_form())
    case = Pass(
        **dice.common(function == "rope_backward"),
        **rotation,
        **_draw_positions(dice, batch, rotation["rotated"], cache),
        layout="packed" if dice.chance(0.3) else dice.layout(),
        k_layout=dice.layout() if dice.chance(0.3) else None,
        batch=batch,
        tokens=dice.pick(dice.size(most), dice.size(most), dice.random.randint(1, most + 1)),
        heads=heads,
        kv_heads=kv_heads if cache or dice.chance(0.85) else None,
        width=width,
        k_width=None if k_width == width else k_width,
        pairing=dice.pick("half", "half", "interleaved", *regrouping),
        rounding=dice.pick("fp32", "stepwise"),
        inverse=dice.chance(0.2),
        q_norm=q_norm,
        k_norm=k_norm,
        table_dtype=dice.other_dtype(),
        table_layout=dice.layout(),
    )
    if not cache:
        return case
    return case.but(
        v_width=dice.head_width() if dice.chance(0.2) else None,
        v_norm=dice.head_form().but(after_rotation=False) if dice.chance(0.2) else None,
        cache=cache,
        cache_layout=dice.layout(),
        block_size=dice.pick(16, 16, 1, 7, 64),
        fp8=dice.pick("one", "per_head") if dice.chance(0.3) and dice.library != "cupy" else None,
    )


def draw_rows(dice, function, elements):
    """`function` is "rms_norm" or "rms_norm_backward"."""
    width = dice.pick(*HEAD_WIDTHS, *ROW_WIDTHS, 40_000, 8 * dice.size(9000))
    if not dice.aligned and dice.chance(0.7):
        width = dice.pick(dice.size(1024), 1024 + dice.size(9000), dice.random.randint(1, 70_000))
    outer = [dice.size(4) for _ in range(dice.pick(0, 0, 1, 2))]
    rows = dice.size(min(elements // width // max(sum(outer), 1), 20_000))
    case = Rows(
        **dice.common(function == "rms_norm_backward"),
        shape=(*outer, rows, width) if dice.chance(0.95) else (width,),
        form=dice.row_form(),
        layout=dice.layout(),
        residual=dice.layout() if dice.chance(0.5) else None,
    )
    if dice.chance(0.25):
        case = case.but(group_size=width // math.gcd(width, dice.pick(2, 8, 24, 105)))
    if dice.chance(0.35):
        case = case.but(residual=None, gate=dice.layout(), gate_first=dice.chance(0.5))
    return case


def cases(function, dtype, aligned, elements, library="torch"):
    draw = draw_rows if function.startswith("rms_norm") else draw_pass
    return st.randoms(use_true_random=True).map(
        lambda random: draw(Dice(random, dtype, aligned, library), function, elements)
    )
