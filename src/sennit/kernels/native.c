// The steps between the CPU's matrix products, each in one pass over memory. All values are fp32, in dense rows.

#include <stdint.h>

// Waking threads costs more than a small loop takes.
#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)") \
    for (int64_t row = 0; row < rows; row++)

// 1 / (1 + exp(-x)), in arithmetic that the compiler can vectorise. exp(y) is 2^n * exp(r), with |r| < 0.35, where
// the Taylor series to r^7 is exact to fp32's last digit. NaN stays NaN.
static inline float sigmoid(float x) {
    float y = -x > 87.0f ? 87.0f : -x < -87.0f ? -87.0f : -x;
    // Adding 1.5 * 2^23 rounds to a whole number, which then stands in the lowest bits.
    union { float value; uint32_t bits; } shifted = {y * 1.44269504f + 12582912.0f}, power;
    float n = shifted.value - 12582912.0f;
    float r = y - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first multiplies exactly
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    power.bits = (shifted.bits + 127) << 23;
    return 1 / (1 + power.value * (1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)))));
}

// An index may occur twice, so threads share out the columns.
void scatter_add(int64_t threads, int64_t rows, int64_t width, float *total, const int64_t *index, const float *terms) {
    #pragma omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)
    for (int64_t part = 0; part < threads; part++)
        for (int64_t row = 0; row < rows; row++) {
            #pragma omp simd
            for (int64_t at = width * part / threads; at < width * (part + 1) / threads; at++)
                total[index[row] * width + at] += terms[row * width + at];
        }
}

// A row of `preact` is the gate, then the up projection.
void gated_silu(int64_t threads, int64_t rows, int64_t width, const float *preact, const float *routing_weights,
                float *weighted) {
    EACH_ROW {
        const float *gate = preact + 2 * row * width, *up = gate + width, weight = routing_weights[row];
        #pragma omp simd
        for (int64_t at = 0; at < width; at++) weighted[row * width + at] = gate[at] * sigmoid(gate[at]) * up[at] * weight;
    }
}

// `weighted` comes as the gradient of what `gated_silu` gave, and is overwritten with that result itself.
void gated_silu_backward(int64_t threads, int64_t rows, int64_t width, const float *preact, const float *routing_weights,
                         float *weighted, float *grad_preact, float *grad_routing) {
    EACH_ROW {
        const float *gate = preact + 2 * row * width, *up = gate + width, weight = routing_weights[row];
        float *grad_gate = grad_preact + 2 * row * width, *grad_up = grad_gate + width, sum = 0;
        #pragma omp simd reduction(+ : sum)
        for (int64_t at = 0; at < width; at++) {
            float s = sigmoid(gate[at]), silu = gate[at] * s, grad = weighted[row * width + at];
            sum += grad * silu * up[at];
            weighted[row * width + at] = silu * up[at] * weight;
            grad_gate[at] = grad * weight * up[at] * (s + silu * (1 - s));
            grad_up[at] = grad * weight * silu;
        }
        grad_routing[row] = sum;
    }
}

// `scales` gets 1 / the root of each row's mean square, for backward.
void rms_norm(int64_t threads, int64_t rows, int64_t width, const float *input, const float *weight, const float *epsilon,
              float *output, float *scales) {
    EACH_ROW {
        const float *x = input + row * width;
        float sum = 0;
        #pragma omp simd reduction(+ : sum)
        for (int64_t at = 0; at < width; at++) sum += x[at] * x[at];
        float scale = scales[row] = 1 / __builtin_sqrtf(sum / width + *epsilon);
        #pragma omp simd
        for (int64_t at = 0; at < width; at++) output[row * width + at] = x[at] * scale * weight[at];
    }
}

// Each run of `run` rows adds to its own row of `grad_weight`, which the caller has zeroed and will sum.
void rms_norm_backward(int64_t threads, int64_t rows, int64_t width, int64_t run, const float *input, const float *weight,
                       const float *scales, const float *grad_output, float *grad_input, float *grad_weight) {
    #pragma omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)
    for (int64_t first = 0; first < rows; first += run)
        for (int64_t row = first; row < first + run && row < rows; row++) {
            const float *x = input + row * width, *grad = grad_output + row * width, scale = scales[row];
            float sum = 0;
            #pragma omp simd reduction(+ : sum)
            for (int64_t at = 0; at < width; at++) sum += grad[at] * weight[at] * x[at];
            float along = sum * scale * scale / width;
            #pragma omp simd
            for (int64_t at = 0; at < width; at++) {
                grad_input[row * width + at] = scale * (grad[at] * weight[at] - x[at] * along);
                grad_weight[first / run * width + at] += grad[at] * x[at] * scale;
            }
        }
}
