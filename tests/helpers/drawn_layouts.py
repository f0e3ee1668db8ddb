"""Draws a tiny MoE model, a number of ranks and a layout for them."""

from hypothesis import strategies as st

from families import MOE, deep
from parity import SCHEDULES
from sennit.core.layout import divisors


@st.composite
def layouts(draw, families=tuple(MOE)):
    pp, tp, dp = draw(st.sampled_from([(2, 2, 1), (2, 1, 2), (1, 2, 2), (3, 2, 1), (2, 1, 3), (1, 2, 3), (3, 1, 2)]))
    family = draw(st.sampled_from(families))
    options = {
        "pp": pp,
        "tp": tp,
        "ep": draw(st.sampled_from(divisors(dp * tp))),
        "zero": draw(st.integers(0, 3)),
        "schedule": draw(st.sampled_from(SCHEDULES)),
        "order": draw(st.permutations(["pp", "dp", "tp"])),
        "recompute": draw(st.booleans()),
        "micro_batch": draw(st.sampled_from([None, 2])),
    }
    layers = pp * (2 if options["schedule"] == "interleaved" else 1) + 1
    return deep(family, layers, tie_word_embeddings=draw(st.booleans())), pp * tp * dp, options
