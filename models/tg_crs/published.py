"""Published results for TG-CRS and its BERT baselines."""

from bench.metadata import PublishedResult

_HIT_METRICS = ("hit@1", "hit@3", "hit@5")
_PER_TURN_PROTOCOL = "One ranking for each of the recommender's turns; hits over labels."
_UNSTATED_PROTOCOL = "Not stated; no code was released."
_TABLES: dict[tuple[str, str, str, tuple[str, ...]], dict[tuple[str, str], tuple[float, ...]]] = {
    # (family, source, protocol, metric names) -> (model name, track) -> metric values.
    ("tgredial", "Zhou et al. 2020, Table 3", _PER_TURN_PROTOCOL, _HIT_METRICS): {
        ("conversation-bert", "target"): (0.6114, 0.8189, 0.8341),
        ("topic-bert", "target"): (0.6155, 0.8275, 0.8405),
        ("profile-bert", "target"): (0.4986, 0.8205, 0.8344),
        ("tg-crs", "target"): (0.6231, 0.8370, 0.8497),
        ("tg-crs", "no-target"): (0.4420, 0.5923, 0.6374),
    },
    (
        "tgredial",
        "Zhou et al. 2020, Table 4",
        "jieba words with a custom dictionary, but perplexity for each character. "
        "Cued by the predicted topic, or by a recommender's film.",
        ("ppl", "bleu-1", "bleu-2-only", "distinct-1", "distinct-2"),
    ): {("tg-crs", "target"): (7.223, 0.280, 0.065, 0.021, 0.094)},
    ("tgredial", "SGTA, Table 1", _UNSTATED_PROTOCOL, _HIT_METRICS): {
        ("conversation-bert", "target"): (0.6072, 0.7893, 0.8105),
        ("conversation-bert", "no-target"): (0.2952, 0.4099, 0.4585),
        ("topic-bert", "target"): (0.6104, 0.7966, 0.8147),
        ("topic-bert", "no-target"): (0.4185, 0.5520, 0.5971),
        ("tg-crs", "target"): (0.6128, 0.8157, 0.8302),
        ("tg-crs", "no-target"): (0.4352, 0.5726, 0.6291),
    },
    (
        "tgredial",
        "PETD, Table 2",
        f"{_UNSTATED_PROTOCOL} Hit@k repeats earlier papers.",
        (*_HIT_METRICS, "ppl", "bleu-1", "bleu-2", "distinct-1", "distinct-2"),
    ): {
        ("profile-bert", "target"): (0.499, 0.821, 0.834, 23.552, 0.287, 0.117, 0.019, 0.090),
        ("tg-crs", "target"): (0.613, 0.816, 0.830, 19.223, 0.280, 0.173, 0.021, 0.094),
    },
    (
        "personachat",
        "PETD, Table 2",
        f"{_UNSTATED_PROTOCOL} Its topics and split are not available.",
        (*_HIT_METRICS, "ppl", "bleu-1", "bleu-2", "distinct-1", "distinct-2"),
    ): {
        ("profile-bert", "target"): (0.502, 0.820, 0.836, 19.938, 0.269, 0.170, 0.031, 0.228),
        ("tg-crs", "target"): (0.657, 0.846, 0.863, 16.269, 0.285, 0.181, 0.037, 0.237),
    },
}


def get_published_results(model_name: str) -> list[PublishedResult]:
    """Return one published result for each table and track that lists `model_name`."""
    return [
        PublishedResult(
            family=family,
            track=track,
            source=source,
            protocol=protocol,
            figures=dict(zip(metrics, values, strict=True)),
        )
        for (family, source, protocol, metrics), rows in _TABLES.items()
        for (row_model_name, track), values in rows.items()
        if row_model_name == model_name
    ]
