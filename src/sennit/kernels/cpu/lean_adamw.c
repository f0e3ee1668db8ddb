// LeanAdamW's step in one pass over memory: `_reference_step` in lean_adamw.py, operation for operation.
// It is compiled with no fused multiply-add, so that an element's result is the same wherever in a vector it falls.

#include <stdint.h>

typedef union { float number; uint32_t bits; } word;

static inline float widen(uint16_t x) { return (word){.bits = (uint32_t)x << 16}.number; }

// `weights` are fp32. Or they are the upper halves, and `remainders` is not null.
void lean_adamw(int64_t threads, int64_t rows, int64_t width, const float *rates, const uint32_t *row_keys,
                const uint32_t *column_keys, const float *gradients, uint16_t *means, uint16_t *squares, void *weights,
                int16_t *remainders) {
    const float beta1 = rates[0], rest1 = rates[1], beta2 = rates[2], rest2 = rates[3];
    const float correction = rates[4], epsilon = rates[5], decay = rates[6], step_size = rates[7];
    #pragma omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)
    for (int64_t row = 0; row < rows; row++) {
        #pragma omp simd
        for (int64_t column = 0; column < width; column++) {
            int64_t at = row * width + column;
            uint32_t noise = (row_keys[row] + column_keys[column]) * 0x2c1b3c6du;
            noise = (noise ^ noise >> 16) * 0x297a2d39u;
            noise = (noise ^ noise >> 16) * 0x2c1b3c6du;
            noise ^= noise >> 16;
            float gradient = gradients[at];
            word mean = {widen(means[at]) * beta1 + gradient * rest1};
            word square = {widen(squares[at]) * beta2 + gradient * gradient * rest2};
            means[at] = (mean.bits + (noise & 0xffff)) >> 16;
            squares[at] = (square.bits + (noise >> 16)) >> 16;
            float change = mean.number / (__builtin_sqrtf(square.number) * correction + epsilon) * step_size;
            if (remainders) {
                word weight = {.bits = ((uint32_t)((uint16_t *)weights)[at] << 16) + remainders[at]};
                weight.number = weight.number * decay - change;
                ((uint16_t *)weights)[at] = (weight.bits + 0x8000) >> 16;
                remainders[at] = (int16_t)weight.bits;
            } else {
                ((float *)weights)[at] = ((float *)weights)[at] * decay - change;
            }
        }
    }
}
