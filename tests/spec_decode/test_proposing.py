from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.engine.sequence import Sequence
from jaxinfer.runtime.chunks import STEP_DRAFTS
from jaxinfer.spec_decode.ngram import LONGEST, SHORTEST, Context
from jaxinfer.spec_decode.proposers import DrafterProposer
from jaxinfer.spec_decode.speculator import DraftingSpeculator


def context_of(tokens):
    context = Context()
    context.update(tokens[:3])
    context.update(tokens)
    return context


@given(st.lists(st.sampled_from([0, 0xD800, 248_000]), min_size=1, max_size=60))
def test_a_lookup_continues_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for length in range(SHORTEST, LONGEST + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = (tokens[max(matches)[1] :] * 5)[:5] if matches else []
    assert context_of(tokens).continuation(5) == expected
    assert not matches or context_of(tokens[:-1]).is_promising


def counts(rows, token_cost):
    sequences = [Sequence(None, [1], 0, 99) for _ in range(rows)]
    speculator = DraftingSpeculator(DrafterProposer(0), 4, token_cost)
    return [len(drafts) for drafts in speculator.propose(sequences).values()]


def test_a_larger_batch_gets_fewer_drafts():
    assert [counts(rows, 0.15)[:1] for rows in (1, 4, 8, 32)] == [[4], [3], [1], []]
    assert [sum(counts(rows, 0.01)) for rows in (16, 64, 65)] == [STEP_DRAFTS, STEP_DRAFTS, 0]
