import msgpack
import msgpack_numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from openpi_client import msgpack_numpy as openpi

from dreamserve.protocol.codec import as_array, pack, unpack
from tests.support.arbitrary import GOOD, check_any_frame, small_files, with_picture, with_prompt
from tests.support.checkpoints import open_model
from tests.support.episodes import DROID, RIGHT

NUMBERS = (
    arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes()
)
LIBRARIES = {"openpi": openpi, "msgpack-numpy": msgpack_numpy}


@pytest.fixture(scope="module")
def policy():
    return open_model(DROID)


@pytest.mark.parametrize("encoding", LIBRARIES)
@given(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, max_dims=5, max_side=4)))
def test_arrays_cross_both_ways_with_the_real_libraries(encoding, array):
    library = LIBRARIES[encoding]
    for crossed in (as_array("a", unpack(library.packb(array))), library.unpackb(pack(array, encoding))):
        assert (crossed.dtype, crossed.shape, crossed.tobytes()) == (array.dtype, array.shape, array.tobytes())


ARRAY_KEYS = st.sampled_from(["__ndarray__", "__npgeneric__", "nd", "data", "dtype", "type", "kind", "shape", "steps"])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=16)
    | st.sampled_from(["<f4", "|u1", "<U2", "|S3", "|O", "<c8", "reset", "infer", msgpack.ExtType(1, b"x")])
    | arrays.arrays(
        NUMBERS | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes(max_len=3),
        arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4) | st.sampled_from([(7,), (1,), (5, 6, 3)]),
    )
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=7) | st.dictionaries(ARRAY_KEYS, inner), max_leaves=8
)
KEYS = [*GOOD, RIGHT, "session_id", "session_ids", "endpoint", "seed", "sampling_params", "adapter", "return_video"]
KEYS += ["env_id", "env_ids", "reset", "priority"]


@settings(max_examples=600)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2), st.sampled_from([None, "reset"]))
def test_any_map_gives_a_valid_request_or_a_refusal(policy, changes, endpoint):
    check_any_frame(openpi.packb(GOOD | {"endpoint": endpoint} | changes), policy)


@settings(max_examples=300)
@given(st.binary(max_size=32), st.integers(0, 1300), st.integers(0, 1300))
def test_any_bytes_give_a_valid_request_or_a_refusal(policy, noise, start, length):
    good = openpi.packb(GOOD)
    assert check_any_frame(good, policy) == "infer"
    check_any_frame(noise, policy)
    check_any_frame(good[:start] + noise + good[start + length % 40 :], policy)


@settings(max_examples=200)
@given(st.sampled_from(small_files()), st.binary(max_size=8), st.integers(0, 700), st.integers(0, 8))
def test_any_damage_to_a_picture_gives_a_valid_request_or_a_refusal(policy, file, noise, start, length):
    start %= len(file)
    check_any_frame(with_picture(file[:start] + noise + file[start + length :]), policy)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["|", "&", "amp;", "#", "9", ";", "Ã©", " ", "<", "\uff06", "\0"]), max_size=6))
def test_any_repetitive_prompt_gives_a_valid_request_or_a_refusal(policy, parts):
    check_any_frame(with_prompt("".join(parts).encode()), policy)
