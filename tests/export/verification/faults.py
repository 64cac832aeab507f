"""Faults to plant in a three-layer decoder, each with the layer and the stage that the gate must name."""

import numpy as np
import onnx_ir as ir

from mdha.runtime.graph.editing import Builder, add_weight, append, array_of, values_of

GRAPH_FAULTS = {}


def fault(layer, stage, faults=GRAPH_FAULTS):
    def register(plant):
        faults[plant.__name__] = (plant, layer, stage)

    return register


def before(model, name, op_type, skip=0):
    """The nearest node of this type before the tensor `name`."""
    nodes = list(model.graph)
    earlier = nodes[nodes.index(values_of(model)[name].producer()) :: -1]
    return [node for node in earlier if node.op_type == op_type][skip]


def change(node, index, function):
    node.replace_input_with(index, add_weight(node.graph, "faulty", np.array(function(array_of(node.inputs[index])))))


def through(node, index, op_type, *operands):
    op = Builder()
    node.replace_input_with(index, op(op_type, node.inputs[index], *operands))
    op.insert_before(node, "fault")


def swap(first, second):
    uses = [(use, new) for old, new in ((first, second), (second, first)) for use in old.uses()]
    for (node, index), new in uses:
        node.replace_input_with(index, new)


@fault(1, "convolution")
def reversed_taps(model):
    change(before(model, "layers.1.convolution", "Conv"), 1, lambda taps: taps[..., ::-1].copy())


@fault(2, "convolution")
def another_layers_taps(model):
    taps = before(model, "layers.0.convolution", "Conv").inputs[1]
    before(model, "layers.2.convolution", "Conv").replace_input_with(1, taps)


@fault(1, "convolution")
def convolution_bias_dropped(model):
    change(before(model, "layers.1.convolution", "Conv"), 2, np.zeros_like)


@fault(1, "convolution")
def convolution_state_dropped(model):
    through(before(model, "layers.1.convolution", "Concat"), 0, "Mul", np.float32(0))


@fault(2, "convolution")
def convolution_state_shifted_by_one(model):
    change(before(model, "layers.2.conv.next", "Add"), 1, lambda offsets: offsets - 1)


@fault(0, "convolution")
def convolution_state_reversed(model):
    change(before(model, "layers.0.conv.next", "Add"), 1, lambda offsets: offsets[:, ::-1].copy())


@fault(1, "convolution")
def padding_in_the_window(model):
    rows = before(model, "layers.1.conv.next", "Add")
    change(rows, 1, lambda offsets: offsets - 2)
    through(rows, 0, "Mul", 0)


@fault(1, "attention")
def keys_and_values_swapped(model):
    swap(*before(model, "layers.1.attention", "Split").outputs[1:])


@fault(2, "attention")
def queries_and_keys_swapped(model):
    swap(*before(model, "layers.2.attention", "Split").outputs[:2])


@fault(1, "attention")
def caches_swapped_when_read(model):
    swap(*before(model, "layers.1.attention", "Attention").inputs[1:3])


@fault(2, "attention")
def another_layers_cache(model):
    before(model, "layers.2.attention", "Slice").replace_input_with(0, values_of(model)["layers.0.value.next"])


@fault(1, "attention")
def wrong_scale(model):
    before(model, "layers.1.attention", "Attention").attributes.add(ir.AttrFloat32("scale", 64**-0.5))


@fault(0, "attention")
def mask_off_by_one(model):
    through(before(model, "layers.0.attention", "LessOrEqual"), 1, "Add", 1)


@fault(2, "attention")
def mask_dropped(model):
    before(model, "layers.2.attention", "Attention").replace_input_with(3, None)


@fault(1, "attention")
def cache_written_one_late(model):
    through(before(model, "layers.1.key.next", "TensorScatter"), 2, "Add", 1)


@fault(1, "attention")
def heads_interleaved(model):
    before(model, "layers.1.attention", "Transpose").attributes.add(ir.AttrInt64s("perm", [0, 2, 3, 1]))


@fault(None, "embedding")
def position_off_by_one(model):
    places = before(model, "embedding_sum", "Min").outputs[0]
    lookup = next(node for node in places.consumers() if node.op_type == "Gather")
    for node in [node for node in places.consumers() if node.op_type == lookup.op_type]:
        through(node, 1, "Sub", 1)


@fault(1, "feed-forward")
def relu_for_squared_relu(model):
    op, square = Builder(), before(model, "layers.1.feed_forward", "Mul")
    op.replace(square, [op("Identity", square.inputs[0])])


@fault(0, "feed-forward")
def gelu_for_relu(model):
    before(model, "layers.0.feed_forward", "Relu").op_type = "Gelu"


@fault(2, "feed-forward")
def feed_forward_bias_dropped(model):
    change(before(model, "layers.2.feed_forward", "Add"), 1, np.zeros_like)


@fault(1, "projection")
def projection_bias_doubled(model):
    change(before(model, "layers.1.projection", "Add"), 1, lambda bias: 2 * bias)


@fault(0, "projection")
def wrong_norm_epsilon(model):
    before(model, "layers.0.projection", "LayerNormalization").attributes.add(ir.AttrFloat32("epsilon", 1e-3))


@fault(1, "projection")
def one_wrong_quantisation_scale(model):
    """In fp32, the block of weights that the scale would cover."""
    product = before(model, "layers.1.projection", "MatMul")
    node = product.inputs[1].producer() or product
    change(node, 1, lambda values: values * np.where(np.arange(values.shape[1]) == 5, 8, 1).astype(np.float32))


@fault(1, "feed-forward")
def nan_weight(model):
    change(before(model, "layers.1.feed_forward", "Add"), 1, lambda bias: np.r_[bias[1:], np.float32("nan")])


@fault(None, "head")
def logits_scaled(model):
    append(
        values_of(model)["logits"].producer(),
        "Mul",
        add_weight(model.graph, "factor", np.array(1.1, np.float32)),
    )


@fault(None, "head")
def logits_of_the_first_position(model):
    through(before(model, "logits", "GatherND"), 1, "Mul", 0)
