"""The operators that TensorRT's ONNX parser documents, with their types (onnx-tensorrt, docs/operators.md, 10.15)."""

from onnx_ir import DataType as T

_SINGLE_AND_HALF = frozenset({T.FLOAT, T.FLOAT16})
_FLOATS = _SINGLE_AND_HALF | {T.BFLOAT16}
_NUMBERS = _FLOATS | {T.INT32, T.INT64}
_ANY = _NUMBERS | {T.BOOL}
_QUANTISED = frozenset({T.INT8, T.INT4, T.FLOAT8E4M3FN, T.FLOAT4E2M1})

_GROUPS = {
    _FLOATS: """
        Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos
        Cosh CumSum Dropout Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
        GroupNormalization GRU HardSigmoid HardSwish Hardmax InstanceNormalization IsInf LayerNormalization LeakyRelu
        Log LogSoftmax LRN LSTM LpNormalization LpPool MatMul MaxPool MeanVarianceNormalization PRelu QuantizeLinear
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal Resize RMSNormalization RNN
        RotaryEmbedding Round Scan Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu
        Upsample""",
    _NUMBERS: """
        Abs Add ArgMax ArgMin DepthToSpace Div Equal Gelu Greater GreaterOrEqual IsNaN Less LessOrEqual Max Mean Min Mod
        Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare Relu Scatter ScatterElements ScatterND Shrink Sign SpaceToDepth Sub Sum TopK""",
    _ANY: """
        Concat Expand EyeLike Flatten Gather GatherElements GatherND Identity If Loop OneHot Reshape ReverseSequence
        Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    _ANY | {T.UINT8}: "Cast CastLike",
    _ANY | _QUANTISED: "Constant ConstantOfShape",
    _QUANTISED: "DequantizeLinear",
    _FLOATS | {T.INT32}: "TensorScatter",
    _SINGLE_AND_HALF: "BlackmanWindow DeformConv GridSample HammingWindow HannWindow Mish NonMaxSuppression NonZero "
    "RoiAlign",
    frozenset({T.FLOAT}): "STFT",
    frozenset({T.BOOL}): "And Not Or Xor",
}
TYPES = {name: types for types, names in _GROUPS.items() for name in names.split()}
"""Of the first input, or for those in `TYPED_BY_RESULT` of the first output."""
TYPED_BY_RESULT = {
    *("BlackmanWindow", "Constant", "ConstantOfShape", "HammingWindow", "HannWindow", "If", "Loop", "OneHot"),
    *("RandomNormal", "RandomUniform", "Where"),
}

_NO_DILATION: dict[str, set[int | str]] = {"dilations": {1}}
ATTRIBUTES: dict[str, dict[str, set[int | str]]] = {
    "Attention": {"softcap": {0}, "qk_matmul_output_mode": {0}, "left_window_size": {-1}, "right_window_size": {-1}},
    "AveragePool": _NO_DILATION,
    "LpPool": _NO_DILATION,
    "LSTM": {"input_forget": {0}, "layout": {0}},
    "MaxPool": _NO_DILATION,
    "Resize": {
        "antialias": {0},
        "coordinate_transformation_mode": {
            *("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
        },
        "keep_aspect_ratio_policy": {"stretch"},
        "mode": {"linear", "nearest"},
    },
    "ScatterElements": {"reduction": {"none"}},
    "ScatterND": {"reduction": {"none"}},
    "TensorScatter": {"axis": {-2, 2}, "mode": {"linear"}},
    "TopK": {"sorted": {1}},
}
"""The values that an attribute may have, where not all are documented."""
BUILD_ALL_THE_SAME = {("Resize", "mode"), ("TopK", "sorted")}
"""Attributes whose other values build too."""
NO_INTEGERS = {"Einsum", "Gemm", "MatMul", "MaxPool", "PRelu", "ReduceL2", "ReduceLogSumExp", "Resize"}
"""ONNX has them for integers too, which TensorRT refuses."""
SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
NOT_IN_EVERY_PARSER = {"DeformConv", "RoiAlign"}
"""They need a plugin, and TensorRT-RTX has none."""
RANKS = {
    "Attention": {4},
    "AveragePool": {4, 5},
    "GridSample": {4},
    "MaxPool": {4, 5},
    "TensorScatter": {4},
}
"""Of the first input."""
CONSTANT_INPUTS = {"CumSum": "axis", "OneHot": "depth"} | {
    name: "axes" for name in TYPES if name.startswith("Reduce") or name in ("Squeeze", "Unsqueeze")
}
"""The second input, which must be known at build time."""
ONE_OUTPUT = {"Attention", "LayerNormalization", "MaxPool"}
MOST_TOP_K = 3840
