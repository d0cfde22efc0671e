import math

import pytest

from jaxinfer.speech.utterances import Break, by_utterance


@pytest.mark.parametrize(
    ("span", "limits"), [((8.2, 11.0), (10.0, math.inf)), ((7.0, 10.2), (0, 10.0))]
)
def test_a_segment_that_ends_in_a_pause_belongs_with_its_speech(span, limits):
    (part,) = by_utterance([], span, None, [Break(8.0, 10.0, 10.3)])
    assert part.limits == limits
