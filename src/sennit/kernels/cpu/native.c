// The steps between the CPU's matmuls, each in one pass over memory. Rows are dense.
// A `value` is stored in the type of a pass, and the file is compiled once for each. All arithmetic is in fp32.

#include <stdint.h>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

typedef union { float number; uint32_t bits; } word;

#ifdef BFLOAT16
typedef uint16_t value;
static inline float widen(value x) { return (word){.bits = (uint32_t)x << 16}.number; }
// To the nearest, and ties to even. The carry could turn a NaN into another value.
static inline value narrow(float x) {
    uint32_t bits = (word){x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float value;
static inline float widen(value x) { return x; }
static inline value narrow(float x) { return x; }
#endif

// Waking threads costs more than a small loop takes.
#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)") \
    for (int64_t row = 0; row < rows; row++)

// 1 / (1 + exp(-x)), in arithmetic that the compiler can vectorise. exp(y) is 2^n * exp(r), with |r| < 0.35, where
// the Taylor series to r^7 is exact to fp32's last digit. NaN stays NaN.
static inline float sigmoid(float x) {
    float y = -x > 87.0f ? 87.0f : -x < -87.0f ? -87.0f : -x;
    // Adding 1.5 * 2^23 rounds to a whole number, which then stands in the lowest bits.
    word shifted = {y * 1.44269504f + 12582912.0f}, power;
    float n = shifted.number - 12582912.0f;
    float r = y - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first multiplies exactly
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    power.bits = (shifted.bits + 127) << 23;
    return 1 / (1 + power.number * (1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)))));
}

// An index may occur twice, so threads share out the columns.
void scatter_add(int64_t threads, int64_t rows, int64_t width, float *total, const int64_t *index, const value *terms) {
    #pragma omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)
    for (int64_t part = 0; part < threads; part++)
        for (int64_t row = 0; row < rows; row++) {
            #pragma omp simd
            for (int64_t at = width * part / threads; at < width * (part + 1) / threads; at++)
                total[index[row] * width + at] += widen(terms[row * width + at]);
        }
}

// A row of `preact` is the gate, then the up projection.
void gated_silu(int64_t threads, int64_t rows, int64_t width, const value *preact, const value *routing_weights,
                value *weighted) {
    EACH_ROW {
        const value *gates = preact + 2 * row * width, *ups = gates + width;
        const float weight = widen(routing_weights[row]);
        #pragma omp simd
        for (int64_t at = 0; at < width; at++) {
            float gate = widen(gates[at]);
            weighted[row * width + at] = narrow(gate * sigmoid(gate) * widen(ups[at]) * weight);
        }
    }
}

// `weighted` comes as the gradient of what `gated_silu` gave, and is overwritten with that result itself.
void gated_silu_backward(int64_t threads, int64_t rows, int64_t width, const value *preact, const value *routing_weights,
                         value *weighted, value *grad_preact, float *grad_routing) {
    EACH_ROW {
        const value *gates = preact + 2 * row * width, *ups = gates + width;
        value *grad_gates = grad_preact + 2 * row * width, *grad_ups = grad_gates + width;
        float weight = widen(routing_weights[row]), sum = 0;
        #pragma omp simd reduction(+ : sum)
        for (int64_t at = 0; at < width; at++) {
            float gate = widen(gates[at]), up = widen(ups[at]), grad = widen(weighted[row * width + at]);
            float s = sigmoid(gate), silu = gate * s;
            sum += grad * silu * up;
            weighted[row * width + at] = narrow(silu * up * weight);
            grad_gates[at] = narrow(grad * weight * up * (s + silu * (1 - s)));
            grad_ups[at] = narrow(grad * weight * silu);
        }
        grad_routing[row] = sum;
    }
}

// `scales` gets 1 / the root of each row's mean square, for backward.
void rms_norm(int64_t threads, int64_t rows, int64_t width, const value *input, const float *weight, const float *epsilon,
              value *output, float *scales) {
    EACH_ROW {
        const value *x = input + row * width;
        float sum = 0;
        #pragma omp simd reduction(+ : sum)
        for (int64_t at = 0; at < width; at++) sum += widen(x[at]) * widen(x[at]);
        float scale = scales[row] = 1 / __builtin_sqrtf(sum / width + *epsilon);
        #pragma omp simd
        for (int64_t at = 0; at < width; at++) output[row * width + at] = narrow(widen(x[at]) * scale * weight[at]);
    }
}

// Each run of `run` rows adds to its own row of `grad_weight`, which the caller has zeroed and will sum.
void rms_norm_backward(int64_t threads, int64_t rows, int64_t width, int64_t run, const value *input, const float *weight,
                       const float *scales, const value *grad_output, value *grad_input, float *grad_weight) {
    #pragma omp parallel for num_threads(threads) if (threads > 1 && rows * width > 32768)
    for (int64_t first = 0; first < rows; first += run)
        for (int64_t row = first; row < first + run && row < rows; row++) {
            const value *x = input + row * width, *grad = grad_output + row * width;
            float scale = scales[row], sum = 0;
            #pragma omp simd reduction(+ : sum)
            for (int64_t at = 0; at < width; at++) sum += widen(grad[at]) * weight[at] * widen(x[at]);
            float along = sum * scale * scale / width;
            #pragma omp simd
            for (int64_t at = 0; at < width; at++) {
                grad_input[row * width + at] = narrow(scale * (widen(grad[at]) * weight[at] - widen(x[at]) * along));
                grad_weight[first / run * width + at] += widen(grad[at]) * widen(x[at]) * scale;
            }
        }
}

// A row is one block of `width` 4-bit codes, a multiple of 32. `shift` brings a byte's first code to its low half.
void unpack_nibbles(int64_t threads, int64_t rows, int64_t width, int64_t shift, const uint8_t *codes, const float *scales,
                    const float *table, value *output) {
    EACH_ROW {
        const uint8_t *bytes = codes + row * width / 2;
        value *values = output + row * width;
#if defined(__AVX512F__) && !defined(__clang__)
        // The block's 16 possible values fit in one register, and a shuffle looks 16 codes up at once.
        typedef uint32_t words __attribute__((vector_size(64), aligned(1), may_alias));
        typedef float numbers __attribute__((vector_size(64), aligned(1), may_alias));
        words scaled = (words)(*(const numbers *)table * scales[row]);
        if (sizeof(value) == 2) scaled = (scaled + 0x7fff + (scaled >> 16 & 1)) >> 16;
        for (int64_t at = 0; at < width; at += 32) {
            words both = (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(bytes + at / 2)));
            words first = __builtin_shuffle(scaled, both >> shift), second = __builtin_shuffle(scaled, both >> (4 - shift));
            words *room = (words *)(values + at), in_turn = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
            if (sizeof(value) == 2) room[0] = first | second << 16;
            else room[0] = __builtin_shuffle(first, second, in_turn), room[1] = __builtin_shuffle(first, second, in_turn + 8);
        }
#else
        value scaled[16];
        for (int code = 0; code < 16; code++) scaled[code] = narrow(table[code] * scales[row]);
        for (int64_t at = 0; at < width / 2; at++) {
            values[2 * at] = scaled[bytes[at] >> shift & 15];
            values[2 * at + 1] = scaled[bytes[at] >> (4 - shift) & 15];
        }
#endif
    }
}
