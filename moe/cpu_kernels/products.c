// Products of a few rows with large matrices. Their time goes on reading the matrix from memory, and BLAS libraries
// wait for each piece before they multiply it. Here the next piece arrives while this one is multiplied.
#include <omp.h>

#include "vectors.h"

enum { BLOCKS_AHEAD = 2, CACHED_ROWS = 48 };

// The output's columns from `first` to `last`.
INLINE void multiply(float *output, const float *rows, int64_t height, const char *matrix, bool is_bf16,
                     int64_t outputs, int64_t width, int64_t first, int64_t last) {
    int64_t itemsize = is_bf16 ? 2 : 4;
    // Every block of the matrix meets all rows, so it takes only as many rows at a time as stay in the cache.
    for (int64_t row = 0; row < height; row += CACHED_ROWS) {
        int64_t count = MIN(CACHED_ROWS, height - row);
        int64_t passes = (count + BLOCK_ROWS - 1) / BLOCK_ROWS;
        int64_t step = (BLOCK_COLUMNS * LANES * itemsize + passes - 1) / passes;
        for (int64_t column = first; column < last; column += BLOCK_COLUMNS) {
            const char *block = matrix + column * width * itemsize;
            Prefetch prefetch = {block + BLOCKS_AHEAD * BLOCK_COLUMNS * width * itemsize, step};
            dot_products(output + row * outputs + column, outputs, rows + row * width, count, block, last - column,
                         is_bf16, width, &prefetch);
        }
    }
}

// Multiply each group's run of rows, which stops at its entry in `ends`, by the transpose of that group's matrix.
// `matrices` is [groups, outputs, width]. With one group, `ends` may be null. Each thread takes a share of each matrix.
void grouped_linear(float *output, const float *rows, const char *matrices, int64_t is_bf16, const int32_t *ends,
                    int64_t groups, int64_t all_rows, int64_t outputs, int64_t width, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
        int64_t first = outputs * omp_get_thread_num() / omp_get_num_threads();
        int64_t last = outputs * (omp_get_thread_num() + 1) / omp_get_num_threads();
        for (int64_t group = 0; group < groups; group++) {
            int64_t start = group ? ends[group - 1] : 0;
            int64_t height = (ends ? ends[group] : all_rows) - start;
            if (!height) continue;
            float *target = output + start * outputs;
            const float *source = rows + start * width;
            const char *matrix = matrices + group * outputs * width * (is_bf16 ? 2 : 4);
            if (is_bf16) multiply(target, source, height, matrix, true, outputs, width, first, last);
            else multiply(target, source, height, matrix, false, outputs, width, first, last);
        }
    }
}
