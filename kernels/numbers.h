// Conversions between the stored number types and the four types that sums are taken in.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#elif defined(__F16C__)
#include <immintrin.h>
#endif

#include "kernels/plan.h"
#include "kernels/resolve.h"

namespace jaxgather {

template <class To, class From>
JG_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A float of 8 or 16 bits. A *code* is a bit pattern without its sign bit.
struct SmallFloat {
  enum Specials { kInfinityAndNan, kNanOnly, kNanIsNegativeZero };
  int mantissa_bits, bias;
  uint32_t sign_bit, largest;
  Specials specials;

  static JG_INLINE float power_of_two(int exponent) {
    return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
  }

  JG_INLINE float decode(uint32_t bits) const {
    const uint32_t code = bits & (sign_bit - 1), unit = 1u << mantissa_bits;
    const int exponent = code >> mantissa_bits;
    const uint32_t digits = (code & (unit - 1)) + (exponent ? unit : 0);
    float value = digits * power_of_two(greater(exponent, 1) - bias - mantissa_bits);
    if (code > largest) value = specials == kInfinityAndNan && code == largest + 1 ? INFINITY : NAN;
    if (specials == kNanIsNegativeZero && bits == sign_bit) return NAN;
    return bits & sign_bit ? -value : value;
  }

  // Rounds to nearest even. Overflow gives infinity, or NaN where there is none.
  JG_INLINE uint32_t encode(float value) const {
    const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 31 ? sign_bit : 0;
    const int exponent = greater(static_cast<int>(bits >> 23 & 0xff) - 127, 1 - bias);
    uint32_t code = largest + 1;
    if (exponent < 64) {
      const float digits = rintf(fabsf(value) * power_of_two(mantissa_bits - exponent));
      code = lesser(code, ((exponent + bias - 1) << mantissa_bits) + static_cast<uint32_t>(digits));
    }
    if (specials == kNanIsNegativeZero) return code > largest ? sign_bit : code ? code | sign : 0;
    return (value != value ? sign_bit - 1 : code) | sign;
  }
};

JG_INLINE SmallFloat format_of(Type type) {
  // clang-format off
  switch (type) {
    case Type::kF16: return {10, 15, 0x8000, 0x7bff, SmallFloat::kInfinityAndNan};
    case Type::kE5M2: return {2, 15, 0x80, 0x7b, SmallFloat::kInfinityAndNan};
    case Type::kE4M3: return {3, 7, 0x80, 0x77, SmallFloat::kInfinityAndNan};
    case Type::kE3M4: return {4, 3, 0x80, 0x6f, SmallFloat::kInfinityAndNan};
    case Type::kE4M3FN: return {3, 7, 0x80, 0x7e, SmallFloat::kNanOnly};
    case Type::kE5M2FNUZ: return {2, 16, 0x80, 0x7f, SmallFloat::kNanIsNegativeZero};
    case Type::kE4M3FNUZ: return {3, 8, 0x80, 0x7f, SmallFloat::kNanIsNegativeZero};
    default: return {3, 11, 0x80, 0x7f, SmallFloat::kNanIsNegativeZero};
  }
  // clang-format on
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  JG_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    // Before CUDA 12.2, __bfloat16_as_ushort needs sm_80.
    bits = static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x;
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = (value != value ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  JG_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// Its conversions depend on the instruction set. The inline namespace gives each version, and every
// template instantiated with it, distinct symbols, so that the linker cannot mix them up.
#if defined(__F16C__) && !defined(__CUDACC__)
inline namespace with_f16c {
#else
inline namespace without_f16c {
#endif

struct Float16 {
  uint16_t bits;

  Float16() = default;
#ifdef __CUDA_ARCH__
  JG_INLINE explicit Float16(float value) : bits(__half_as_ushort(__float2half_rn(value))) {}
  JG_INLINE operator float() const { return __half2float(__ushort_as_half(bits)); }
#elif defined(__F16C__) && !defined(__CUDACC__)
  JG_INLINE explicit Float16(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}
  JG_INLINE operator float() const { return _cvtsh_ss(bits); }
#else
  JG_INLINE explicit Float16(float value) : bits(format_of(Type::kF16).encode(value)) {}
  JG_INLINE operator float() const { return format_of(Type::kF16).decode(bits); }
#endif
};

}  // inline namespace

#ifdef __CUDACC__
#define JG_OUTLINE __host__ __device__ __noinline__
#else
#define JG_OUTLINE __attribute__((noinline))
#endif

// Element `i` of an array whose type is known only at run time.
template <class Sum>
static JG_OUTLINE Sum load_any(Type type, const void* data, int64_t i) {
  if constexpr (std::is_floating_point_v<Sum>) {
    if (type == Type::kF32) return static_cast<const float*>(data)[i];
    if (type == Type::kF64) return static_cast<Sum>(static_cast<const double*>(data)[i]);
    if (type == Type::kBF16) return static_cast<const BFloat16*>(data)[i];
    if (type == Type::kF16) return static_cast<const Float16*>(data)[i];
    if (!is_integer(type)) return format_of(type).decode(static_cast<const uint8_t*>(data)[i]);
  }
  return with_index_type(
      type, [&](auto* as) { return static_cast<Sum>(static_cast<decltype(as)>(data)[i]); });
}

// Floats go to float types and integers to integer types; decode.cc refuses any other pairing.
template <class Sum>
static JG_OUTLINE void store_any(Type type, void* data, int64_t i, Sum value) {
  if constexpr (std::is_floating_point_v<Sum>) {
    const float single = static_cast<float>(value);
    if (type == Type::kF32) {
      static_cast<float*>(data)[i] = single;
    } else if (type == Type::kF64) {
      static_cast<double*>(data)[i] = value;
    } else if (type == Type::kBF16) {
      static_cast<BFloat16*>(data)[i] = BFloat16(single);
    } else if (type == Type::kF16) {
      static_cast<Float16*>(data)[i] = Float16(single);
    } else {
      static_cast<uint8_t*>(data)[i] = static_cast<uint8_t>(format_of(type).encode(single));
    }
  } else {
    with_index_type(type, [&](auto* as) {
      using Stored = std::remove_const_t<std::remove_pointer_t<decltype(as)>>;
      static_cast<Stored*>(data)[i] = static_cast<Stored>(value);
    });
  }
}

// Stands for the types too rare to get kernels of their own.
struct AnyType {};

// An array of `StoredType`, read and written as `SumType`.
template <class StoredType, class SumType>
struct Numbers {
  using Stored = StoredType;
  using Sum = SumType;
  static constexpr bool kTyped = !std::is_same_v<Stored, AnyType>;

  void* data;
  Type type;

  JG_INLINE Stored* typed() const { return static_cast<Stored*>(data); }

  JG_INLINE const char* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (kTyped ? int{sizeof(Stored)} : size_of(type));
  }

  JG_INLINE Numbers from(int64_t i) const { return {const_cast<char*>(address(i)), type}; }

  JG_INLINE Sum operator[](int64_t i) const {
    if constexpr (kTyped) {
      return typed()[i];
    } else {
      return load_any<Sum>(type, data, i);
    }
  }

  JG_INLINE void set(int64_t i, Sum value) const {
    if constexpr (kTyped) {
      typed()[i] = Stored(value);
    } else {
      store_any(type, data, i, value);
    }
  }
};

// Calls `f` with the Numbers for `data`. Integers are summed unsigned, where overflow is defined.
template <class Sum, class F>
void with_numbers_as(Type type, void* data, F f) {
  if constexpr (std::is_same_v<Sum, float>) {
    if (type == Type::kBF16) return f(Numbers<BFloat16, Sum>{data, type});
    if (type == Type::kF16) return f(Numbers<Float16, Sum>{data, type});
  }
  if (size_of(type) == sizeof(Sum) && is_integer(type) == std::is_integral_v<Sum>) {
    return f(Numbers<Sum, Sum>{data, type});
  }
  f(Numbers<AnyType, Sum>{data, type});
}

template <class F>
void with_numbers(Type sum_type, Type type, void* data, F f) {
  if (sum_type == Type::kF32) return with_numbers_as<float>(type, data, f);
  if (sum_type == Type::kF64) return with_numbers_as<double>(type, data, f);
  if (sum_type == Type::kU32) return with_numbers_as<uint32_t>(type, data, f);
  with_numbers_as<uint64_t>(type, data, f);
}

// The same for a table that is only read. Such a table may also be quantised: bytes, with float
// weights.
template <class F>
void with_table_numbers(Type sum_type, Type type, void* data, F f) {
  if (sum_type == Type::kF32) {
    if (type == Type::kS8) return f(Numbers<std::int8_t, float>{data, type});
    if (type == Type::kU8) return f(Numbers<uint8_t, float>{data, type});
  }
  with_numbers(sum_type, type, data, f);
}

}  // namespace jaxgather
