"""Strategies that make bad files for a reader: damaged copies of a good one, and jumbles."""

from hypothesis import strategies as st


def _damaged(sample, changes):
    for start, length, replacement in changes:
        sample = sample[:start] + replacement + sample[start + length :]
    return sample


def bad_files(sample, fragments):
    """Draw the bytes of `sample` with up to three parts replaced, or cut short, or a jumble.

    The replacements and the jumble are made of `fragments`, which are pieces of the format's
    syntax, and of random bytes.
    """
    sample = sample if isinstance(sample, bytes) else sample.encode()
    piece = st.sampled_from([fragment.encode() for fragment in fragments]) | st.binary(max_size=3)
    position = st.sampled_from(range(len(sample) + 1))
    change = st.tuples(position, st.integers(0, 8), piece)
    return st.one_of(
        st.lists(change, min_size=1, max_size=3).map(lambda changes: _damaged(sample, changes)),
        position.map(lambda end: sample[:end]),
        st.lists(piece, max_size=25).map(b"".join),
    )
