"""Tests of the copy head in the models that mask topics or decode a topic sequence."""

from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bench.models.cg_nar import CGNAR
from bench.models.ckc import CKC
from bench.models.dkrn import DKRN
from bench.models.eccf import ECCF
from bench.models.kernel import Kernel
from bench.models.upcr import UPCR
from bench.scoring.ranking import compute_ranking_scores
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    ELK,
    FOX,
    build_tiny_data,
    make_dialogue,
    make_query,
    train_tiny_model,
)

DATA = build_tiny_data(
    [make_dialogue("ant", "bee", ["bee"]), make_dialogue("bee", "ant", ["bee"])] * 2, edges=[("ant", "bee", 1)]
)
QUERY = replace(make_query([CAT], [DOG], [], [ANT], target=[FOX]), rejected=(DOG,))


@cache
def get_trained_model(model_class, *, copy_head):
    return train_tiny_model(model_class, DATA, epochs=1, copy_head=copy_head)


@pytest.mark.parametrize("model_class", [DKRN, CKC, ECCF, CGNAR])
def test_mask_allows_all_path_topics_only_with_copy_head(model_class):
    default_mask, copy_head_mask = (
        get_trained_model(model_class, copy_head=copy_head).predict([QUERY]).allowed[0] for copy_head in (False, True)
    )
    assert default_mask[[BEE, FOX]].all()
    assert not default_mask[[CAT, DOG, ELK]].any()
    assert np.flatnonzero(copy_head_mask).tolist() == [ANT, BEE, CAT, DOG, FOX]


@pytest.mark.parametrize("model_class", [DKRN, CKC, ECCF, CGNAR, Kernel, UPCR])
def test_large_role_bonus_determines_top_topic(model_class):
    model = deepcopy(get_trained_model(model_class, copy_head=True))
    bonuses_by_topic = {FOX: [30, 0, 0, 0], ANT: [0, 30, 0, 0], CAT: [0, 0, 30, -30], DOG: [0, 0, 0, 30]}
    for expected_topic, bonuses in bonuses_by_topic.items():
        bias = model.network.copy_head.bias
        bias.data = bias.new_tensor(bonuses)
        assert compute_ranking_scores(model.predict([QUERY]))[0].argmax() == expected_topic


@pytest.mark.parametrize(("copy_head", "expected_count"), [(False, 0), (True, 1)])
def test_ckc_trains_on_label_allowed_only_by_copy_head(copy_head, expected_count):
    example = replace(DATA.train.examples[0], query=QUERY, labels=(CAT,))
    model = get_trained_model(CKC, copy_head=copy_head)
    assert len(model.encode_examples([example], DATA)["labels"]) == expected_count
