/* The CPU kernels. setup.py compiles this file once for each instruction set.
 *
 * Every result has the same bits for any instruction set, batch and number of threads:
 *
 * - The only arithmetic is +, -, *, /, sqrt and an explicit fused multiply-add, each of which
 *   IEEE 754 defines to the last bit. The compiler is told to fuse and reorder nothing.
 * - The lanes of a vector hold different outputs, never parts of one sum.
 * - One thread makes the whole of an output.
 *
 * A kernel takes only pointers, int64_t and double, and returns a `Status`. Its arrays are
 * contiguous, and the Python function that calls it has checked their shapes. Indices that are
 * stored in arrays are checked here.
 */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef enum { OK, OUT_OF_MEMORY, BAD_INDEX } Status;

/* Waking other threads costs about as much as working through this many elements. */
enum { MIN_PARALLEL_ELEMENTS = 8192 };

#include "numbers.h"

#include "functions.h"
#include "tile.h"

#include "attention.h"
#include "bidirectional.h"
#include "linear.h"
#include "rowwise.h"

#include "recurrent.h"
#include "resample.h"
#include "sampling.h"

/* A digest of the source files, so that a stale build is never called. */
int64_t source_digest(void) { return SOURCE_DIGEST; }

/* How many of this architecture's instruction sets, after the generic one, the processor has. */
int64_t instruction_sets(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") ? 2 : 1;
#else
    return 1; /* Every 64-bit ARM processor has NEON. */
#endif
}
