// An arithmetic for panels, on a processor with two adders beside its two multipliers. It follows panel_loops.h.
//
// Winograd's identity for inner products gives two terms for one multiplication and two additions:
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
// The last two products, the surplus, are computed once for a row and once for a token. Two of every three columns
// are paired like this, which keeps all four units busy. The sums lose the smaller of w and x unless the two are
// alike in size, so each group of either is first divided by a power of two, which is exact.
#pragma once

struct Winograd : Panel {
  // Column i is paired with column i + kPairs. Those from 2 kPairs on are multiplied plainly.
  static constexpr size_t kPairs = kGroup / 3, kLast = kGroup - 1;
  static_assert(3 * kPairs == kLast);

  struct Group {
    float values[kGroup];
    float scale, surplus;
  };

  Vec surplus[kPanelVectors];

  // The larger of a power of two and the one at or below a value's size, which is infinite for what is not finite.
  static Vec larger_power(Vec power, Vec value) {
    const IntVec own = IntVec(value) & 0x7F800000;
    return Vec(IntVec(power) > own ? IntVec(power) : own);
  }

  static Vec inverse_of(Vec power) { return 1 / larger(power, splat(std::numeric_limits<float>::min())); }

  static void pack(const float* x, Group& group) {
    Vec powers = {}, products = {}, lanes = {};
    for (size_t i = 0; i < kGroup; i += kLanes) powers = larger_power(powers, load(x + i));
    group.scale = highest(powers);
    const Vec inverse = inverse_of(splat(group.scale));
    for (size_t i = 0; i < kGroup; i += kLanes) store(group.values + i, load(x + i) * inverse);
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = float(i);
    for (size_t i = 0; i < kPairs; i += kLanes)
      products += lanes < float(kPairs - i) ? (load(x + i) * inverse) * (load(x + i + kPairs) * inverse) : Vec{};
    group.surplus = sum(products);
  }

  void prepare(size_t vector) {
    Vec powers[2] = {}, products[3] = {};
#pragma GCC unroll 64
    for (size_t k = 0; k < kGroup; ++k) powers[k % 2] = larger_power(powers[k % 2], columns[k][vector]);
    const Vec power = larger(powers[0], powers[1]), inverse = inverse_of(power);
    scales[vector] *= power;
#pragma GCC unroll 64
    for (size_t k = 0; k < kPairs; ++k) {
      for (size_t third = 0; third < 3; ++third) columns[k + third * kPairs][vector] *= inverse;
      products[k % 3] += columns[k][vector] * columns[k + kPairs][vector];
    }
    columns[kLast][vector] *= inverse;
    surplus[vector] = products[0] + products[1] + products[2];
  }

  template <size_t Tokens>
  void add_tile(size_t first, const Group* x, float* sums) const {
    constexpr size_t kTotals = Tokens * kTileVectors;
    Vec totals[kTotals];
#pragma GCC unroll 32
    for (size_t i = 0; i < kTotals; ++i) {
      const size_t token = i / kTileVectors, vector = first + i % kTileVectors;
      totals[i] = fma(columns[kLast][vector], splat(x[token].values[kLast]), -(surplus[vector] + x[token].surplus));
    }
    for (size_t k = 0; k < kPairs; ++k) {
      const Vec *w0 = columns[k] + first, *w1 = columns[k + kPairs] + first, *w2 = columns[k + 2 * kPairs] + first;
#pragma GCC unroll 32
      for (size_t i = 0; i < kTotals; ++i) {
        const float* values = x[i / kTileVectors].values + k;
        totals[i] = fma(w0[i % kTileVectors] + values[kPairs], w1[i % kTileVectors] + values[0], totals[i]);
      }
#pragma GCC unroll 32
      for (size_t i = 0; i < kTotals; ++i)
        totals[i] = fma(w2[i % kTileVectors], splat(x[i / kTileVectors].values[k + 2 * kPairs]), totals[i]);
    }
#pragma GCC unroll 32
    for (size_t i = 0; i < kTotals; ++i) {
      const size_t token = i / kTileVectors, vector = first + i % kTileVectors;
      float* sum = sums + token * kPanelRows + vector * kLanes;
      store(sum, fma(totals[i], scales[vector] * x[token].scale, load(sum)));
    }
  }
};
