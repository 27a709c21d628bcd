"""N-gram overlap with reference captions, from 0 to 100, to set beside fidelity."""

from collections.abc import Sequence

Pair = Sequence[str]  # a caption and its reference


def bleu(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import BLEU

    # A single short caption may have no 4-grams at all, which the effective order allows for.
    metric = BLEU(effective_order=len(pairs) == 1)
    return float(metric.corpus_score(*_sides(pairs)).score) if pairs else None


def chrf(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import CHRF

    return float(CHRF().corpus_score(*_sides(pairs)).score) if pairs else None


def _sides(pairs: Sequence[Pair]) -> tuple[list[str], list[list[str]]]:
    return [pair[0] for pair in pairs], [[pair[1] for pair in pairs]]
