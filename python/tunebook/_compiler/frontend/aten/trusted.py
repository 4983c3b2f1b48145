"""The operators for which the ONNX exporter's own translation is used.

Each translation has been read, and is right for every value once ``decompositions`` and
``translations`` have had their turn. PyTorch decomposes any other operator, or else it is refused.
"""

from typing import Any

import torch

_ATEN = """
abs acos acosh add addcdiv addcmul asin asinh atan ceil cos cosh deg2rad div erf exp exp2
floor floor_divide fmod frac lerp linalg_cross log maximum minimum mul neg pow rad2deg reciprocal
remainder round rsqrt sin sinc sinh sqrt sub tan tanh trunc clamp clamp_max clamp_min

eq ge gt le lt ne isnan where masked_fill masked_scatter logical_and logical_not logical_or
logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor

celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu mish prelu _prelu_kernel relu relu6 selu
sigmoid silu softplus _softmax _log_softmax dropout native_dropout

addmm bilinear bmm dot einsum linear matmul mm mv convolution col2im im2col gru lstm
group_norm instance_norm layer_norm native_group_norm native_layer_norm native_batch_norm
_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training

avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool1d_with_indices
max_pool2d_with_indices max_pool3d_with_indices grid_sampler grid_sampler_2d
upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa

amax amin argmax argmin cumsum linalg_vector_norm logsumexp max mean min prod sum sort topk
nonzero bincount _unique _unique2 unique_dim

embedding gather index _unsafe_index index_put _unsafe_index_put index_select scatter scatter_add
scatter_reduce select select_scatter slice slice_scatter repeat_interleave

alias cat clone contiguous detach expand flatten flip lift_fresh_copy permute pixel_shuffle
pixel_unshuffle repeat reshape roll split split_with_sizes squeeze stack t transpose tril triu
unbind unflatten unfold unsafe_split unsqueeze view _unsafe_view _to_copy type_as
pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
replication_pad1d replication_pad2d replication_pad3d

arange linspace scalar_tensor fill full full_like new_full empty empty_like empty_strided new_empty
new_empty_strided ones ones_like new_ones zeros zeros_like new_zeros
blackman_window hann_window sym_size _local_scalar_dense

bernoulli normal_functional rand rand_like randint randint_like randn randn_like
fake_quantize_per_channel_affine fake_quantize_per_tensor_affine

complex conj _conj polar resolve_conj resolve_neg view_as_complex view_as_real
_fft_c2c _fft_c2r _fft_r2c stft
"""
_PRIMS = """
abs acos acosh add asin asinh atan atanh broadcast_in_dim ceil convert_element_type cos cosh
device_put div eq erf exp floor ge gt le log lt mul ne neg pow reshape round sin sinh sqrt squeeze
sub sum tan tanh transpose var where
"""
_NAMES = {
    *(f"aten::{name}" for name in _ATEN.split()),
    *(f"prims::{name}" for name in _PRIMS.split()),
    *(f"torchvision::{name}" for name in ("deform_conv2d", "nms", "roi_align")),
}
#: These are defined as ONNX's operators.
_NAMESPACES = "onnx", "onnx_symbolic", "quantized_decomposed"


def is_trusted(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return True  # control flow, or Python's arithmetic on sizes
    return target.namespace in _NAMESPACES or target.name().partition(".")[0] in _NAMES
