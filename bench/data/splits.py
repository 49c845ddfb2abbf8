"""Creates and filters splits, so that no two of them have overlapping dialogues."""

import random
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

from bench.data.corpus import SPLITS, Dialogue
from bench.data.overlap import find_overlaps, get_duplicate_key, group_overlapping_dialogues
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.errors import BenchError

DialoguesBySplit = dict[str, list[Dialogue]]


def remove_overlaps(
    splits: Mapping[str, Sequence[Dialogue]], dataset_name: object, diagnostics: ParseDiagnostics
) -> DialoguesBySplit:
    """Return `splits` without the dialogues that overlap one in a later split, in the order train, valid, test.

    The test split is unchanged. The number of removed dialogues is reported in `diagnostics`.
    """
    entries = [(split, dialogue) for split in SPLITS for dialogue in splits.get(split, ())]
    removed_indices = {
        index
        for indices in find_overlaps([dialogue for _, dialogue in entries])
        for index in indices
        if entries[index][0] != entries[indices[-1]][0]
    }
    filtered_splits: DialoguesBySplit = {split: [] for split in reversed(SPLITS) if split in splits}
    for index, (split, dialogue) in enumerate(entries):
        if index not in removed_indices:
            filtered_splits[split].append(dialogue)
    for split, dialogues in filtered_splits.items():
        held_out_description = "the test split" if split == "valid" else "the valid or test split"
        if not dialogues:
            raise BenchError(
                f"{dataset_name}: every dialogue of the {split} split is also in {held_out_description}, whole or in "
                "part. Provide disjoint splits."
            )
        if removed_count := len(splits[split]) - len(dialogues):
            example = entries[min(index for index in removed_indices if entries[index][0] == split)][1]
            diagnostics.add_notice(
                f"Dropped {removed_count:,} of the {len(splits[split]):,} dialogues of the {split} split, such as "
                f"'{example.id}', because {held_out_description} has a copy or shares a passage."
            )
    return filtered_splits


def fill_missing_splits(
    splits: DialoguesBySplit, dataset_name: object, diagnostics: ParseDiagnostics
) -> DialoguesBySplit:
    """Return `splits` with each missing split sampled from the training split, with a fixed seed.

    Overlapping dialogues form one group, and a missing split gets about a tenth of the groups.
    """
    dialogues, missing_splits = splits["train"], [split for split in SPLITS if split not in splits]
    if not missing_splits:
        return splits
    groups = group_overlapping_dialogues(dialogues)
    if len(groups) <= len(missing_splits):
        raise BenchError(
            f"{dataset_name} has {len(groups)} different dialogue(s) to split. At least {len(missing_splits) + 1} are "
            "needed, since dialogues that share a passage are assigned to the same split. Add dialogues, or remove "
            "any example turns that all of them start with."
        )
    if len(splits) > 1:
        diagnostics.add_notice(
            f"There is no {missing_splits[0]} split, so a tenth of the training dialogues is used for it."
        )
    if overlap_count := len(dialogues) - len(groups):
        diagnostics.add_notice(
            f"{overlap_count:,} of the dialogues repeat an earlier one, whole or in part. They are kept in its split."
        )
    copies: dict[str | int, list[int]] = {}
    for index, dialogue in enumerate(dialogues):
        copies.setdefault(get_duplicate_key(dialogue) or index, []).append(index)
    # A group follows its first dialogue, so that an overlap changes the split of no other dialogue. If that leaves a
    # split with under half of its groups, the groups themselves are sampled.
    for units in list(copies.values()), groups:
        split_by_index = _sample_splits(units, missing_splits, len(dialogues))
        groups_by_split: dict[str, list[list[int]]] = {split: [] for split in (*missing_splits, "train")}
        for group in groups:
            groups_by_split["train" if 2 * len(group) > len(dialogues) else split_by_index[group[0]]].append(group)
        if all(20 * len(split_groups) >= len(groups) for split_groups in groups_by_split.values()):
            break
    return splits | {split: [dialogues[i] for i in sorted(chain(*groups))] for split, groups in groups_by_split.items()}


def _sample_splits(units: Sequence[list[int]], held_out_splits: Sequence[str], dialogue_count: int) -> dict[int, str]:
    """Return the split of each dialogue index in `units`. Each of `held_out_splits` gets a tenth of the units.

    A unit with most of the dialogues remains in the training split.
    """
    rng, split_size = random.Random(0), max(1, len(units) // 10)
    shuffled_units = sorted(units, key=lambda unit: (2 * len(unit) > dialogue_count, rng.random()))
    split_names = chain(*([split] * split_size for split in held_out_splits), repeat("train"))
    return {index: split for unit, split in zip(shuffled_units, split_names, strict=False) for index in unit}
