// The checks that the delta rule shares with linear attention.
#pragma once

#include <cstdint>

#include "base/validation/validated_call.hpp"
#include "delta/problem.hpp"

namespace attentile::delta {

// Rounded to the type of the sums, a number outside its range would silently become 0 or infinite.
void require_within_sums(const char* name, double number, ElementType type);

// The last `exact_axes` axes must be those of `full`, since broadcasting would hide a mistake.
void require_last_axes(const Argument& argument, const Shape& full, int exact_axes);

void require_features(const Argument& k, const Argument& v, const char* condition = "");

// The batch's items, which must be within the extent; or those that `cu_seqlens` packs into one.
int64_t count_sequences(const Argument& cu_seqlens, const Shape& batch);

// The axes of a call's states before their features, from those that it would have if not packed.
Shape states_of(const Shape& batch_and_heads, const attentile_tensor& cu_seqlens);

// Of the tokens, and of the sequences times the heads.
void require_within_limits(const DeltaProblem& problem);

// For a tensor whose first axis, which counts sequences or slots, takes the place of the batch.
Layout listed_layout(const Argument& argument, int inner_axes);

// The rest look at values, and pass a tensor that is absent or empty. NaN passes too.
void check_offsets(const Argument& cu_seqlens, const OnHost& on_host, int64_t tokens);
void check_key_lengths(const Argument& key_lengths, const OnHost& on_host, int64_t keys);
void check_log_decay(const Argument& log_decay, const OnHost& on_host);

}  // namespace attentile::delta
