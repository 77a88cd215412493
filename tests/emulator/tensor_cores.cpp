#include "emulator/tensor_cores.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>

#include "emulator/dropped_element.hpp"
#include "emulator/machine.hpp"
#include "emulator/warp_exchange.hpp"

namespace attentile::emulator {
namespace {

constexpr unsigned kWholeWarp = ~0U;
constexpr int kDepth = 16;
constexpr double kNoTerm = 1e300;  // beyond any element

// A warp's 16 rows of the left operand, and 8 columns of the right one.
using Left = std::array<std::array<double, kDepth>, 16>;
using Right = std::array<std::array<double, 8>, kDepth>;

template <typename Operands>
Operands& of_lane(void* const* operands, int lane) {
  if (operands[lane] == nullptr) fault("a matrix instruction lacks some of the warp's lanes");
  return *static_cast<Operands*>(operands[lane]);
}

void place_left(Left& left, Half type, int lane, const uint32_t* words) {
  for (int i = 0; i < 8; ++i) {
    const bool dropped = (words[i / 2] >> i % 2 * 16 & 0xffff) == kDroppedElement;
    left[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i / 4 * 8 + i % 2] =
        dropped ? kNoTerm : half_at(type, words[i / 2], i % 2);
  }
}

// d_of(lane) points to the lane's four values.
void multiply(const Left& left, const Right& right, bool accumulate, auto d_of) {
  for (int row = 0; row < 16; ++row) {
    std::array<double, 8> sums{};
    for (int k = 0; k < kDepth; ++k) {
      if (left[row][k] == kNoTerm) continue;
      for (int column = 0; column < 8; ++column) sums[column] += left[row][k] * right[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      float& d = d_of(row % 8 * 4 + column / 2)[row / 8 * 2 + column % 2];
      d = truncated(sums[column] + (accumulate ? d : 0));
    }
  }
}

struct MatrixMove {
  Transfer transfer;
  int count;
  uint32_t* words;
  uint32_t row_address;
};

void run_matrix_move(void* const* operands) {
  const MatrixMove& move = of_lane<MatrixMove>(operands, 0);
  for (int matrix = 0; matrix < move.count; ++matrix) {
    std::array<uint16_t*, 8> rows{};
    for (int row = 0; row < 8; ++row) {
      const uint32_t address = of_lane<MatrixMove>(operands, matrix * 8 + row).row_address;
      rows[row] = reinterpret_cast<uint16_t*>(shared_memory(address, 16, 16));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t& word = of_lane<MatrixMove>(operands, lane).words[matrix];
      const int row = lane / 4;
      const int column = lane % 4 * 2;
      if (move.transfer == Transfer::store) {
        std::memcpy(rows[row] + column, &word, sizeof(word));
      } else if (move.transfer == Transfer::store_transposed) {
        rows[column][row] = static_cast<uint16_t>(word);
        rows[column + 1][row] = static_cast<uint16_t>(word >> 16);
      } else if (move.transfer == Transfer::load) {
        std::memcpy(&word, rows[row] + column, sizeof(word));
      } else {
        word = rows[column][row] | static_cast<uint32_t>(rows[column + 1][row]) << 16;
      }
    }
  }
}

struct WarpProduct {
  Half type;
  float* d;
  const uint32_t* a;
  const uint32_t* b;
};

void run_warp_product(void* const* operands) {
  Left left;
  Right right;
  for (int lane = 0; lane < kLanes; ++lane) {
    const WarpProduct& own = of_lane<WarpProduct>(operands, lane);
    place_left(left, own.type, lane, own.a);
    for (int i = 0; i < 4; ++i) {
      right[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = half_at(own.type, own.b[i / 2], i % 2);
    }
  }
  multiply(left, right, true, [&](int lane) { return of_lane<WarpProduct>(operands, lane).d; });
}

// Eight neighbouring elements from (row, k) on: along k, or along the rows if `transposed`.
std::array<float, 8> read_vector(Half type, uint32_t descriptor, bool transposed, int row, int k) {
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t panel_bytes = (descriptor >> 16 & 0x3fff) * 16;
  const uint32_t offset =
      transposed ? row / 64 * panel_bytes + row % 64 * 2 + k * 128 : row * 128 + k * 2;
  std::array<uint32_t, 4> words{};
  std::memcpy(words.data(), shared_memory(swizzled(start + offset), 16, 16), sizeof(words));
  std::array<float, 8> values{};
  for (int i = 0; i < 8; ++i) values[i] = half_at(type, words[i / 2], i % 2);
  return values;
}

// Calls place(row, k, value) for eight rows of an operand in shared memory.
void read_rows(Half type, uint32_t descriptor, bool transposed, int first_row, auto place) {
  for (int vector = 0; vector < kDepth; ++vector) {
    const int row = transposed ? 0 : vector / 2;
    const int k = transposed ? vector : vector % 2 * 8;
    const auto values = read_vector(type, descriptor, transposed, first_row + row, k);
    for (int i = 0; i < 8; ++i) place(transposed ? i : row, transposed ? k : k + i, values[i]);
  }
}

// A warp's quarter of a wgmma, between its start and the wait for it.
struct StartedProduct {
  GroupProduct product;
  int first_row;
  Left left;
  std::array<float*, kLanes> d;

  void finish() {
    for (int rows = 0; rows < 16 && product.a_words == nullptr; rows += 8) {
      read_rows(product.type, product.a_descriptor, product.transpose_a, first_row + rows,
                [&](int row, int k, float value) { left[rows + row][k] = value; });
    }
    for (int columns = 0; columns < product.columns; columns += 8) {
      Right right;
      read_rows(product.type, product.b_descriptor, product.transpose_b, columns,
                [&](int column, int k, float value) { right[k][column] = value; });
      multiply(left, right, product.accumulate, [&](int lane) { return d[lane] + columns / 2; });
    }
  }
};

struct GroupOperands {
  const GroupProduct& product;
  std::shared_ptr<StartedProduct> started;
};

void gather_group_product(void* const* operands) {
  auto& [first, started] = of_lane<GroupOperands>(operands, 0);
  for (int lane = 0; lane < kLanes; ++lane) {
    const GroupProduct& own = of_lane<GroupOperands>(operands, lane).product;
    if (own.a_descriptor != first.a_descriptor || own.b_descriptor != first.b_descriptor) {
      fault("the lanes of a warp disagree on a wgmma descriptor");
    }
    started->d[lane] = own.d;
    if (own.a_words != nullptr) place_left(started->left, own.type, lane, own.a_words);
  }
}

}  // namespace

float half_at(Half type, uint32_t word, int index) {
  const auto bits = static_cast<uint16_t>(word >> index * 16);
  if (type == Half::bfloat16) return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | rest | 0x7f800000U);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

float truncated(double sum) {
  constexpr uint64_t kExtraBits = (uint64_t{1} << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & ~kExtraBits));
}

void move_matrices(Transfer transfer, int count, uint32_t* words, uint32_t row_address) {
  MatrixMove move{transfer, count, words, row_address};
  run_in_warp(kWholeWarp, run_matrix_move, &move);
}

void warp_product(Half type, float* d, const uint32_t* a, const uint32_t* b) {
  WarpProduct product{type, d, a, b};
  run_in_warp(kWholeWarp, run_warp_product, &product);
}

// Lane 0 keeps the warp's products in its queue, and works them out while the others wait.
void start_group_product(const GroupProduct& product) {
  GroupOperands operands{product, nullptr};
  if (position.thread.x % kLanes == 0) {
    operands.started = std::make_shared<StartedProduct>();
    operands.started->product = product;
    operands.started->first_row = static_cast<int>(position.thread.x / kLanes % 4 * 16);
    enqueue(Queue::products, [started = operands.started] { started->finish(); });
  }
  run_in_warp(kWholeWarp, gather_group_product, &operands);
}

void finish_group_products(int still_running) {
  exchange_bits(kWholeWarp, 0);
  finish_groups(Queue::products, still_running);
  exchange_bits(kWholeWarp, 0);
}

}  // namespace attentile::emulator
