// The product with int4 weights. It is included after loops.h, once for each way of multiplying bytes, which defines:
//   kStripsAtOnce         how many strips fit the registers. A strip is as many rows of a block as a vector has lanes
//   dot_codes(codes, x)   for each lane, the 32 products of its 4 bytes in each of codes[8] with x[32], added up

constexpr size_t kStripsInTile = kBlockRows / kLanes;

struct Strip {
  WordVec codes[8];
  Vec scale, negated_zero;
};

// With FoldsZeros each code becomes 4 (code - zero) + kFoldedZero, which saves every token one multiplication. Those
// take 7 bits, so dot_codes must add up in 32.
template <bool FoldsZeros>
[[gnu::always_inline]] inline Strip unpack_strip(const char* block, size_t index) {
  constexpr uint32_t kLeastScale = (127 - 26) << 23;
  Strip strip;
#pragma GCC unroll 4
  for (size_t i = 0; i < 4; ++i) {
    const WordVec both = WordVec(load(block + i * kBlockCodeBytes / 4 + index * sizeof(Vec)));
    strip.codes[2 * i] = both & 0x0F0F0F0F;
    strip.codes[2 * i + 1] = both >> 4 & 0x0F0F0F0F;
  }
  // Loading the grids as bf16 puts each in the high half of its lane.
  const WordVec grids = WordVec(load_bf16(block + kBlockCodeBytes + index * kLanes * sizeof(uint16_t)));
  strip.scale = Vec((grids >> 22 << 18) + kLeastScale);
  strip.negated_zero = __builtin_convertvector(IntVec(grids & 0x3F0000), Vec) * -0x1p-18f;
  if constexpr (FoldsZeros) {
    const WordVec offsets = (kFoldedZero - (grids >> 16 & 0x3F)) * 0x01010101;
#pragma GCC unroll 8
    for (WordVec& codes : strip.codes) codes = (codes << 2) + offsets;
    strip.scale *= 0.25f;
  }
  return strip;
}

// sums[tokens, Tiles, kBlockRows] += one block from each of Tiles tiles, which lie `distance` bytes apart.
template <size_t Tiles, bool FoldsZeros = false>
[[gnu::always_inline]] inline void add_blocks(const char* block, size_t distance, const Int8Group* x, size_t tokens,
                                              float* sums) {
  constexpr size_t kStrips = Tiles * kStripsInTile, kAtOnce = std::min(kStrips, kStripsAtOnce),
                   kAhead = bytes_ahead(Tiles);
#pragma GCC unroll 4
  for (size_t t = 0; t < Tiles; ++t)
    for (size_t line = 0; line < kBlockBytes; line += kCacheLine) prefetch<1>(block, t * distance + kAhead + line);
#pragma GCC unroll 2
  for (size_t first = 0; first < kStrips; first += kAtOnce) {
    Strip strips[kAtOnce];
#pragma GCC unroll 2
    for (size_t s = 0; s < kAtOnce; ++s)
      strips[s] = unpack_strip<FoldsZeros>(block + (first + s) / kStripsInTile * distance, (first + s) % kStripsInTile);
    for (size_t token = 0; token < tokens; ++token) {
      Vec steps[kAtOnce];
#pragma GCC unroll 2
      for (size_t s = 0; s < kAtOnce; ++s) {
        const IntVec dots = dot_codes(strips[s].codes, x[token].codes);
        if constexpr (FoldsZeros) {
          steps[s] = __builtin_convertvector(dots - x[token].folded_sum, Vec) * x[token].scale;
        } else {
          steps[s] =
              fma(__builtin_convertvector(dots, Vec), splat(x[token].scale), strips[s].negated_zero * x[token].sum);
        }
      }
#pragma GCC unroll 2
      for (size_t s = 0; s < kAtOnce; ++s) {
        float* total = sums + (token * kStrips + first + s) * kLanes;
        store(total, fma(steps[s], strips[s].scale, load(total)));
      }
    }
  }
}

// The tiles first, first + step, ...
template <size_t Tiles, bool FoldsZeros = false>
[[gnu::always_inline]] inline void multiply_tiles(const Matrix& weights, size_t first, size_t step, const Int8Group* x,
                                                  size_t tokens, float* sums, Strided<float> y) {
  const size_t bytes = tile_bytes(weights.columns);
  std::fill_n(sums, tokens * Tiles * kBlockRows, 0.f);
  for (size_t block = 0; block < bytes / kBlockBytes; ++block)
    add_blocks<Tiles, FoldsZeros>(weights.data + first * bytes + block * kBlockBytes, step * bytes, x + block * tokens,
                                  tokens, sums);
  for (size_t t = 0; t < Tiles; ++t) {
    const size_t row = (first + t * step) * kBlockRows, rows = std::min(kBlockRows, weights.rows - row);
    for (size_t token = 0; token < tokens; ++token) copy(sums + (token * Tiles + t) * kBlockRows, rows, y[token] + row);
  }
}

// One token reads distant streams, as dot_rows does. A batch takes as many tiles as keep its sums in cache.
template <size_t Streams = kStreams, bool FoldsZeros = false>
void multiply_int4(const Matrix& weights, const void* groups, size_t tokens, float* sums, Strided<float> y) {
  constexpr size_t kBatchTiles = 2;
  const auto* x = static_cast<const Int8Group*>(groups);
  const size_t tiles = ceil_div(weights.rows, kBlockRows), at_once = tokens == 1 ? Streams : kBatchTiles;
  const size_t step = tiles / at_once;
  for (size_t first = 0; first < step; ++first) {
    alignas(Vec) float few_sums[Streams * kBlockRows];
    if (tokens == 1) multiply_tiles<Streams>(weights, first, step, x, 1, few_sums, y);
    if (tokens > 1) multiply_tiles<kBatchTiles, FoldsZeros>(weights, first, step, x, tokens, sums, y);
  }
  for (size_t last = step * at_once; last < tiles; ++last)
    multiply_tiles<1, FoldsZeros>(weights, last, 0, x, tokens, sums, y);
}
