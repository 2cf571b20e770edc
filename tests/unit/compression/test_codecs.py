import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from potluck.peer.compression.base import MalformedPartError, squares
from potluck.peer.compression.dense import Float16, Float32, Int8
from potluck.peer.compression.merging import Merge, Weights
from potluck.peer.compression.sparse import BLOCK, Sparse
from potluck.peer.errors import DamagedError

CODECS = [Float32(), Float16(), Int8(), Sparse(128)]
SIZE = 2 * BLOCK + 640


def noise(seed=0, size=SIZE):
    return np.random.default_rng(seed).standard_normal(size).astype(np.float32)


def encode(codec, values):
    return codec.encode(torch.from_numpy(values))


def round_trip(codec, values):
    return codec.decode(encode(codec, values), len(values)).numpy()


def merge_of(codec):
    return Merge(codec, Sparse(min(4 * codec.top_k, BLOCK)), 4) if isinstance(codec, Sparse) else Merge(codec)


def merged(codec, contributions, shares, scales=(), **how):
    """The result's bytes, and its values."""
    merge, size, weights = merge_of(codec), len(contributions[0]), Weights(shares, scales)
    reduced = merge.reduce([encode(codec, values) for values in contributions], weights, size)
    values = merge.values([reduced.part], weights, [size], lambda tensor: tensor, **how)
    assert reduced.squares == pytest.approx(merge.measure(reduced.part, weights, size), rel=1e-3)
    assert how or squares(values) <= 1.001 * reduced.squares
    assert len(reduced.part) <= merge.result_bytes(size, len(shares))
    return reduced.part, values.numpy()


@pytest.mark.parametrize("senders", [2, 5])
@pytest.mark.parametrize("codec", CODECS)
def test_a_contribution_that_is_scaled_down_merges_as_if_it_had_been_sent_so(codec, senders):
    first, *others = map(noise, range(senders))
    shares, scales = [1 / senders] * senders, [1 / 1024] + [1.0] * len(others)
    scaled = merged(codec, [first * 1024, *others], shares, scales)[1]
    np.testing.assert_allclose(scaled, merged(codec, [first, *others], shares)[1], atol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1.0, 1e6, 1e30])
@pytest.mark.parametrize(("codec", "error"), [(Float32(), 0), (Float16(), 3e-4), (Int8(), 8e-3)])
def test_dense_error_is_the_same_at_every_scale(codec, error, scale):
    values = noise() * np.float32(scale)
    decoded = round_trip(codec, values).astype(float)
    assert np.linalg.norm(decoded - values) <= error * np.linalg.norm(values.astype(float))


@pytest.mark.parametrize("codec", [Float16(), Int8()])
def test_a_large_tensor_does_not_flush_a_small_neighbour(codec):
    values = np.concatenate([noise(size=64) * 1e8, noise(size=64) * 1e-12]).astype(np.float32)
    np.testing.assert_allclose(round_trip(codec, values)[64:], values[64:], atol=2e-14)


@pytest.mark.parametrize("codec", CODECS)
def test_zeros_stay_zeros(codec):
    assert not round_trip(codec, np.zeros(SIZE, np.float32)).any()


def test_a_dense_result_is_the_weighted_mean():
    _, mean = merged(Float32(), [noise(1), noise(2)], [0.25, 0.75])
    np.testing.assert_allclose(mean, 0.25 * noise(1) + 0.75 * noise(2), atol=1e-6)


@pytest.mark.parametrize("codec", CODECS)
def test_parts_are_the_same_whether_they_are_made_and_read_together_or_apart(codec):
    values = torch.from_numpy(noise())
    parts, sizes = list(codec.pack(codec.quantize(values), BLOCK)), [BLOCK, BLOCK, 640]
    assert parts == [codec.encode(piece) for piece in values.split(BLOCK)]
    together = codec.dequantize(codec.unpack(parts, sizes))
    assert torch.equal(together, torch.cat(list(map(codec.decode, parts, sizes))))
    assert torch.equal(together, codec.dequantize(codec.quantize(values)))


@pytest.mark.parametrize("top_k", [1, 32, 128, 1000, 4096])
def test_sparse_sends_each_blocks_largest_in_four_levels(top_k):
    codec, values = Sparse(top_k), noise()
    assert len(encode(codec, values)) <= codec.most_bytes(SIZE)
    decoded = round_trip(codec, values)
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
    assert 8 * len(encode(Sparse(128), noise(size=size))) / (64 * 128) < 9


def test_a_sparse_value_counts_by_its_senders_share():
    first, second = np.zeros((2, BLOCK), np.float32)
    first[[0, 1]], second[[1, 2]] = [2, 4], [8, -1]
    assert list(merged(Sparse(2), [first, second], [0.25, 0.75])[1][:4]) == [0.5, 0.25 * 4 + 0.75 * 8, -0.75, 0]
    as_in_protocol_1 = merged(Sparse(2), [first, second], [0.25, 0.75], over_senders=True)[1]
    assert list(as_in_protocol_1[:4]) == [2, 0.25 * 4 + 0.75 * 8, -1, 0]


@pytest.mark.parametrize("senders", [2, 4, 16])
def test_a_sender_with_a_tiny_share_has_as_tiny_a_part_in_the_result(senders):
    own, *others = map(noise, range(senders))
    shares = [1e-4] + [(1 - 1e-4) / len(others)] * len(others)
    results = [merged(Sparse(128), [sign * own, *others], shares)[1] for sign in (1, -1)]
    sent = round_trip(Sparse(128), own)
    assert abs((results[0] - results[1]) @ sent) / 2 < 1e-3 * sent @ sent


@pytest.mark.parametrize("codec", CODECS)
def test_a_reducer_compares_each_contribution_with_the_others(codec):
    sent = [noise(1) + noise(9), noise(2) + noise(9), noise(3) - noise(9)]
    first, second, third = (round_trip(codec, each).astype(float) for each in sent)
    weights = Weights([1 / 3] * 3, probes=[2.0, 1.0, 0.0])
    products = merge_of(codec).reduce([encode(codec, each) for each in sent], weights, SIZE).products
    assert products == pytest.approx([first @ second, 2 * second @ first, third @ (2 * first + second)], rel=1e-3)


def test_a_merge_of_many_keeps_what_they_confirm_and_does_not_grow():
    sent = np.zeros((10, BLOCK), np.float32)
    sent[:, 0], sent[range(10), range(1, 11)] = 1, -2
    _, means = merged(Sparse(2), sent, [0.1] * 10)
    assert np.count_nonzero(means) == 8
    assert (means[0], means.min()) == pytest.approx((1, -0.2), rel=0.01)

    many, four = (merged(Sparse(128), list(map(noise, range(n))), [1 / n] * n)[0] for n in (64, 4))
    assert len(many) <= len(four)


def test_sparse_breaks_ties():
    assert np.count_nonzero(round_trip(Sparse(128), np.sign(noise()))) == 3 * 128


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_told_from_one_whose_square_is_not(bad):
    values = torch.from_numpy(noise()) * 1e30
    assert squares(values) == 1e100
    with pytest.raises(DamagedError):
        squares(values.index_fill(0, torch.tensor(5000), bad))


def test_float16_is_within_half_a_step_down_to_its_subnormals():
    values = np.float32(2**14) * np.float32(-0.55) ** np.arange(64, dtype=np.float32)
    error = np.abs(round_trip(Float16(), values) - values)
    assert (error <= np.abs(np.spacing(values.astype(np.float16))).astype(np.float32) * 0.501).all()


@pytest.mark.parametrize("codec", CODECS)
def test_a_reducer_names_the_sender_of_a_bad_part(codec):
    good = encode(codec, noise())
    for bad in (good[:-9], b"\xff" * len(good)):
        with pytest.raises(MalformedPartError) as refusal:
            merge_of(codec).reduce([good, bad], Weights([0.5, 0.5]), SIZE)
        assert refusal.value.sender == 1


@pytest.mark.parametrize("codec", CODECS)
@given(edits=st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), max_size=8), cut=st.integers(0, 3))
def test_damaged_bytes_give_finite_values_or_a_refusal(codec, edits, cut):
    data, merge = bytearray(encode(codec, noise())), merge_of(codec)
    for position, byte in edits:
        data[position % len(data)] = byte
    with contextlib.suppress(DamagedError):
        result = merge.reduce([bytes(data[: len(data) - cut])], Weights([1.0]), SIZE).part
        decoded = merge.values([result], Weights([1.0]), [SIZE], lambda tensor: tensor)
        assert decoded.shape == (SIZE,)
        assert decoded.isfinite().all()
