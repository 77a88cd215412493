"""The library's C structs. A test compares them with the headers."""

import ctypes
from ctypes import c_double, c_int32, c_int64
from typing import Any, NamedTuple

MAX_RANK = 8


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, c_int32) for name in ("dtype", "device_type", "device_index", "rank")),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    """Each run is a type, and the names of the next members that have it."""
    fields = [(member, kind) for kind, members in runs for member in members.split()]
    return type(name, (ctypes.Structure,), {"_fields_": [("size", ctypes.c_size_t), *fields]})


class Structs(NamedTuple):
    args: Any
    gradients: Any


STRUCTS = {
    "attention": Structs(
        _struct(
            "attentile_attention_args",
            (Tensor, "q k v out lse row_stats weights query_offsets key_ranges mask bias"),
            (Tensor, "alibi_slopes sinks dropout_seed"),
            (c_double, "scale softcap dropout_p"),
            (c_int64, "query_offset window_left window_right"),
            (c_int32, "has_scale has_query_offset has_window_left has_window_right"),
            (c_int32, "causal deterministic"),
            (c_int64, "batch_invariant"),
        ),
        _struct(
            "attentile_attention_gradients",
            (Tensor, "out lse weights q k v bias sinks alibi_slopes"),
        ),
    ),
    "linear_attention": Structs(
        _struct(
            "attentile_linear_attention_args",
            (Tensor, "q k v out denominators final_kv final_k_sum"),
            (Tensor, "log_decay key_lengths initial_kv initial_k_sum"),
            (c_double, "scale eps"),
            (c_int32, "has_scale has_eps causal normalize feature_map reserved"),
            (Tensor, "feature_log_decay cu_seqlens"),
        ),
        _struct(
            "attentile_linear_attention_gradients",
            (Tensor, "out final_kv final_k_sum q k v log_decay initial_kv initial_k_sum"),
            (Tensor, "feature_log_decay"),
        ),
    ),
    "delta_rule": Structs(
        _struct(
            "attentile_delta_rule_args",
            (Tensor, "q k v beta out final_state log_decay feature_log_decay cu_seqlens"),
            (Tensor, "initial_state"),
            (c_double, "scale"),
            (c_int32, "has_scale l2_norm"),
        ),
        _struct(
            "attentile_delta_rule_gradients",
            (Tensor, "out final_state q k v beta log_decay feature_log_decay initial_state"),
        ),
    ),
}
