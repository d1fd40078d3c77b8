// The product of a batch with row-major weights. It is included after loops.h.
//
// The weights are taken a panel at a time: kGroup columns of kPanelRows rows, widened and transposed so that each lane
// of a vector has one row. The panel stays in the first-level cache while the tokens stream past it. An arithmetic,
// such as Plain, says how a tile of tokens is multiplied by it.
#pragma once

constexpr size_t kTileRows = kTileVectors * kLanes, kPanelVectors = kPanelRows / kLanes;

struct Panel {
  Vec columns[kGroup][kPanelVectors];
  Vec scales[kPanelVectors];  // each row's weights are this times its lane of `columns`
};

struct Plain : Panel {
  struct Group {
    float values[kGroup];
  };

  static void pack(const float* x, Group& group) { copy(x, kGroup, group.values); }

  // Called once a vector's rows are in the panel.
  void prepare(size_t) {}

  // sums[Tokens, kPanelRows] += x[Tokens] times the rows in kTileVectors vectors, from `first` on.
  template <size_t Tokens>
  void add_tile(size_t first, const Group* x, float* sums) const {
    Vec totals[Tokens * kTileVectors] = {};
    for (size_t k = 0; k < kGroup; ++k) {
#pragma GCC unroll 32
      for (size_t i = 0; i < Tokens * kTileVectors; ++i)
        totals[i] = fma(columns[k][first + i % kTileVectors], splat(x[i / kTileVectors].values[k]), totals[i]);
    }
#pragma GCC unroll 32
    for (size_t i = 0; i < Tokens * kTileVectors; ++i) {
      const size_t token = i / kTileVectors, vector = first + i % kTileVectors;
      float* sum = sums + token * kPanelRows + vector * kLanes;
      store(sum, fma(totals[i], scales[vector], load(sum)));
    }
  }
};

// Exchanges the odd runs of `Run` lanes in a with the even runs in b.
template <size_t Run, size_t... Lane>
inline void exchange(Vec& a, Vec& b, std::index_sequence<Lane...>) {
#ifdef __clang__
  const Vec evens = __builtin_shufflevector(a, b, (Lane & Run ? kLanes + Lane - Run : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Run ? kLanes + Lane : Lane + Run)...);
#else
  const Vec evens = __builtin_shuffle(a, b, IntVec{(Lane & Run ? kLanes + Lane - Run : Lane)...});
  b = __builtin_shuffle(a, b, IntVec{(Lane & Run ? kLanes + Lane : Lane + Run)...});
#endif
  a = evens;
}

template <size_t Run = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Vec* square) {
#pragma GCC unroll 16
  for (size_t i = 0; i < kLanes; ++i)
    if (!(i & Run)) exchange<Run>(square[i], square[i + Run], std::make_index_sequence<kLanes>());
  if constexpr (Run > 1) transpose<Run / 2>(square);
}

// Zeros fill up what the weights lack of a whole tile.
template <Format F>
void fill_panel(Panel& panel, const Matrix& weights, size_t column) {
  constexpr size_t kBytes = kGroup * weight_bytes(F);
  const size_t bytes = std::min(kGroup, weights.columns - column) * weight_bytes(F);
  const size_t rows = round_up(weights.rows, kTileRows);
  // They are copied first, as rows that lie a power of two apart evict each other from the cache.
  alignas(Vec) char groups[kPanelRows][kBytes];
  if (bytes < kBytes || weights.rows < rows) std::memset(groups, 0, sizeof groups);
  std::fill_n(panel.scales, kPanelVectors, splat(1));
  for (size_t row = 0; row < weights.rows; ++row) {
    const char* group = weights.data + (row * weights.columns + column) * weight_bytes(F);
    if (bytes == kBytes) {
      for (size_t at = 0; at < kBytes; at += sizeof(Vec)) store(groups[row] + at, load(group + at));
    } else {
      std::memcpy(groups[row], group, bytes);
    }
    if constexpr (F == kInt8) panel.scales[row / kLanes][row % kLanes] = group_scale<F>(weights, row, column);
  }
  for (size_t row = 0; row < rows; row += kLanes) {
    for (size_t k = 0; k < kGroup; k += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) square[i] = load_weights<F>(groups[row + i], k);
      transpose(square);
#pragma GCC unroll 16
      for (size_t i = 0; i < kLanes; ++i) panel.columns[k + i][row / kLanes] = square[i];
    }
  }
}

// For at most kPanelRows rows.
template <class Arithmetic>
void add_panels(const Matrix& weights, const typename Arithmetic::Group* x, size_t tokens, float* sums) {
  static constexpr decltype(&fill_panel<kFp32>) kFillByFormat[] = {
      fill_panel<kFp32>, fill_panel<kFp16>, fill_panel<kBf16>, fill_panel<kFp8>, fill_panel<kInt8>};
  const size_t row_bytes = weights.row_bytes(), group_bytes = kGroup * weight_bytes(weights.format);
  const size_t vectors = round_up(weights.rows, kTileRows) / kLanes, rows_for_token = ceil_div(2 * kPanelRows, tokens);
  Arithmetic panel;
  for (size_t group = 0; group < groups_in(weights.columns); ++group, x += tokens) {
    kFillByFormat[int(weights.format)](panel, weights, group * kGroup);
    for (size_t vector = 0; vector < vectors; ++vector) panel.prepare(vector);

    // The hardware cannot foresee the next panel, a short stretch of each of many rows. The first tiles fetch it.
    const bool is_last = group + 1 == groups_in(weights.columns);
    const size_t next = is_last ? weights.rows * row_bytes : (group + 1) * group_bytes;
    const size_t next_scales = is_last ? weights.rows * weights.scale_row_bytes() : (group + 1) * sizeof(float);
    size_t fetched = 0;
    for (size_t token = 0; token < tokens;) {
      const size_t left = tokens - token, count = left >= kTileTokens ? kTileTokens : std::min<size_t>(2, left);
      for (; fetched < std::min(kPanelRows, (token + count) * rows_for_token); ++fetched) {
        for (size_t end = kCacheLine - 1; end < group_bytes; end += kCacheLine)
          prefetch<2>(weights.data, next + fetched * row_bytes + end);
        if (weights.scales) prefetch<2>(weights.scales, next_scales + fetched * weights.scale_row_bytes());
      }
      for (size_t vector = 0; vector < vectors; vector += kTileVectors) {
        if (count == kTileTokens) panel.template add_tile<kTileTokens>(vector, x + token, sums + token * kPanelRows);
        if (count == 2) panel.template add_tile<2>(vector, x + token, sums + token * kPanelRows);
        if (count == 1) panel.template add_tile<1>(vector, x + token, sums + token * kPanelRows);
      }
      token += count;
    }
  }
}

template <class Arithmetic>
void multiply_panels(const Matrix& weights, const void* x, size_t tokens, float* sums, Strided<float> y) {
  for (size_t row = 0; row < weights.rows; row += kPanelRows) {
    const size_t rows = std::min(kPanelRows, weights.rows - row);
    std::fill_n(sums, tokens * kPanelRows, 0.f);
    add_panels<Arithmetic>(weights.slice(row, rows), static_cast<const typename Arithmetic::Group*>(x), tokens, sums);
    for (size_t token = 0; token < tokens; ++token) copy(sums + token * kPanelRows, rows, y[token] + row);
  }
}

template <class Arithmetic = Plain, size_t Streams = kStreams>
constexpr Kernels kernels_named(std::string_view name, decltype(Multiplier::multiply) multiply_int4) {
  using Group = typename Arithmetic::Group;
  const Multiplier panels{kGroup, sizeof(Group), pack<Group, kGroup, Arithmetic::pack>, multiply_panels<Arithmetic>};
  const Multiplier int4{kBlockColumns, sizeof(Int8Group), pack<Int8Group, kBlockColumns, round_to_int8>, multiply_int4};
  return {name, panels, int4, matvec<Streams>, widen, add_product, recur, softmax, swish};
}
