import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from potluck.peer.codecs.base import MalformedPartError
from potluck.peer.codecs.dense import Float16, Float32, Int8
from potluck.peer.codecs.sparse import BLOCK, Sparse
from potluck.peer.errors import DamagedError
from potluck.peer.optimizer.encoding import encode, select_with_torch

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
        largest = np.flatnonzero(sent)
        assert len(largest) == min(top_k, len(block))
        assert np.abs(block[sent == 0]).max(initial=0) <= 1.001 * np.abs(block[largest]).min()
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


def test_a_merge_of_many_keeps_the_largest_means_and_does_not_grow():
    codec, shares = Sparse(2), np.full(6, 1 / 6, np.float32)
    sent = np.zeros((6, BLOCK), np.float32)
    sent[:, 0], sent[range(6), range(1, 7)] = 4, -1
    sent[3:, 0], sent[range(3, 6), range(7, 10)] = 0, 0.001
    result, _ = codec.reduce(list(map(codec.encode, sent)), shares, BLOCK)
    merged = codec.decode_result(result, shares, BLOCK)
    assert np.count_nonzero(merged) == 8
    np.testing.assert_allclose(merged[:7], [4, -1, -1, -1, -1, -1, -1], rtol=0.15)

    codec, shares = Sparse(128), np.full(64, 1 / 64, np.float32)
    result, _ = codec.reduce([codec.encode(noise(seed)) for seed in range(64)], shares, SIZE)
    assert len(result) <= codec.most_bytes(SIZE, 64) == codec.most_bytes(SIZE, 4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_chooses_the_same_values_ties_and_all(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    codec = Sparse(128)
    for values in (noise(), np.sign(noise())):
        on_device = torch.from_numpy(values).to(device)
        assert codec.pack(select_with_torch(on_device, 128)) == encode(codec, on_device) == codec.encode(values)
        assert np.count_nonzero(codec.decode(codec.encode(values), SIZE)) == 3 * 128


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_never_encoded(codec, bad):
    with pytest.raises(DamagedError):
        encode(codec, torch.from_numpy(noise()).index_fill(0, torch.tensor(5000), bad))


def test_float16_is_within_half_a_step_down_to_its_subnormals():
    values = np.float32(2**14) * np.float32(-0.55) ** np.arange(64, dtype=np.float32)
    error = np.abs(Float16().decode(Float16().encode(values), 64) - values)
    assert (error <= np.abs(np.spacing(values.astype(np.float16))).astype(np.float32) * 0.501).all()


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
