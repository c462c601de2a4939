// RMSNorm in one pass. On a few rows, the seven operations that torch makes of it cost more than their arithmetic.
#include <math.h>

#include "vectors.h"

void rms_norm(float *output, const float *rows, const float *weight, int64_t height, int64_t width, double eps) {
    for (int64_t start = 0; start < height * width; start += width) {
        floats squares = {0};
        for (int64_t k = 0; k < width; k += LANES) squares += load(rows + start + k) * load(rows + start + k);
        float scale = 1 / sqrtf(total(squares) / width + (float)eps);
        for (int64_t k = 0; k < width; k += LANES)
            store(output + start + k, load(rows + start + k) * scale * load(weight + k));
    }
}
