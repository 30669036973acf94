from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_server.common.raw_strings import pack_strings, unpack_strings


@settings(derandomize=True, database=None, max_examples=50)
@given(st.lists(st.binary(max_size=6), max_size=5))
def test_strings_come_back_and_any_cut_shows(strings):
    data = pack_strings(strings)
    assert unpack_strings(data) == (strings, len(data))
    ends = {len(pack_strings(strings[:count])): count for count in range(len(strings) + 1)}
    for size in range(len(data)):
        if size in ends:
            whole = strings[: ends[size]], size
            assert unpack_strings(data[:size]) == unpack_strings(data, ends[size]) == whole
        else:
            assert unpack_strings(data[:size])[1] > size
