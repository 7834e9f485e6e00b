// Maxima and minima of every type as one comparison. It works on numbers and on vectors of them.
#pragma once

#include <type_traits>

#include "kernels/plan.h"

namespace jaxgather {

// Turns a value into its *rank*, of which the greatest wins, and a rank back into its value.
template <class Sum>
struct Ranking {
  Sum flip;

  Ranking() = default;
  explicit Ranking(const Plan& plan) {
    const bool least = plan.reduction == Reduction::kMin || plan.reduction == Reduction::kArgMin;
    if constexpr (std::is_floating_point_v<Sum>) {
      flip = least ? -1 : 1;
    } else {
      // Integers are held unsigned, where a flipped sign bit gives the signed order.
      const bool is_signed = static_cast<int>(plan.dense_type) % 2 == 0;
      flip = Sum{is_signed} << (8 * sizeof(Sum) - 1) ^ (least ? ~Sum{0} : 0);
    }
  }

  template <class T>
  JG_INLINE T operator()(T value) const {
    if constexpr (std::is_floating_point_v<Sum>) {
      return value * flip;
    } else {
      return value ^ flip;
    }
  }
};

// A NaN wins, and of equals the earlier one does.
template <class T>
JG_INLINE auto beats(T later, T earlier) {
  return (earlier == earlier) & !(later <= earlier);
}

}  // namespace jaxgather
