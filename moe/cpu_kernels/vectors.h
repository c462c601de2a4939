// Vectors of floats as wide as the CPU's, and the block of dot products that the kernels are built from.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// LANES, the number of floats in a vector, comes from the command line.
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t bfloats __attribute__((vector_size(2 * LANES)));
typedef float four_floats __attribute__((vector_size(16)));

// Inlining turns a block's sizes into constants, so that its loops unroll and its sums stay in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A block's 12 sums and its 4 operands fill AVX2's 16 registers.
enum { BLOCK_ROWS = 3, BLOCK_COLUMNS = 4, CACHE_LINE = 64 };

INLINE floats load(const float *source) {
    floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE void store(float *target, floats values) { memcpy(target, &values, sizeof values); }

// A bf16 number is the upper half of the float with the same value.
INLINE floats load_bf16(const uint16_t *source) {
    integers bits;
    UNROLLED for (int lane = 0; lane < LANES; lane++) bits[lane] = source[lane];
    return (floats)(bits << 16);
}

INLINE four_floats folded(floats values) {
    union { floats whole; four_floats parts[LANES / 4]; } split = {values};
    four_floats sum = split.parts[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return sum;
}

INLINE float total(floats values) {
    four_floats four = folded(values);
    return (four[0] + four[1]) + (four[2] + four[3]);
}

INLINE four_floats neighbours_added(four_floats a, four_floats b) {
    return (four_floats){a[0], a[2], b[0], b[2]} + (four_floats){a[1], a[3], b[1], b[3]};
}

// The sum of each of four vectors' lanes.
INLINE four_floats totals(const floats sums[4]) {
    return neighbours_added(neighbours_added(folded(sums[0]), folded(sums[1])),
                            neighbours_added(folded(sums[2]), folded(sums[3])));
}

// Memory that a later block needs. For each vector that a block multiplies, it asks for `step` more bytes of it.
typedef struct { const char *next; int64_t step; } Prefetch;

INLINE void block_of_products(float *output, int64_t output_stride, const float *rows, int height, const void *matrix,
                              int64_t columns, bool is_bf16, int64_t width, Prefetch *prefetch) {
    floats sums[BLOCK_ROWS][BLOCK_COLUMNS];
    int64_t starts[BLOCK_COLUMNS];
    UNROLLED for (int c = 0; c < BLOCK_COLUMNS; c++) {
        starts[c] = MIN(c, columns - 1) * width;  // A block at the matrix's end repeats its last row.
        UNROLLED for (int r = 0; r < height; r++) sums[r][c] = (floats){0};
    }
    for (int64_t k = 0; k < width; k += LANES) {
        if (prefetch) {
            int bytes = BLOCK_COLUMNS * LANES * (is_bf16 ? 2 : 4);
            UNROLLED for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(prefetch->next + line);
            prefetch->next += prefetch->step;
        }
        floats left[BLOCK_ROWS];
        UNROLLED for (int r = 0; r < height; r++) left[r] = load(rows + r * width + k);
        UNROLLED for (int c = 0; c < BLOCK_COLUMNS; c++) {
            floats right = is_bf16 ? load_bf16((const uint16_t *)matrix + starts[c] + k)
                                   : load((const float *)matrix + starts[c] + k);
            UNROLLED for (int r = 0; r < height; r++) sums[r][c] += left[r] * right;
        }
    }
    UNROLLED for (int r = 0; r < height; r++) {
        four_floats results = totals(sums[r]);
        if (columns >= BLOCK_COLUMNS) memcpy(output + r * output_stride, &results, sizeof results);
        else memcpy(output + r * output_stride, &results, columns * sizeof(float));
    }
}

// output[r][c] is the dot product of rows[r] and matrix[c], which are `width` long. It takes `height` rows, and the
// first `columns` rows of the matrix, but no more than BLOCK_COLUMNS. `prefetch` may be null.
INLINE void dot_products(float *output, int64_t output_stride, const float *rows, int64_t height, const void *matrix,
                         int64_t columns, bool is_bf16, int64_t width, Prefetch *prefetch) {
    while (height) {
        // Two blocks of two rows keep the multipliers busier than a full block and a single row.
        int64_t count = height == 4 ? 2 : MIN(BLOCK_ROWS, height);
        if (count == 3) block_of_products(output, output_stride, rows, 3, matrix, columns, is_bf16, width, prefetch);
        if (count == 2) block_of_products(output, output_stride, rows, 2, matrix, columns, is_bf16, width, prefetch);
        if (count == 1) block_of_products(output, output_stride, rows, 1, matrix, columns, is_bf16, width, prefetch);
        output += count * output_stride;
        rows += count * width;
        height -= count;
    }
}
