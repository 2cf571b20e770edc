import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.peer.codecs.base import MalformedPartError
from potluck.peer.codecs.dense import Float16, Float32, Int8
from potluck.peer.codecs.sparse import BLOCK, Sparse
from potluck.peer.errors import DamagedError

CODECS = [Float32(), Float16(), Int8(), Sparse(128)]
SIZE = 2 * BLOCK + 640


def noise(seed=0, size=SIZE):
    return np.random.default_rng(seed).standard_normal(size).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1.0, 1e6, 1e30])
@pytest.mark.parametrize(("codec", "error"), [(Float32(), 0), (Float16(), 3e-4), (Int8(), 8e-3)])
def test_dense_error_is_the_same_at_every_scale(codec, error, scale):
    values = noise() * np.float32(scale)
    decoded = codec.decode(codec.encode(values), SIZE).astype(float)
    assert np.linalg.norm(decoded - values) <= error * np.linalg.norm(values.astype(float))


@pytest.mark.parametrize("codec", [Float16(), Int8()])
def test_a_large_tensor_does_not_flush_a_small_neighbour(codec):
    values = np.concatenate([noise(size=64) * 1e8, noise(size=64) * 1e-12]).astype(np.float32)
    np.testing.assert_allclose(codec.decode(codec.encode(values), 128)[64:], values[64:], atol=2e-14)


@pytest.mark.parametrize("codec", CODECS)
def test_zeros_stay_zeros(codec):
    assert not codec.decode(codec.encode(np.zeros(SIZE, np.float32)), SIZE).any()


def test_a_dense_result_is_the_weighted_mean():
    codec, shares = Float32(), np.array([0.25, 0.75], np.float32)
    result, _ = codec.reduce([codec.encode(noise(1)), codec.encode(noise(2))], shares, SIZE)
    np.testing.assert_allclose(codec.decode_result(result, shares, SIZE), 0.25 * noise(1) + 0.75 * noise(2), atol=1e-6)


@pytest.mark.parametrize("top_k", [1, 32, 128, 1000, 4096])
def test_sparse_sends_each_blocks_largest_in_four_levels(top_k):
    codec, values = Sparse(top_k), noise()
    data = codec.encode(values)
    assert len(data) <= codec.most_bytes(SIZE, 1)
    decoded = codec.decode(data, SIZE)
    for start in range(0, SIZE, BLOCK):
        block, sent = values[start : start + BLOCK], decoded[start : start + BLOCK]
        largest = sorted(np.argsort(-np.abs(block))[:top_k])
        assert list(np.flatnonzero(sent)) == largest
        assert (np.sign(sent[largest]) == np.sign(block[largest])).all()
        assert len(set(sent[largest])) <= 4
        assert np.abs(sent).sum() == pytest.approx(np.abs(block[largest]).sum(), rel=0.005)


def test_sparse_takes_under_nine_bits_a_value():
    size = 64 * BLOCK
    assert 8 * len(Sparse(128).encode(noise(size=size))) / (64 * 128) < 9


def test_sparse_averages_each_value_over_its_senders():
    codec, shares = Sparse(2), np.array([0.25, 0.75], np.float32)
    first, second = np.zeros((2, BLOCK), np.float32)
    first[[0, 1]], second[[1, 2]] = [2, 4], [8, -1]
    result, _ = codec.reduce([codec.encode(first), codec.encode(second)], shares, BLOCK)
    assert list(codec.decode_result(result, shares, BLOCK)[:4]) == [2, 0.25 * 4 + 0.75 * 8, -1, 0]


@pytest.mark.parametrize("codec", CODECS)
def test_a_reducer_names_the_sender_of_a_bad_part(codec):
    good = codec.encode(noise())
    for bad in (good[:-9], b"\xff" * len(good)):
        with pytest.raises(MalformedPartError) as refusal:
            codec.reduce([good, bad], np.array([0.5, 0.5], np.float32), SIZE)
        assert refusal.value.sender == 1


@pytest.mark.parametrize("codec", CODECS)
@given(edits=st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), max_size=8), cut=st.integers(0, 3))
def test_damaged_bytes_give_finite_values_or_a_refusal(codec, edits, cut):
    data = bytearray(codec.encode(noise()))
    for position, byte in edits:
        data[position % len(data)] = byte
    with contextlib.suppress(DamagedError):
        decoded = codec.decode(bytes(data[: len(data) - cut]), SIZE)
        assert decoded.shape == (SIZE,)
        assert np.isfinite(decoded).all()
