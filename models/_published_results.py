"""Evaluation protocols of the PETD paper's tables, which are the source of several models' published results."""

from bench.metadata import PublishedResult

CITATION = "Personalized Topic Selection Model for Topic-Grounded Dialogue. Findings of ACL 2024."
_PROTOCOL_CAVEAT = "No code was released, and the paper does not define BLEU-2 or the tokens behind perplexity."
_PROTOCOLS = {
    "tgredial": f"The full training split. {_PROTOCOL_CAVEAT}",
    "personachat": f"The authors' own split, 2,409 topics and a target that may be the label. {_PROTOCOL_CAVEAT}",
}
_METRICS = ("hit@1", "hit@3", "hit@5", "ppl", "bleu-1", "bleu-2", "distinct-1", "distinct-2")


def build_published_results(
    source: str, metrics: tuple[str, ...] = _METRICS, **values_by_family: tuple[float, ...]
) -> list[PublishedResult]:
    """Return one published result for each dataset family in `values_by_family`.

    `source` names the table in the PETD paper. Each family's metric values are in the order of `metrics`.
    """
    return [
        PublishedResult(
            family=family,
            track="target",
            source=f"PETD, {source}",
            protocol=_PROTOCOLS[family],
            figures=dict(zip(metrics, metric_values, strict=True)),
        )
        for family, metric_values in values_by_family.items()
    ]
