"""Long texts are shortened before the tokenizer sees them, which changes no id."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfl.data.text import truncation
from tests.support.labelled import TEXT
from tests.support.releases import RELEASE_2

TEXTS = st.lists(st.sampled_from(["anna", "romes", "the", "zebra", "a,"]), min_size=1, max_size=90).map(" ".join)


@pytest.fixture(scope="module", params=["right", "left"])
def tokenizer(request):
    return transformers.AutoTokenizer.from_pretrained(RELEASE_2 / TEXT / "model", truncation_side=request.param)


@settings(max_examples=60)
@given(first=TEXTS, second=TEXTS, longest=st.integers(7, 24))
def test_a_shortened_pair_has_the_ids_that_transformers_gives_the_whole(tokenizer, first, second, longest):
    (short,) = truncation.shortened([(first, second)], tokenizer, longest)
    ours, theirs = (tokenizer(*pair, truncation=True, max_length=longest) for pair in (short, (first, second)))
    assert ours.input_ids == theirs.input_ids


def test_what_overflows_does_not_grow_with_the_product_of_two_lengths(tokenizer):
    (short,) = truncation.shortened([("anna saw " * 5000, "bob met " * 5000)], tokenizer, 128)
    (encoding,) = tokenizer([short], truncation=True, max_length=128).encodings
    assert 0 < len(encoding.overflowing) < 20
