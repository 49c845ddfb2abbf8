"""Build the caption notes of self-play tables."""

from bench.report.results.groups import ResultGroup, format_partner_title
from bench.report.tables.table import format_fixed
from bench.self_play.rollout import MAX_EXCHANGES

METRICS_NOTE = (
    f"success: either side mentions the target within {MAX_EXCHANGES} exchanges. "
    "smooth_success: and that utterance is at least as coherent as the median real reply. "
    "coherence: the cosine between each of the model's replies and the utterance before it. "
    "A near target occurs later in the test dialogue, and a far one is any training topic."
)
TURNS_NOTE = (
    "turns: the exchanges to a success. Lower is better, but each row has it for its own successes alone, "
    "so it is neither marked nor tested."
)
COHERENCE_SCORER_NOTE = "The judge of coherence is weak, and echoing the partner can fool it."
GUIDANCE_NOTES = {
    "target": "Models received the target.",
    "no-target": "Models did not receive the target, but were steered: each was given its best topic that is closer to "
    "the target than any so far.",
}
GUIDANCE_EXCEPTION_LABELS = {"told": "Received the target", "none": "Neither received the target nor was steered"}


def format_self_play_notes(group: ResultGroup) -> list[str]:
    return [METRICS_NOTE, TURNS_NOTE, *format_condition_notes(group), COHERENCE_SCORER_NOTE]


def format_condition_notes(group: ResultGroup) -> list[str]:
    """Return the notes on the guidance mode, the partner and the tagger of `group`."""
    default_mode, exceptions = "told" if group.track == "target" else "steered", ""
    for mode, mode_label in GUIDANCE_EXCEPTION_LABELS.items():
        if mode != default_mode and (
            labels := [group.labels[result] for result in group.results if result.record.guidance == mode]
        ):
            exceptions += f" {mode_label}: {', '.join(labels)}."
    partner_text = f"is {format_partner_title(group.partner)}" if group.partner else "retrieves training replies"
    notes = [
        GUIDANCE_NOTES[group.track] + exceptions,
        f"The partner {partner_text}, and does not know the target.",
    ]
    agreements = {
        (tagger_scores["turns"], tagger_scores["f1"])
        for result in group.results
        if (tagger_scores := result.record.tagger)
    }
    if agreement_texts := sorted(
        {
            f"{format_fixed(100 * turn_accuracy, 0)}% of validation turns (F1 {format_fixed(f1, 2)})"
            for turn_accuracy, f1 in agreements
        }
    ):
        notes.append(
            f"Generated turns get their topics from a tagger, "
            f"which gives the annotated ones on {' or '.join(agreement_texts)}."
        )
    return notes
