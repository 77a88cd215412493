// Lines up the keys of a block's lists, and marks the rows that see each.
#include <cstdint>

#include "attention/sparse/cpu/listed_keys.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// Neighbouring rows of one granule, from which the same keys are hidden.
struct Sight {
  int64_t begin;  // not a Span, whose array would be zeroed for each block
  int64_t end;
  const Boolean* mask;  // null if there is none
  int64_t granule;
  uint32_t rows;

  Span keys() const { return {begin, end}; }
};

class Sights {
 public:
  Sights(const Block& block, const int64_t* begins, const int64_t* ends) {
    const TensorRows mask = ATTENTILE_OPERAND(block.call(), mask, block.item());
    mask_stride_ = mask.layout().column;
    for (int64_t row = 0; row < block.rows(); ++row) {
      const Sight sight{begins[row], ends[row],
                        mask.present() ? block.row_of(mask, row).as<Boolean>() : nullptr,
                        row / kCpuRowGranule, 1U << row % kCpuRowGranule};
      Sight* const last = count_ == 0 ? nullptr : &sights_[count_ - 1];
      if (last != nullptr && last->granule == sight.granule && last->mask == sight.mask &&
          last->begin == sight.begin && last->end == sight.end) {
        last->rows |= sight.rows;
        continue;
      }
      sights_[count_++] = sight;
      any_ = any_.bounding_range(sight.keys());
      all_ = all_.intersect(sight.keys());
      masks_differ_ = masks_differ_ || sight.mask != sights_[0].mask;
    }
  }

  // No row sees a key outside these.
  Span any() const { return any_; }
  bool differ() const { return masks_differ_ || all_.size() < any_.size(); }

  bool share_a_mask() const { return !masks_differ_ && sights_[0].mask != nullptr; }
  bool shared_mask_keeps(int64_t key) const { return keeps(sights_[0], key); }

  // Fills in the words of a run of keys that a shared mask keeps.
  void mark(Span run, uint32_t* words, int64_t pitch) const {
    const bool seen_by_all = !masks_differ_ && all_.covers(run.begin, run.size());
    for (int64_t granule = 0; granule <= sights_[count_ - 1].granule; ++granule) {
      for (int64_t at = 0; at < run.size(); ++at)
        words[granule * pitch + at] = seen_by_all ? ~0U : 0;
    }
    for (int64_t index = 0; !seen_by_all && index < count_; ++index) {
      const Sight& sight = sights_[index];
      const Span keys = run.intersect(sight.keys());
      if (!keys.empty()) add(sight, keys, words + sight.granule * pitch + (keys.begin - run.begin));
    }
  }

 private:
  bool keeps(const Sight& sight, int64_t key) const {
    return sight.mask[key * mask_stride_] != Boolean{};
  }

  void add(const Sight& sight, Span keys, uint32_t* words) const {
    const bool masked = masks_differ_;
    const VectorBits<float> rows = VectorBits<float>{} + sight.rows;
    for (; (!masked || mask_stride_ == 1) && keys.size() >= kLanes<float>;
         keys.begin += kLanes<float>, words += kLanes<float>) {
      const Vector<float> kept =
          masked ? load_widened<float>(sight.mask + keys.begin) : splat(1.0F);
      store(words, kept == 0 ? load(words) : load(words) | rows);
    }
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      *words++ |= sight.rows * static_cast<uint32_t>(!masked || keeps(sight, key));
    }
  }

  Sight sights_[kCpuMaxBlockRows];
  int64_t count_ = 0;
  int64_t mask_stride_;
  Span any_;
  Span all_{0, INT64_MAX};
  bool masks_differ_ = false;
};

// Writes the keys at some of a list's places, of which each entry has block_keys, if they are
// `wanted`. Returns their number.
int64_t expand(const GivenLists lists, int64_t start, Span places, Span wanted, int64_t* keys) {
  const int64_t size = lists.shape.block_keys;
  int64_t count = 0;
  if (size == 1) {
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t key = lists.entry(start, place);
      keys[count] = key;
      count += static_cast<int64_t>(key >= wanted.begin) & static_cast<int64_t>(key < wanted.end);
    }
    return count;
  }
  for (int64_t index = places.begin / size; index * size < places.end; ++index) {
    const int64_t entry = lists.entry(start, index);
    if (entry < 0) continue;
    const int64_t shift = (entry - index) * size;
    const Span some = places.intersect({index * size, (index + 1) * size});
    const Span run = wanted.intersect({some.begin + shift, some.end + shift});
    for (int64_t key = run.begin; key < run.end; ++key) keys[count++] = key;
  }
  return count;
}

template <typename Keeps>
int64_t keep_if(int64_t* keys, int64_t count, const Keeps& keeps) {
  int64_t kept = 0;
  for (int64_t at = 0; at < count; ++at) {
    const int64_t key = keys[at];
    keys[kept] = key;
    kept += static_cast<int64_t>(keeps(key));
  }
  return kept;
}

// Keys are dealt in short runs, so that even one popular block is shared among the parts.
int64_t keep_part(const GivenLists& lists, KeyShare share, int64_t* keys, int64_t count) {
  const int shift = lists.shape.block_keys >= 16 ? 4 : 0;
  return keep_if(keys, count, [=](int64_t key) {
    return static_cast<int64_t>(hash_of(key >> shift, 32)) * share.parts >> 32 == share.part;
  });
}

int64_t start_of_list(const Block& block, int64_t row) {
  const GivenLists& lists = *block.call().lists;
  return lists.start_of(block.call().problem, block.item(), block.head(row),
                        block.query(row) / lists.shape.block_queries);
}

// The rows of a block that list each key of a range.
class MergedLists {
 public:
  MergedLists(const Block& block, Span range, int64_t worker)
      : block_(block),
        lists_(*block.call().lists),
        range_(range),
        listing_{scratch(worker, lists_.plan.listing_rows), lists_.plan.positions},
        repeats_{{scratch(worker, lists_.plan.repeating_rows), lists_.plan.positions},
                 scratch(worker, lists_.plan.repeats),
                 range.begin} {}

  // Writes the keys that any row lists, in order, and returns their number.
  int64_t merge(int64_t* keys) {
    clear(listing_);
    const int64_t size = lists_.shape.block_queries;
    for (int64_t first = 0, end = 1; first < block_.rows(); first = end++) {
      while (end < block_.rows() && end % kCpuRowGranule != 0 &&
             block_.query(end) / size == block_.query(first) / size)
        ++end;
      add({first, end}, keys,
          expand(lists_, start_of_list(block_, first), {0, lists_.plan.keys}, range_, keys));
    }
    for (int64_t key = range_.begin; key < range_.end; ++key) keys[key - range_.begin] = key;
    return keep_if(keys, range_.size(), [&](int64_t key) {
      uint32_t rows = 0;
      for (int64_t row = 0; row < block_.rows(); row += kCpuRowGranule) {
        rows |= listing_.of_row(row)[key - range_.begin];
      }
      return rows != 0;
    });
  }

  void hide_unlisted(const int64_t* keys, int64_t count, RowBits seeing) const {
    for (int64_t row = 0; row < block_.rows(); row += kCpuRowGranule) {
      uint32_t* const words = seeing.of_row(row);
      const uint32_t* const listing = listing_.of_row(row);
      for (int64_t at = 0; at < count; ++at) words[at] &= listing[keys[at] - range_.begin];
    }
  }

  bool has_repeats() const { return has_repeats_; }
  Repeats repeats() const { return repeats_; }

 private:
  uint32_t* scratch(int64_t worker, int64_t offset) const {
    return list_scratch_at<uint32_t>(block_.call(), worker, offset);
  }

  void clear(RowBits bits) const {
    for (int64_t row = 0; row < block_.rows(); row += kCpuRowGranule) {
      fill_zeros(bits.of_row(row), range_.size());
    }
  }

  // The rows lie in one granule, and share their list.
  void add(Span rows, const int64_t* keys, int64_t count) {
    const uint32_t bits = RowBits::bits_for(rows.begin, rows.size());
    uint32_t* const words = listing_.of_row(rows.begin);
    const int64_t first_key = range_.begin;
    for (int64_t at = 0; at < count; ++at) {
      const int64_t key = keys[at] - first_key;
      if ((words[key] & bits) != 0) [[unlikely]]
        repeat(rows, bits, key);
      words[key] |= bits;
    }
  }

  void repeat(Span rows, uint32_t bits, int64_t key) {
    if (!has_repeats_) clear(repeats_.rows);
    has_repeats_ = true;
    uint32_t& word = repeats_.rows.of_row(rows.begin)[key];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      uint32_t& count = repeats_.counts[row * repeats_.rows.pitch + key];
      count = (word & bits) == 0 ? 2 : count + 1;
    }
    word |= bits;
  }

  const Block& block_;
  const GivenLists& lists_;
  Span range_;
  RowBits listing_;  // by key, from the range's first on
  Repeats repeats_;
  bool has_repeats_ = false;
};

}  // namespace

void ListedKeys::line_up(const Block& block, const int64_t* begins, const int64_t* ends,
                         KeyShare share, int64_t worker) {
  const AttentionCall& call = block.call();
  const GivenLists& lists = *call.lists;
  const Sights sights(block, begins, ends);
  if (sights.any().empty()) return;
  int64_t* const keys = listed_keys_of(call, worker);
  MergedLists merged(block, sights.any().intersect(share.window), worker);
  count_ = lists.plan.merged
               ? merged.merge(keys)
               : expand(lists, start_of_list(block, 0), share.window, sights.any(), keys);
  if (share.parts > 1) count_ = keep_part(lists, share, keys, count_);
  if (sights.share_a_mask()) {
    count_ = keep_if(keys, count_, [&](int64_t key) { return sights.shared_mask_keeps(key); });
  }
  if (count_ == 0) return;
  for (int64_t at = count_; at < count_ + kRowsAhead; ++at) keys[at] = keys[count_ - 1];
  if (!sights.differ() && !lists.plan.merged) return;

  seeing_ = {list_scratch_at<uint32_t>(call, worker, lists.plan.seeing_rows), lists.plan.positions};
  for (int64_t first = 0, end = 1; first < count_; first = end++) {
    while (keys[end] == keys[end - 1] + 1) ++end;  // the padding stops it
    sights.mark({keys[first], keys[end - 1] + 1}, seeing_.words + first, seeing_.pitch);
  }
  if (lists.plan.merged) merged.hide_unlisted(keys, count_, seeing_);
  if (!merged.has_repeats()) return;
  keys_ = keys;
  repeats_ = merged.repeats();
}

}  // namespace attentile::cpu::ATTENTILE_ISA
