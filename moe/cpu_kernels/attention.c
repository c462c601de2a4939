// Attention of each row's newest token over its prompt and its own tokens, on the tensors of a KeyValueCache.
#include <math.h>
#include <omp.h>

#include "vectors.h"

// Consecutive keys, and their values.
typedef struct { const float *keys, *values; int64_t count; } Tokens;

// e^x for x <= 0, to a float's precision. It is 2^n * e^r, with n a whole number and r small enough for a short series.
INLINE floats exponential(floats x) {
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;  // In two parts, so that n * ln2_high is exact.
    integers underflows = x < -87.0f;
    x = (floats)((integers)x & ~underflows);
    integers n = __builtin_convertvector(x * (float)M_LOG2E - 0.5f, integers);
    floats whole = __builtin_convertvector(n, floats);
    floats r = x - whole * ln2_high - whole * ln2_low;
    floats series = (floats){0} + 1;
    UNROLLED for (int power = 7; power > 0; power--) series = 1 + series * (r * (1.0f / power));
    return (floats)((integers)(series * (floats)((n + 127) << 23)) & ~underflows);
}

// Turn products into softmax weights, in place. There is room to pad them to whole vectors.
static void softmax(float *products, int64_t count, float scale) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t n = 0; n < count; n++) peak = MAX(peak, products[n]);
    for (int64_t n = count; n % LANES; n++) products[n] = -INFINITY;
    floats sums = {0};
    for (int64_t n = 0; n < count; n += LANES) {
        floats weights = exponential((load(products + n) - peak) * scale);
        store(products + n, weights);
        sums += weights;
    }
    float share = 1 / total(sums);
    for (int64_t n = 0; n < count; n += LANES) store(products + n, load(products + n) * share);
}

// Add the weighted values to `vectors` vectors of each of `heads` heads' outputs.
INLINE void add_block(float *output, int heads, int vectors, const float *weights, int64_t weights_stride,
                      const float *values, int64_t count, int64_t width) {
    floats sums[BLOCK_ROWS][BLOCK_COLUMNS];
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[h][v] = load(output + h * width + v * LANES);
    for (int64_t token = 0; token < count; token++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            floats value = load(values + token * width + v * LANES);
            UNROLLED for (int h = 0; h < heads; h++) sums[h][v] += weights[h * weights_stride + token] * value;
        }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int v = 0; v < vectors; v++) store(output + h * width + v * LANES, sums[h][v]);
}

INLINE void add_to_heads(float *output, int heads, const float *weights, int64_t stride, Tokens tokens, int64_t width) {
    int64_t k = 0;
    for (; k + BLOCK_COLUMNS * LANES <= width; k += BLOCK_COLUMNS * LANES)
        add_block(output + k, heads, BLOCK_COLUMNS, weights, stride, tokens.values + k, tokens.count, width);
    for (; k < width; k += LANES)
        add_block(output + k, heads, 1, weights, stride, tokens.values + k, tokens.count, width);
}

static void add_values(float *output, int64_t heads, const float *weights, int64_t stride, Tokens tokens,
                       int64_t width) {
    for (int64_t head = 0; head < heads; head += BLOCK_ROWS) {
        float *target = output + head * width;
        const float *source = weights + head * stride;
        if (heads - head >= 3) add_to_heads(target, 3, source, stride, tokens, width);
        if (heads - head == 2) add_to_heads(target, 2, source, stride, tokens, width);
        if (heads - head == 1) add_to_heads(target, 1, source, stride, tokens, width);
    }
}

static void multiply_keys(float *products, int64_t stride, const float *queries, int64_t heads, Tokens tokens,
                          int64_t width) {
    int64_t passes = (heads + BLOCK_ROWS - 1) / BLOCK_ROWS;
    Prefetch values = {(const char *)tokens.values, BLOCK_COLUMNS * LANES * sizeof(float) / passes};
    for (int64_t n = 0; n < tokens.count; n += BLOCK_COLUMNS)
        dot_products(products + n, stride, queries, heads, tokens.keys + n * width, tokens.count - n, false, width,
                     &values);
}

// The last `most` of the `count` tokens that begin at `start`.
static Tokens last_tokens(const float *keys, const float *values, int64_t start, int64_t count, int64_t most,
                          int64_t width) {
    int64_t skipped = MAX(0, count - most);
    return (Tokens){keys + (start + skipped) * width, values + (start + skipped) * width, count - skipped};
}

// `queries` and `output` are [rows, kv_heads, heads, width]: each key-value head serves `heads` query heads.
// A prompt's keys and values are [prompts, kv_heads, longest_prompt, width], and the rows' own are
// [rows, kv_heads, capacity, width], with `decoded` tokens filled. `scratch` is [threads, heads, scratch_stride].
void decode_attention(float *output, const float *queries, const float *prompt_keys, const float *prompt_values,
                      const float *own_keys, const float *own_values, const int64_t *prompt_of_row,
                      const int64_t *prompt_lengths, float *scratch, int64_t scratch_stride, int64_t rows,
                      int64_t kv_heads, int64_t heads, int64_t width, int64_t longest_prompt, int64_t capacity,
                      int64_t decoded, int64_t window, int64_t threads, double scale) {
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++) {  // The outer loop, so that a prompt stays in the cache.
        for (int64_t row = 0; row < rows; row++) {
            int64_t number = row * kv_heads + kv_head;
            int64_t prompt_start = (prompt_of_row[row] * kv_heads + kv_head) * longest_prompt;
            Tokens own = last_tokens(own_keys, own_values, number * capacity, decoded, window, width);
            Tokens prompt = last_tokens(prompt_keys, prompt_values, prompt_start, prompt_lengths[prompt_of_row[row]],
                                        window - own.count, width);
            float *weights = scratch + omp_get_thread_num() * heads * scratch_stride;
            const float *query = queries + number * heads * width;
            float *result = output + number * heads * width;

            multiply_keys(weights, scratch_stride, query, heads, prompt, width);
            multiply_keys(weights + prompt.count, scratch_stride, query, heads, own, width);
            for (int64_t head = 0; head < heads; head++)
                softmax(weights + head * scratch_stride, prompt.count + own.count, scale);
            memset(result, 0, heads * width * sizeof(float));
            add_values(result, heads, weights, scratch_stride, prompt, width);
            add_values(result, heads, weights + prompt.count, scratch_stride, own, width);
        }
    }
}
