"""Diagrams for lesson 05, out of memory."""

from helpers.diagrams._canvas import Box, Canvas, Kind

# The three pictures of memory over time share one scale, so that their heights can be compared.
_BLOCKS, _LEFT, _SPAN, _RESIDUALS = 8, 70, 640, 24
_TICK = _SPAN / (2 * _BLOCKS)
_ORDER = [*range(1, _BLOCKS + 1), *range(_BLOCKS, 0, -1)]  # the block at work, at each tick


def _slab(canvas: Canvas, x: float, y: float, width: float, height: float, kind: Kind) -> Box:
    return canvas.array(x, y, 1, 1, cell=(width, height), kind=kind)


def _axes(canvas: Canvas, floor: float) -> None:
    canvas.arrow((_LEFT - 6, floor), (_LEFT - 6, 62))
    canvas.text(_LEFT - 6, 52, "memory", kind="muted")
    canvas.arrow((_LEFT - 6, floor), (_LEFT + _SPAN + 30, floor))
    canvas.text(_LEFT + _SPAN + 22, floor + 18, "time", kind="muted")


def _passes(canvas: Canvas, floor: float) -> None:
    canvas.array(
        _LEFT, floor + 8, 1, len(_ORDER), cell=(_TICK, 22), kind="program", values=[_ORDER]
    )
    canvas.text(_LEFT - 10, floor + 19, "block", kind="program", align="right")
    canvas.text(_LEFT + _SPAN / 4, floor + 46, "forward pass", kind="program", bold=True)
    canvas.text(_LEFT + 3 * _SPAN / 4, floor + 46, "backward pass", kind="program", bold=True)


def _old_peak(canvas: Canvas, floor: float) -> None:
    y = floor - _BLOCKS * _RESIDUALS
    canvas.arrow((_LEFT, y), (_LEFT + _SPAN, y), kind="muted", dashed=True, heads="-")
    canvas.text(
        _LEFT + _SPAN, y - 12, "the peak of the plain gradient", kind="muted", align="right"
    )


def one_call() -> Canvas:
    canvas = Canvas(
        300,
        "A call needs room for its arguments, its temporaries and its outputs",
        alt="The images and the parameters are the arguments. They make a hidden layer of 10,000 "
        "rows and 8,192 columns, a temporary far larger than either. The output is a thin array "
        "of 10 logits for each image.",
    )
    canvas.frame(20, 50, 215, 230, "Arguments")
    _slab(canvas, 40, 170, 62, 58, "state")
    canvas.text(71, 252, "parameters", kind="state")
    images = _slab(canvas, 160, 84, 34, 144, "data")
    canvas.text(177, 252, "images\n10,000 × 784", kind="data")
    canvas.frame(255, 50, 365, 230, "Temporaries")
    hidden = _slab(canvas, 272, 84, 331, 144, "data")
    canvas.text(437, 156, "one row for each image\none column for each hidden unit")
    canvas.text(437, 252, "hidden layer\n10,000 × 8,192", kind="data")
    canvas.frame(640, 50, 100, 230, "Outputs")
    logits = _slab(canvas, 688, 84, 4, 144, "data")
    canvas.text(690, 252, "logits\n10,000 × 10", kind="data")
    canvas.arrow(images.right(), hidden.left())
    canvas.arrow(hidden.right(), logits.left())
    return canvas


def chunks() -> Canvas:
    canvas = Canvas(
        265,
        "In chunks, the hidden layer exists for a few images at a time",
        alt="The images are cut into chunks. One chunk passes through a hidden layer with only "
        "that chunk's rows, and its logits are written to the output. The next chunk reuses the "
        "same space, so the full hidden layer is never allocated.",
    )
    now = 2
    images = canvas.array(
        130, 60, 6, 1, cell=(34, 24), kind=lambda row, _: "data" if row == now else "muted"
    )
    canvas.text(120, 84, "done", kind="muted", align="right")
    canvas.text(120, 120, "this chunk", kind="data", align="right")
    canvas.text(120, 168, "to come", kind="muted", align="right")
    canvas.frame(245, 60, 351, 144, "Never allocated")
    hidden = _slab(canvas, 255, 108, 331, 24, "data")
    canvas.text(420, 120, "256 × 8,192", within=hidden)
    canvas.text(420, 150, "every chunk reuses this space", kind="data")
    logits = canvas.array(
        680, 60, 6, 1, cell=(10, 24), kind=lambda row, _: "data" if row <= now else "plain"
    )
    canvas.arrow(images.right(5 / 12), hidden.left())
    canvas.arrow(hidden.right(), logits.left(5 / 12))
    for x, words in [(147, "images"), (420, "hidden layer"), (685, "logits")]:
        canvas.text(x, 228, words, bold=True)
    return canvas


def backpropagation() -> Canvas:
    floor = 275
    canvas = Canvas(
        340,
        "Backpropagation keeps every block's residuals until it comes back for them",
        alt="Memory over time is a staircase. Each of eight blocks adds its residuals during the "
        "forward pass. The backward pass uses and frees them in reverse order, so the peak is "
        "between the two passes, when all eight are held.",
    )
    for tick, block in enumerate(_ORDER):
        canvas.array(
            _LEFT + tick * _TICK,
            floor - block * _RESIDUALS,
            block,
            1,
            cell=(_TICK, _RESIDUALS),
            values=[[block]] + [[""]] * (block - 1),
        )
    _axes(canvas, floor)
    _passes(canvas, floor)
    canvas.text(_LEFT + _SPAN / 2, 66, "the peak: all eight at once", kind="fault", bold=True)
    canvas.text(170, 125, "each block leaves\nits residuals behind", kind="data")
    canvas.text(620, 125, "each block uses its own,\nand frees them", kind="data")
    return canvas


def accumulation() -> Canvas:
    floor, pieces, total = 275, 8, 7
    canvas = Canvas(
        340,
        "Accumulation climbs the same staircase eight times, an eighth as high",
        alt="Memory over time is a row of eight small staircases, one for each microbatch. Each "
        "is an eighth as high as the whole batch's. Under them runs a thin band, the running "
        "total of the gradients. The parameters are updated once, at the end.",
    )
    tick, height = _TICK / pieces, _RESIDUALS / pieces
    for i, block in enumerate(_ORDER * pieces):
        _slab(
            canvas, _LEFT + i * tick, floor - total - block * height, tick, block * height, "data"
        )
    _slab(canvas, _LEFT, floor - total, _SPAN, total, "state")
    _axes(canvas, floor)
    _old_peak(canvas, floor)
    numbers = [range(1, pieces + 1)]
    canvas.array(
        _LEFT, floor + 8, 1, pieces, cell=(_SPAN / pieces, 22), kind="program", values=numbers
    )
    words = "microbatches: each goes forward and backward before the next one starts"
    canvas.text(_LEFT + _SPAN / 2, floor + 46, words, kind="program", bold=True)
    canvas.text(230, 170, "the residuals of\none microbatch", kind="data")
    canvas.arrow((230, 192), (190, 240), kind="data")
    canvas.text(
        550, 170, "only the running total of the\ngradients passes to the next", kind="state"
    )
    canvas.arrow((550, 192), (550, floor - total), kind="state")
    return canvas


def remat() -> Canvas:
    floor, kept = 275, 3
    canvas = Canvas(
        340,
        "Remat keeps each block's input, and computes its inside a second time",
        alt="Memory over time stays low. The forward pass keeps only a thin input for each "
        "block. In the backward pass each block's residuals are computed again from that input, "
        "used and freed, so they exist for only one block at a time.",
    )
    for tick, block in enumerate(_ORDER):
        x = _LEFT + tick * _TICK
        inputs = canvas.array(x, floor - block * kept, block, 1, cell=(_TICK, kept))
        kind: Kind = "muted" if tick < _BLOCKS else "data"
        canvas.array(
            x + 4,
            inputs.y - _RESIDUALS,
            1,
            1,
            cell=(_TICK - 8, _RESIDUALS),
            kind=kind,
            values=[[block]],
        )
    _axes(canvas, floor)
    _old_peak(canvas, floor)
    _passes(canvas, floor)
    canvas.text(170, 165, "the wide inside is\nthrown away at once", kind="muted")
    canvas.arrow((170, 187), (170, 238), kind="muted")
    canvas.text(390, 135, "the narrow inputs are kept", kind="data")
    canvas.arrow((390, 148), (390, 250), kind="data")
    canvas.text(610, 165, "the inside is computed\nagain, used and freed", kind="data")
    canvas.arrow((610, 187), (610, 238), kind="data")
    return canvas


def donation() -> Canvas:
    canvas = Canvas(
        290,
        "Donation lets a step write the new state over the old one",
        alt="Without donation a step reads the old parameters and Adam's two averages and writes "
        "three new arrays, so the device holds six. With donation the step writes its results "
        "into the three arrays that it read, and the old state can no longer be used.",
    )
    names = [["parameters"], ["Adam's mu"], ["Adam's nu"]]

    def state(x: float, label: str) -> Box:
        canvas.text(x + 60, 96, label, kind="state", bold=True)
        return canvas.array(x, 110, 3, 1, cell=(120, 38), kind="state", values=names)

    canvas.frame(20, 50, 420, 220, "jax.jit(step)")
    old, new = state(36, "old state"), state(304, "new state")
    step = canvas.box(195, 147, 70, 40, "step", kind="program")
    canvas.arrow(old.right(), step.left())
    canvas.arrow(step.right(), new.left())
    canvas.text(230, 248, "two states on the device")

    canvas.frame(460, 50, 280, 220, "jax.jit(step, donate_argnums=0)")
    both = state(476, "old, then new")
    step = canvas.box(655, 147, 70, 40, "step", kind="program")
    canvas.arrow(both.right(1 / 6), (690, 129), step.top(), label="read")
    canvas.arrow(step.bottom(), (690, 205), both.right(5 / 6))
    canvas.text(648, 218, "overwrite")
    canvas.text(600, 248, "one state; the old values are gone")
    return canvas


DIAGRAMS = [one_call, chunks, backpropagation, accumulation, remat, donation]
