"""The ops that tracelab knows, with their parameters and tags. Any other op is recorded too."""

from tracelab.ops.catalogue import FUNCTIONAL, METHOD, Kind, Tag, define

_NATIVE = ("torch", "aten")

# Calls that the recorder treats in a way of their own.
define("item tolist is_nonzero equal allclose", "input", Tag.READS_OUT, kind=Kind.EXTRACT)
define(
    "__bool__ __int__ __float__ __complex__ __index__ __contains__",
    "input",
    Tag.READS_OUT,
    kind=Kind.EXTRACT,
    homes=[METHOD],
)
define("numpy=__array__ __dlpack__", "input", Tag.READS_OUT, kind=Kind.EXPORT, homes=[METHOD])
define("as_tensor=asarray frombuffer from_numpy", "input", kind=Kind.IMPORT, homes=["torch"])
define("requires_grad_=requires_grad.setter", "input", Tag.KEEPS_NUMBERS, kind=Kind.FLAG)
define(
    "size shape __len__ dim ndim ndimension nelement stride dtype device __format__ is_contiguous",
    kind=Kind.SIZE,
    homes=[METHOD],
)
define(
    "requires_grad grad_fn is_leaf layout is_cuda is_cpu is_meta is_nested is_sparse",
    kind=Kind.SIZE,
    homes=[METHOD],
)
define("numel is_floating_point is_complex", kind=Kind.SIZE)
define("_set_grad_enabled", kind=Kind.IGNORE, homes=["torch"])
define(
    "__repr__ __hash__ __dir__ __reduce_ex__ __setstate__ _base _version grad.setter "
    "share_memory_ record_stream register_post_accumulate_grad_hook",
    kind=Kind.IGNORE,
    homes=[METHOD],
)
define(
    "data_ptr untyped_storage storage __cuda_array_interface__", kind=Kind.POINTER, homes=[METHOD]
)
define("_record_function_enter_new _record_function_exit", kind=Kind.IGNORE, homes=["profiler"])
define("backward", kind=Kind.BACKWARD, homes=["torch.autograd", METHOD])
define("autograd.grad", kind=Kind.GRAD, homes=["torch"])
define("multi_head_attention_forward", kind=Kind.OPEN, homes=[FUNCTIONAL])
define("register_hook", kind=Kind.HOOK, homes=[METHOD])
define("retain_grad", kind=Kind.RETAIN, homes=[METHOD])
define("grad", kind=Kind.GET_GRAD, homes=[METHOD])

# The same numbers in another form.
define("view reshape", "input shape", Tag.KEEPS_NUMBERS, Tag.RESHAPES)
define("view_as reshape_as", "input other", Tag.KEEPS_NUMBERS, Tag.RESHAPES, Tag.IGNORES_SECOND)
define("flatten ravel unflatten squeeze", "input dim", Tag.KEEPS_NUMBERS, Tag.RESHAPES)
define("unsqueeze", "input dim", Tag.KEEPS_NUMBERS, Tag.RESHAPES, Tag.ADDS_AXIS)
define("expand=broadcast_to", "input size", Tag.KEEPS_NUMBERS, Tag.ADDS_AXIS)
define("expand_as", "input other", Tag.KEEPS_NUMBERS, Tag.ADDS_AXIS, Tag.IGNORES_SECOND)
define("permute", "input dims", Tag.KEEPS_NUMBERS, Tag.PERMUTES)
define("transpose=swapaxes=swapdims", "input dim0 dim1", Tag.KEEPS_NUMBERS, Tag.PERMUTES)
define("movedim=moveaxis", "input source destination", Tag.KEEPS_NUMBERS, Tag.PERMUTES)
define("t T mT", "input", Tag.KEEPS_NUMBERS, Tag.PERMUTES)
define("contiguous clone type cpu cuda pin_memory", "input", Tag.KEEPS_NUMBERS)
define("float double half bfloat16 long int bool", "input", Tag.KEEPS_NUMBERS, homes=[METHOD])
define("to type_as", "input other", Tag.KEEPS_NUMBERS, Tag.IGNORES_SECOND)
define("grad", homes=["tracelab"])  # Reading `.grad` is an op only if the gradient is used.
define("edit", homes=["tracelab"])  # A rerun has changed this value.
define("receive", homes=["tracelab"])  # A batch arrives from a loader's worker.
define("alias transform", "input", Tag.KEEPS_NUMBERS, homes=["tracelab"])
define("detach data", "input", Tag.DETACHES)
define("tensor", "data", Tag.DETACHES, homes=["torch"])

# Parts and wholes.
define("getitem=__getitem__", "input index", Tag.SELECTS)
define("setitem=__setitem__", "input index value")
define("select index_select gather narrow", "input dim index", Tag.SELECTS)
define("take_along_dim", "input index dim", Tag.SELECTS)
define("masked_select", "input mask", Tag.SELECTS)
define("chunk split=split_with_sizes=tensor_split", "input size dim", Tag.SELECTS)
define("unbind", "input dim", Tag.SELECTS)
define("index", "input index", Tag.SELECTS, homes=["aten"])
define("cat=concat=concatenate stack", "tensors dim", Tag.JOINS)
define("roll", "input shifts dims")
define("flip", "input dims")
define("repeat=tile", "input repeats")
define("repeat_interleave", "input repeats dim")
define("view_as_real view_as_complex")
define("pad", "input pad mode value")
define("triu tril", "input diagonal")
define("scatter scatter_add index_add index_copy index_fill", "input dim index src")

# New tensors.
define("zeros_like ones_like full_like new_zeros new_ones new_full", "input", Tag.IGNORES_FIRST)
define("new_tensor", "input data", Tag.IGNORES_FIRST, Tag.DETACHES)
define("rand_like randn_like randint_like", "input", Tag.IGNORES_FIRST, Tag.RANDOM)
define("rand randn randint randperm normal bernoulli poisson", "input", Tag.RANDOM)
define("uniform_ normal_ random_ exponential_", "input", Tag.IGNORES_FIRST, Tag.RANDOM)
define("empty empty_strided resize_", "size", Tag.UNINITIALISED)
define("empty_like new_empty new_empty_strided", "input", Tag.UNINITIALISED, Tag.IGNORES_FIRST)
define("copy_ fill_ zero_", "input src", Tag.IGNORES_FIRST)
define("set_data=data.setter", "input src", Tag.IGNORES_FIRST, Tag.REBINDS)

# One element at a time.
_PAIRWISE = Tag.ELEMENTWISE, Tag.ARITHMETIC
define("add=__add__=__radd__=__iadd__ sub=subtract=__sub__=__isub__", "input other", *_PAIRWISE)
define("mul=multiply=__mul__=__rmul__=__imul__ rsub=__rsub__", "input other", *_PAIRWISE)
define("maximum minimum remainder=__mod__ lerp", "input other", *_PAIRWISE)
define(
    "div=divide=true_divide=__truediv__=__div__=__itruediv__=__idiv__ rdiv=__rdiv__=__rtruediv__ "
    "pow=__pow__=__ipow__ rpow=__rpow__",
    "input other",
    *_PAIRWISE,
    Tag.SINGULAR,
)
define("neg=__neg__ abs=__abs__ square exp expm1 sin cos", "input", Tag.ELEMENTWISE)
define(
    "log log2 log10 log1p sqrt rsqrt reciprocal acos=arccos asin=arcsin atanh logit atan2",
    "input",
    Tag.ELEMENTWISE,
    Tag.SINGULAR,
)
define(
    "eq=__eq__ ne=__ne__ gt=greater=__gt__ ge=__ge__ lt=less=__lt__ le=__le__ isclose isnan isinf "
    "isfinite logical_and=__and__ logical_or=__or__ logical_not=__invert__",
    "input other",
    Tag.ELEMENTWISE,
    Tag.COMPARISON,
)
define("round floor ceil trunc sign", "input", Tag.ELEMENTWISE, Tag.SATURATES, Tag.DISCRETE)
define("where", "condition input other", Tag.ELEMENTWISE, Tag.MASKS)
define("where", "input condition other", homes=[METHOD])
define("masked_fill", "input mask value", Tag.ELEMENTWISE, Tag.MASKS)
define("nan_to_num", "input", Tag.ELEMENTWISE)
define("clamp=clip clamp_min clamp_max", "input min max", Tag.ELEMENTWISE, Tag.SATURATES)
_ACTIVATION = Tag.ELEMENTWISE, Tag.ACTIVATION
define("leaky_relu prelu mish celu", "input", *_ACTIVATION)
define(
    "relu relu6 hardtanh hardsigmoid hardswish threshold=_threshold tanh gelu silu elu selu "
    "softplus hardshrink softshrink",
    "input",
    *_ACTIVATION,
    Tag.SATURATES,
)
define("sigmoid=expit", "input", *_ACTIVATION, Tag.SATURATES, Tag.PROBABILITIES)
define("logsigmoid=log_sigmoid", "input", *_ACTIVATION, Tag.LOG_PROBABILITIES)
define(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
    "input p training",
    Tag.DROPOUT,
    Tag.RANDOM,
)

# Along axes.
define("softmax softmin", "input dim", Tag.PROBABILITIES)
define("log_softmax", "input dim", Tag.LOG_PROBABILITIES)
define("sum mean nansum nanmean prod amax amin logsumexp", "input dim keepdim", Tag.REDUCTION)
define("max min median any all", "input dim keepdim", Tag.REDUCTION)
define("var", "input dim unbiased keepdim", Tag.REDUCTION)
define("std", "input dim unbiased keepdim", Tag.REDUCTION, Tag.SINGULAR)
define("norm=vector_norm", "input p dim keepdim", Tag.REDUCTION, Tag.SINGULAR)
define("argmax argmin", "input dim keepdim", Tag.REDUCTION, Tag.DISCRETE)
define("topk", "input k dim", Tag.DISCRETE)
define("nonzero argsort one_hot bucketize", "input", Tag.DISCRETE)
define("multinomial", "input", Tag.DISCRETE, Tag.RANDOM)
define("cumsum cumprod sort", "input dim")

# Layers.
define("linear", "input weight bias", Tag.MATRIX_PRODUCT)
define("matmul=__matmul__ mm bmm mv dot", "input other", Tag.MATRIX_PRODUCT)
define("addmm baddbmm", "bias input other", Tag.MATRIX_PRODUCT)
define("einsum", "equation", Tag.MATRIX_PRODUCT)
define("conv1d conv2d conv3d", "input weight bias stride padding dilation groups", Tag.CONVOLUTION)
define(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    "input weight bias stride padding output_padding groups",
    Tag.CONVOLUTION,
)
define(
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d",
    "input size",
    Tag.POOLING,
)
define(
    "scaled_dot_product_attention",
    "query key value attn_mask dropout_p is_causal",
    Tag.ATTENTION,
)
define(
    "_native_multi_head_attention",
    "input key value embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias mask "
    "need_weights average_attn_weights mask_type",
    Tag.FUSED,
)
define(
    "_transformer_encoder_layer_fwd",
    "input embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias use_gelu norm_first eps "
    "norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 ffn_weight_1 ffn_bias_1 ffn_weight_2 "
    "ffn_bias_2 mask mask_type",
    Tag.FUSED,
)
define(
    "lstm gru rnn_tanh rnn_relu",
    "input hx params has_biases num_layers dropout training bidirectional batch_first",
    Tag.RECURRENT,
)
define("embedding", "input weight padding_idx max_norm", Tag.EMBEDDING)
define("embedding_bag", "input weight offsets max_norm", Tag.EMBEDDING)
define("embedding embedding_bag", "weight input", homes=_NATIVE)
define("layer_norm", "input normalized_shape weight bias eps", Tag.NORMALISES)
define("rms_norm", "input normalized_shape weight eps", Tag.NORMALISES)
define("group_norm", "input num_groups weight bias eps", Tag.NORMALISES)
define("normalize", "input p dim eps", Tag.NORMALISES)
define(
    "batch_norm=native_batch_norm",
    "input running_mean running_var weight bias training momentum eps",
    Tag.NORMALISES,
)
define(
    "instance_norm",
    "input running_mean running_var weight bias use_input_stats momentum eps",
    Tag.NORMALISES,
)
define(
    "batch_norm=native_batch_norm",
    "input weight bias running_mean running_var training momentum eps",
    homes=_NATIVE,
)
define(
    "instance_norm",
    "input weight bias running_mean running_var use_input_stats momentum eps",
    homes=_NATIVE,
)
define("cosine_similarity", "input other dim")
define("dist", "input other")

# Losses.
define("cross_entropy nll_loss", "input target weight size_average ignore_index", Tag.LOSS)
define(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss hinge_embedding_loss "
    "multi_margin_loss multilabel_soft_margin_loss",
    "input target",
    Tag.LOSS,
)
define("cosine_embedding_loss margin_ranking_loss", "input other target", Tag.LOSS)
define("triplet_margin_loss", "input positive negative", Tag.LOSS)
define("ctc_loss", "input target input_lengths target_lengths blank", Tag.LOSS)
