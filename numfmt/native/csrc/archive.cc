// Decodes a piece of an archive's `huffman` code. See numfmt/lossless/archive.py.
#include <algorithm>

#include "runtime/call.h"
#include "simd/simd.h"

namespace {

constexpr int kChunk = 4096, kTogether = 4;  // chunks, whose lookups hide each other's latency
constexpr int kLongest = 12, kLookups = 4;   // bits in a code, and codes in a load
constexpr int kAlphabet = 256, kSlack = 128;

// `coded` and `raw` are a piece's parts. `offsets` has a plane of low bytes and one of high bytes,
// for the piece, `row_offsets` rows and then the columns.
struct Operands {
  Array coded, raw, offsets, out;
};

struct Settings {
  int32_t row_offsets, raised;
};

void CheckOperands(const Operands& a, const Settings& s) {
  const int64_t size = a.out.size();
  Require(a.out.type == Type::kU16, "a decoded piece");
  Require(a.raw.Holds(Type::kU8, 7 * Ceil(size, 8)), "a piece's raw bits");
  Require(a.offsets.type == Type::kU8 && a.offsets.rows() == 2 && s.row_offsets >= 0,
          "a piece's offsets");
  Require(a.coded.type == Type::kU8 && a.coded.size() >= kAlphabet + 2 * Ceil(size, kChunk) + 8,
          "a piece's Huffman stream");
  int filled = 0;
  for (int symbol = 0; symbol < kAlphabet; ++symbol) {
    const int length = a.coded.as<uint8_t>()[symbol];
    Require(length <= kLongest, "a piece's Huffman code");
    if (length) filled += 1 << (kLongest - length);
  }
  Require(filled == 1 << kLongest, "a piece's Huffman code");
}

// For each 12 bits, the codes that end in them.
struct Table {
  uint8_t symbols[1 << kLongest][4], length[1 << kLongest], count[1 << kLongest];

  // The codes must fill the 12 bits exactly.
  explicit Table(const uint8_t* lengths) {
    uint8_t first[1 << kLongest];
    int filled = 0;
    for (int width = 1; width <= kLongest; ++width) {
      for (int symbol = 0, span = 1 << (kLongest - width); symbol < kAlphabet; ++symbol) {
        if (lengths[symbol] != width) continue;
        std::memset(first + filled, symbol, span);
        filled += span;
      }
    }
    for (int bits = 0; bits < filled; ++bits) {
      int used = 0, i = 0;
      for (; i < 4; ++i) {
        const uint8_t symbol = symbols[bits][i] = first[bits << used & ((1 << kLongest) - 1)];
        if (used + lengths[symbol] > kLongest) break;
        used += lengths[symbol];
      }
      length[bits] = used, count[bits] = i;
    }
  }
};

struct Reader {
  uint64_t place;  // in bits
  uint8_t* out;
};

// One load's codes for each reader. A damaged stream gives wrong symbols, and no read past its end.
template <int Count>
INLINE void Decode(Reader* readers, const Table& table, const uint8_t* stream, uint64_t last_load) {
  uint64_t bits[Count];
  UNROLLED for (int r = 0; r < Count; ++r) {
    const uint64_t place = readers[r].place;
    const uint64_t loaded =
        __builtin_bswap64(Load<uint64_t>(stream + std::min(place / 8, last_load)));
    bits[r] = (loaded | 1) << place % 8;  // that last bit marks how far they have moved
  }
  UNROLLED for (int i = 0; i < kLookups * Count; ++i) {
    const uint64_t index = bits[i % Count] >> (64 - kLongest), count = table.count[index];
    bits[i % Count] <<= table.length[index];
    std::memcpy(readers[i % Count].out, table.symbols[index], 4);
    readers[i % Count].out += count;
  }
  UNROLLED for (int r = 0; r < Count; ++r) readers[r].place =
      readers[r].place / 8 * 8 + __builtin_ctzll(bits[r]);
}

// The last eighth of a chunk's raw bits lie in the top bits of the other seven.
void Unfold(uint8_t* raw, int eighth) {
  for (int i = 0; i < eighth; i += kVectorBytes) {
    U16 bits = {};
    UNROLLED for (int j = 0; j < 7; ++j) bits |=
        (Load<U16>(raw + j * eighth + i) & 0x8080) >> (7 - j);
    Store(raw + 7 * eighth + i, bits);
  }
}

void Join(const uint8_t* symbols, const uint8_t* raw, uint16_t by_row, const uint16_t* by_column,
          int64_t count, uint16_t* out) {
  const auto value = [=](auto symbol, auto bits, auto offset) {
    return (symbol << 6 | (bits & 63) | (bits & 64) << 9) + offset + by_row;
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    Store(out + i,
          value(BytesToWords(symbols + i), BytesToWords(raw + i), Load<U16>(by_column + i)));
  }
  for (; i < count; ++i) out[i] = value(symbols[i], raw[i], by_column[i]);
}

}  // namespace

void kernels::unarchive(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const Settings s = call.Settings<Settings>();
  CheckOperands(a, s);
  const int64_t size = a.out.size(), chunks = Ceil(size, kChunk), columns = a.out.columns();
  const uint8_t *sizes = a.coded.as<uint8_t>() + kAlphabet, *stream = sizes + 2 * chunks;
  const uint64_t last_load = a.coded.size() - (kAlphabet + 2 * chunks) - 8;
  const Table table(a.coded.as<uint8_t>());

  const auto offset = [&](int64_t i) -> uint16_t {
    return i < a.offsets.columns() ? ((a.offsets.row(0)[i] | a.offsets.row(1)[i] << 8) - 128) * 16
                                   : 0;
  };
  const Scratch<uint16_t> by_column(columns);
  for (int64_t i = 0; i < columns; ++i)
    by_column[i] = offset(0) + offset(1 + s.row_offsets + i) - s.raised;

  uint64_t place = 0;
  uint8_t symbols[kTogether][kChunk + kSlack], raw[kChunk + kSlack] = {};

  for (int64_t first = 0; first < chunks; first += kTogether) {
    Reader readers[kTogether];
    UNROLLED for (int i = 0; i < kTogether; ++i) {
      readers[i] = {place, symbols[i]};
      if (first + i < chunks) place += Load<uint16_t>(sizes + 2 * (first + i));
    }
    // Each reader's bytes are too few for the hardware to see a stream, so fetch the next ones.
    uintptr_t ahead[] = {uintptr_t(stream) + place / 8,
                         uintptr_t(a.raw.as<uint8_t>() + first * kChunk / 8 * 7),
                         uintptr_t(a.out.as<uint16_t>() + first * kChunk)};
    for (;;) {
      int64_t done = 0;
      UNROLLED for (int i = 0; i < kTogether; ++i) done =
          std::max<int64_t>(done, readers[i].out - symbols[i]);
      if (done >= kChunk) break;
      for (int rounds = Ceil(kChunk - done, 4 * kLookups); rounds; --rounds) {
        __builtin_prefetch(reinterpret_cast<void*>(ahead[0] += 24), 0, 2);
        __builtin_prefetch(reinterpret_cast<void*>(ahead[1] += 40), 0, 2);
        UNROLLED for (int i = 0; i < 2; ++i) {
          __builtin_prefetch(reinterpret_cast<void*>(ahead[2] += 48), 1, 2);
        }
        Decode<kTogether>(readers, table, stream, last_load);
      }
    }
    UNROLLED for (int i = 0; i < kTogether; ++i) {
      while (readers[i].out < symbols[i] + kChunk) Decode<1>(readers + i, table, stream, last_load);
    }
    for (int64_t chunk = first; chunk < std::min(first + kTogether, chunks); ++chunk) {
      const int64_t start = chunk * kChunk, count = std::min<int64_t>(kChunk, size - start);
      std::memcpy(raw, a.raw.as<uint8_t>() + start / 8 * 7, 7 * Ceil(count, 8));
      Unfold(raw, Ceil(count, 8));
      for (int64_t i = 0, length; i < count; i += length) {
        const int64_t row = (start + i) / columns, column = (start + i) % columns;
        length = std::min(count - i, columns - column);
        Join(symbols[chunk - first] + i, raw + i, s.row_offsets ? offset(1 + row) : 0,
             by_column + column, length, a.out.as<uint16_t>() + start + i);
      }
    }
  }
}
