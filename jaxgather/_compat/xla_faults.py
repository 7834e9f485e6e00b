"""The bugs of XLA that we work around, by the version that fixes each."""

import jaxlib.version

# Before 0.12.1, XLA merges a dynamic slice of a dynamic slice and forgets to clamp their starts.
MERGES_SLICES_WRONGLY = jaxlib.version.__version_info__ < (0, 12, 1)

# Before 0.11.2, XLA:CPU converts a whole table of bfloat16 to scatter into it.
WIDENS_BFLOAT16 = jaxlib.version.__version_info__ < (0, 11, 2)

# Before 0.12.1, XLA:CPU drops optimization barriers before it decides what to update in place.
FORGETS_BARRIERS = jaxlib.version.__version_info__ < (0, 12, 1)

# The functions, by their names in C, that XLA:CPU computes more than four units in the last place
# from the C library's.
INEXACT_FUNCTIONS = {"tanh"}
if jaxlib.version.__version_info__ < (0, 12, 2):
    INEXACT_FUNCTIONS |= {x + end for x in ("sinh", "cosh", "exp2", "expm1") for end in ("", "f")}
if jaxlib.version.__version_info__ < (0, 11, 2):
    INEXACT_FUNCTIONS |= {"log1p", "atanh"}
