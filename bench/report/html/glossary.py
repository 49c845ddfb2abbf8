"""Definitions of the terms in the HTML report, for readers who are new to the benchmark."""

TERMS = {
    "label": "A true topic of the next turn. A turn can have several, and each is scored.",
    "target": "The topics that the dialogue is heading for.",
    "path": "The topics of the turns so far.",
    "track": "On the target track a model receives the target, and on the no-target track it does not. "
    "Each dataset has one headline track.",
    "mini": "A small part of a public dataset. Its figures are not those of the whole.",
    "hit@k": "The fraction of labels that are among a model's first k topics. turn_hit@k counts a turn if any of its "
    "labels is, and hard_hit@k counts only the labels outside the target.",
    "mrr": "The mean of 1 / the label's rank.",
    "ceiling": "The highest hit@1 possible. A turn may have several labels, or one outside the topic list.",
    "bleu, rare_f1": "The words, or pairs of words, that a reply shares with the true one.",
    "distinct": "The variety of the replies: the fraction of their words, pairs of words or whole texts that differ.",
    "ppl": "Perplexity: how unlikely the model finds the true reply, for each word. Lower is better.",
    "topic_rate": "The fraction of replies that mention a true topic.",
    "trivial baseline": "A simple rule, which a model should beat.",
    "copy head": "A learned bonus for the topics of the target and the path, the same for every model. "
    "Rows that have it are ranked among themselves.",
    "mask": "A shortlist of topics that a model ranks above all others.",
    "ablation": "A model trained again with one part removed or replaced.",
    "sweep": "A model trained again with other values of one setting.",
    "significant": "p < 0.05 in a paired test over test dialogues and seeds, after Holm's correction for the number "
    "of comparisons. A difference that is not significant may still be real.",
    "not tested": "A trained model with one seed gives no measure of its noise, so it has no test.",
    "interval": "The 95% interval, which is shown beneath each figure and is the line in a plot.",
}
SELF_PLAY_TERMS = {
    "self-play": "A model converses with a partner, from the opening of a test dialogue, and tries to reach a target. "
    "The caption of its leaderboard explains the metrics.",
    "exchange": "One reply of the model and the partner's answer to it.",
}
